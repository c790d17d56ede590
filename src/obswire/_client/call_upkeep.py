"""What a process does for a service between its own uses of it."""

import contextlib
import weakref
from concurrent.futures import Future

from obswire._client.connection import Connection
from obswire._client.keeper_calls import OwnerCalls
from obswire._errors import Broken, Closed
from obswire._shm import session
from obswire._shm.background import run_in_background
from obswire._shm.states import Flag, Moved, Rerouted
from obswire._shm.waiting import Deadline, Steps

_HEARTBEAT = 1.0  # seconds


class CallUpkeep:
    """It collects replies, releases calls, and tells the owner that this process still serves.

    All of a process's handles to one service share it. It is tended while any of them lives.
    """

    def __init__(self, connection: Connection) -> None:
        self.loops: weakref.WeakSet[object] = weakref.WeakSet()  # the open `for` loops of servers
        self._connection = connection
        self._handles: weakref.WeakSet[object] = weakref.WeakSet()
        self._tidying: Future[None] | None = None
        self._next_heartbeat = Deadline(0)
        self._has_ended = False

    @staticmethod
    def of(connection: Connection, handle: object) -> "CallUpkeep":
        if connection.end_reason is not None:
            return CallUpkeep(connection)
        current, key = session.current(), f"{connection.address.settings.id} upkeep"
        with current.lock:
            upkeep: CallUpkeep = current.connections.setdefault(key, CallUpkeep(connection))
            upkeep._handles.add(handle)
        current.watcher.watch(upkeep)
        return upkeep

    def tend(self) -> bool:
        connection = self._connection
        if self._has_ended or connection.end_reason is not None:
            return False
        if self.loops and self._next_heartbeat.left() <= 0 and self._may_be_closed():
            self._next_heartbeat = Deadline(_HEARTBEAT)
            connection.owner.ask(OwnerCalls.note_server).ignore()
        if (tidying := self._tidying) is not None and tidying.done():
            self._tidying = None
            tidying.result()  # so that the watcher reports an error
        is_tidy = connection.local.is_tidy and connection.proxy.is_tidy
        if not is_tidy and self._tidying is None:
            self._tidying = run_in_background(self._tidy())  # it may have to join an arena
        return bool(self._handles) or not is_tidy

    def _may_be_closed(self) -> bool:
        with contextlib.suppress(Broken, Moved):
            return Flag.NO_SENDERS in self._connection.arena.flags
        return True

    def _tidy(self) -> Steps[None]:
        connection = self._connection
        try:
            yield from connection.proxy.tidy()
            if not connection.local.is_tidy:
                yield from connection.local.tidy()
        except (Closed, Rerouted):  # this node's arena has gone, and its calls with it
            connection.unreleased.clear()
            connection.unattended.clear()
        except Broken:
            self._has_ended = True
