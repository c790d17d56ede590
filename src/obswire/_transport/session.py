"""The arenas that this process has joined: each once, and only for as long as that is safe."""

import atexit
import contextlib
import os
import sys
import threading
import time
import warnings
import weakref
from collections import deque
from collections.abc import MutableMapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import ray
from numpy.typing import NDArray

from obswire import _ray
from obswire._codec import native as codec
from obswire._errors import Broken, RetentionWarning
from obswire._memory import admission
from obswire._transport import native
from obswire._transport.calls import KEEPER_GONE
from obswire._units import format_size

_WATCH_EVERY = 0.2
_FEW = 8

RAY_SHUT_DOWN = (
    "This channel belongs to a Ray that this process has since left with `ray.shutdown()`, or to "
    "the parent of this forked process. Create a new channel."
)


@dataclass
class Attachment:
    """It has no handle to the home keeper, which would keep the channel alive."""

    arena: native.Arena
    keeper_process: tuple[int, int]
    outpost: Any = None  # the keeper's handle, on a node other than the channel's own
    has_warned: bool = False

    def crowded(self) -> None:
        """Warn, once, at the line of the user's that is receiving."""
        if self.has_warned:
            return
        # A few receivers at work can also leave no fit for a moment, and are not to blame.
        if self.arena.held < _FEW and self.arena.held_bytes < self.arena.max_message_size:
            return
        self.has_warned = True
        frame, level = sys._getframe(), 1
        while frame.f_back and frame.f_globals.get("__package__") == __package__:
            frame, level = frame.f_back, level + 1
        warnings.warn(
            f"Views of received batches are holding {format_size(self.arena.held_bytes)} of this "
            f"channel's {format_size(self.arena.capacity)}, so batches now arrive as copies. That "
            "is safe, but slower. Keep `batch.copy()` rather than the views, or use a "
            "ReplayBuffer. `print(channel.stats())` shows who holds what.",
            RetentionWarning,
            stacklevel=level,
        )


@dataclass(eq=False)
class Session:
    """One stretch of this process's life on one Ray cluster."""

    attachments: dict[str, Attachment] = field(default_factory=dict)
    # Calls for a message from another node whose callers stopped waiting, by channel.
    unclaimed: dict[str, deque[ray.ObjectRef]] = field(default_factory=dict)
    # All that are still mapped, by their keeper's process.
    arenas: MutableMapping[tuple[int, int], native.Arena] = field(
        default_factory=weakref.WeakValueDictionary
    )
    lock: threading.RLock = field(default_factory=threading.RLock)
    is_watched: bool = False
    known_node: str | None = None

    @property
    def node(self) -> str | None:
        """None on Ray Client. Asking also has this process's messages name it."""
        if self.known_node is None:
            self.known_node = _ray.node_id()
            codec.set_sender(os.getpid(), bytes.fromhex(self.known_node or ""))
        return self.known_node

    def join(self, name: str, keeper: tuple[int, int], memory: NDArray[np.uint8]) -> native.Arena:
        """Take a place in an arena: one, however many threads and coroutines ask at once."""
        with self.lock:
            if self is not current():
                raise Broken(RAY_SHUT_DOWN)
            if (arena := self.arenas.get(keeper)) is None:
                arena = self.arenas[keeper] = native.Arena(memory)
                admission.record_mapping(name, memory)
        return arena

    def adopt(self, name: str, attachment: Attachment) -> Attachment:
        """Keep and watch `attachment`, unless another thread was first. Returns the one kept."""
        with self.lock:
            kept = self.attachments.setdefault(name, attachment)
            if not self.is_watched:
                self.is_watched = True
                threading.Thread(target=self._watch, name="obswire-watch", daemon=True).start()
        return kept

    def drop(self, name: str, attachment: Attachment, fate: str) -> None:
        with self.lock:
            if self.attachments.get(name) is attachment:
                del self.attachments[name]
        attachment.arena.detach(fate)

    def _watch(self) -> None:
        """Let go of arenas whose channel has ended, so that Ray gets their memory back."""
        while True:
            time.sleep(_WATCH_EVERY)
            with self.lock:
                if not self.attachments:
                    self.is_watched = False
                    return
                self._drop_ended()

    def _drop_ended(self) -> None:
        for name, attachment in list(self.attachments.items()):
            with contextlib.suppress(Broken):
                if attachment.arena.flags & native.DESTROYED:
                    self.drop(name, attachment, native.DESTROYED_FATE)
            if not native.is_alive(*attachment.keeper_process):
                self.drop(name, attachment, KEEPER_GONE)


_session = Session()


def current() -> Session:
    return _session


def _begin_anew() -> None:
    global _session
    _session = Session()


def _leave_all() -> None:
    """After Ray's disconnect the store may give our arenas to others, so stop writing first."""
    ended = _session
    with ended.lock:
        _begin_anew()
        ended.attachments.clear()
        ended.unclaimed.clear()
    for arena in list(ended.arenas.values()):
        arena.abandon(RAY_SHUT_DOWN)


_ray.before_disconnect(_leave_all)
atexit.register(_leave_all)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_begin_anew)
