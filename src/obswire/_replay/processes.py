"""What becomes of a replay buffer in another process: it is whole, and its draws are its own."""

import os
import threading
import uuid
import weakref
from multiprocessing.context import get_spawning_popen
from typing import Any

import numpy as np

from obswire._replay.streams import ArraySource

_guards: "weakref.WeakSet[Guard]" = weakref.WeakSet()
_guards_lock = threading.Lock()
_process = uuid.uuid4().hex


class Guard:
    """The lock and the random numbers of one buffer, which a fork must both look after.

    Attributes:
        saves: The saves that may still be reading the buffer's arrays.
    """

    def __init__(self, seed: int | None) -> None:
        self.lock = threading.Lock()
        self.saves: list[ArraySource] = []
        self.generator = np.random.PCG64(seed)
        self._is_seeded = seed is not None
        self._children = 0
        with _guards_lock:
            _guards.add(self)

    def wait_for_saves(self) -> None:
        """Return once the arrays may change. The caller has the lock, so no other save begins."""
        while self.saves:
            self.saves[-1].release()
            self.saves.pop()

    def save_random(self) -> dict[str, Any]:
        """The state of the random numbers for a copy, under the keys that a pickle has."""
        state = self.generator.state
        if get_spawning_popen() is not None:  # The copy is for a worker, as of a `DataLoader`.
            self._children += 1
            state = self._state_for_child()
        return {"random": state, "process": None if self._is_seeded else _process}

    def load_random(self, saved: Any) -> None:
        """Go on from `save_random`, unless the buffer has no seed and is in another process."""
        self._is_seeded = saved["process"] is None
        if saved["process"] in (None, _process):
            self.generator.state = saved["random"]

    def _state_for_child(self) -> Any:
        state = self.generator.state["state"]
        return np.random.PCG64([state["state"], state["inc"], self._children]).state

    def before_fork(self) -> None:
        self.lock.acquire()
        self._children += 1

    def after_fork(self, is_child: bool) -> None:
        if is_child:
            self.generator.state = self._state_for_child()
            self.saves.clear()  # The threads that made them are not in this process.
        self.lock.release()


_forking: list[Guard] = []


def _before_fork() -> None:
    _guards_lock.acquire()
    for guard in list(_guards):
        guard.before_fork()
        _forking.append(guard)


def _after_fork(is_child: bool) -> None:
    global _process
    if is_child:
        _process = uuid.uuid4().hex
    while _forking:
        _forking.pop().after_fork(is_child)
    _guards_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=lambda: _after_fork(False),
        after_in_child=lambda: _after_fork(True),
    )
