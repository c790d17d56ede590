"""Telling keepers which of their answers have arrived, so that they can forget those."""

import contextlib
import threading
import weakref
from typing import Any

import ray

from obswire._transport import session


class Receipts:
    """They go along with the next call to the same keeper, or by themselves a moment later."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._unsent: dict[Any, list[int]] = {}  # the ids of calls, by the keeper's handle

    def add(self, keeper: Any, call: int) -> None:
        with self._lock:
            self._unsent.setdefault(keeper, []).append(call)
        session.current().watch(self)

    def take(self, keeper: Any) -> list[int]:
        with self._lock:
            return self._unsent.pop(keeper, [])

    def tend(self) -> bool:
        with self._lock:
            unsent, self._unsent = self._unsent, {}
        if self is current() and ray.is_initialized():
            for keeper, calls in unsent.items():
                with contextlib.suppress(Exception):  # a Ray Client driver may have reconnected
                    keeper.settle.remote(calls)
        return False


_by_session: weakref.WeakKeyDictionary[session.Session, Receipts] = weakref.WeakKeyDictionary()


def current() -> Receipts:
    now = session.current()
    return _by_session.get(now) or _by_session.setdefault(now, Receipts())
