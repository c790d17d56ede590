"""Telling keepers which of their responses have arrived, so that they can forget those."""

import threading
import weakref
from typing import Any

from obswire._shm import session


class Acks:
    """They go along with the next RPC to the same keeper, or by themselves a moment later."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._unsent: dict[Any, list[int]] = {}  # the ids of RPCs, by the keeper's handle

    def add(self, keeper: Any, rpc: int) -> None:
        with self._lock:
            self._unsent.setdefault(keeper, []).append(rpc)
        session.current().watcher.watch(self)

    def take(self, keeper: Any) -> list[int]:
        with self._lock:
            return self._unsent.pop(keeper, [])

    def tend(self) -> bool:
        with self._lock:
            unsent, self._unsent = self._unsent, {}
        if self is current():
            for keeper, rpcs in unsent.items():
                keeper.acknowledge.remote(
                    rpcs
                ).future()  # or Ray would log it if the keeper is dead
        return False


_by_session: weakref.WeakKeyDictionary[session.Session, Acks] = weakref.WeakKeyDictionary()


def current() -> Acks:
    now = session.current()
    return _by_session.get(now) or _by_session.setdefault(now, Acks())
