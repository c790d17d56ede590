"""This process's time on one Ray cluster: what it has joined, and leaving that safely."""

import atexit
import functools
import os
import threading
import weakref
from collections.abc import MutableMapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from obswire import _ray
from obswire._errors import Broken
from obswire._memory import admission
from obswire._shm import forking, native
from obswire._shm.background import Watcher
from obswire._shm.states import EndReason
from obswire._wire.native import set_sender


@dataclass(eq=False)
class Session:
    """It ends with `ray.shutdown()`, and a forked child begins one of its own."""

    # The `Connection` to each channel, by its id.
    connections: MutableMapping[str, Any] = field(default_factory=weakref.WeakValueDictionary)
    # The keeper that this process has started on each node.
    keepers: dict[str | None, Any] = field(default_factory=dict)
    arenas: weakref.WeakSet[native.Arena] = field(default_factory=weakref.WeakSet)
    lock: threading.RLock = field(default_factory=threading.RLock)
    watcher: Watcher = field(default_factory=Watcher)

    @functools.cached_property
    def node(self) -> str | None:
        """This process's node, or None on Ray Client. From now on its messages name it."""
        node = _ray.node_id()
        set_sender(os.getpid(), bytes.fromhex(node or ""))
        return node

    def check(self) -> None:
        if self is not _session:
            raise Broken(EndReason.RAY_SHUT_DOWN)

    def join(self, name: str, memory: NDArray[np.uint8], leftovers: list[Any]) -> native.Arena:
        """Take a place in an arena, which is given up when the session ends at the latest."""
        with self.lock:
            self.check()
            arena = native.Arena(memory, leftovers)
            self.arenas.add(arena)
            admission.record_mapping(name, memory)
        return arena

    def joined_arenas(self) -> list[native.Arena]:
        with self.lock:
            return list(self.arenas)

    def end(self) -> None:
        """Stop writing: once Ray has disconnected, the store may give our arenas to others."""
        self.watcher.stop()
        self.keepers.clear()
        arenas = self.joined_arenas()
        for arena in arenas:  # all of them first, since leaving one may raise
            arena.detach(EndReason.RAY_SHUT_DOWN)
        for arena in arenas:
            arena.abandon(EndReason.RAY_SHUT_DOWN)


_session = Session()
# A forked child keeps its parent's sessions, since freeing their Ray handles would call into Ray.
_inherited: list[Session] = []


def current() -> Session:
    _install_hooks()
    return _session


@functools.cache
def _install_hooks() -> None:
    """This waits for the first use of a channel, so that importing obswire changes nothing."""
    _ray.before_disconnect(_end_session)
    atexit.register(_end_session)
    if hasattr(os, "register_at_fork"):
        forking.keep_views_across_forks(lambda: _session.joined_arenas())
        os.register_at_fork(after_in_child=_begin_in_child)


def _end_session() -> None:
    global _session
    ended = _session
    with ended.lock:
        _session = Session()
    ended.end()


def _begin_in_child() -> None:
    global _session
    _inherited.append(_session)
    _session = Session()
