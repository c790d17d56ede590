"""One process's desks for one service. All its handles to that service share them."""

import logging
import math
import time
import weakref
from concurrent.futures import Future
from typing import Any

from obswire._errors import Broken, Closed
from obswire._transport import session
from obswire._transport.calls import KeeperClient, Rerouted
from obswire._transport.compression import Compressor
from obswire._transport.connection import Connection
from obswire._transport.desk import Desk, LocalDesk
from obswire._transport.local import LocalPort
from obswire._transport.port import Port
from obswire._transport.visitor import VisitorCalls, VisitorDesk
from obswire._transport.waiting import Steps, run_in_background

REMIND_AFTER = 30.0  # seconds for which a server may keep its newest group without a warning


class Office:
    """It lasts, and tidies its desks five times a second, while it has users or work to do."""

    def __init__(self, connection: Connection) -> None:
        address = connection.address
        self.local = LocalDesk(connection)
        home = KeeperClient[VisitorCalls](address.keeper, address.settings.id)
        self._visitor = VisitorDesk(home, Compressor(address.settings.compression))
        self._users: weakref.WeakSet[object] = weakref.WeakSet()
        self._tidying: Future[None] | None = None
        self._has_ended = False
        # A server lets go of a group's calls when it answers them.
        self.newest_group: weakref.ref[Any] | None = None
        self._watched_group: object = None
        self._remind_at = math.inf

    @staticmethod
    def of(connection: Connection, user: object) -> "Office":
        if connection.fate is not None:
            return Office(connection)
        current, key = session.current(), f"{connection.address.settings.id} office"
        with current.lock:
            office: Office = current.connections.get(key) or Office(connection)
            current.connections[key] = office
            office._users.add(user)
            current.watch(office)
        return office

    def desk(self, port: Port) -> Desk:
        """The desk that works the way that port does."""
        return self.local if isinstance(port, LocalPort) else self._visitor

    def tend(self) -> bool:
        self._remind_of_forgotten_group()
        is_tidy = self.local.is_tidy and self._visitor.is_tidy
        if not is_tidy and (self._tidying is None or self._tidying.done()):
            self._tidying = run_in_background(self._tidy())  # it may have to join an arena
        return not self._has_ended and (bool(self._users) or not is_tidy)

    def _remind_of_forgotten_group(self) -> None:
        """Its callers may wait for ever, and nothing else would say why."""
        group, now = self.newest_group, time.monotonic()
        if group is not self._watched_group:
            self._watched_group, self._remind_at = group, now + REMIND_AFTER
        elif now > self._remind_at and group is not None and group() is not None:
            self._remind_at = math.inf
            logging.getLogger("obswire").warning(
                "This process took a group of calls %g s ago, and has not answered it. If its "
                "server has raised an error or skipped it, something such as a traceback still "
                "refers to the group, and its callers wait. End each group with `reply` or `fail`.",
                REMIND_AFTER,
            )

    def _tidy(self) -> Steps[None]:
        try:
            yield from self._visitor.tidy()
            if not self.local.is_tidy:
                yield from self.local.tidy()
        except (Closed, Rerouted):  # this node's arena has gone, and its calls with it
            self.local.strays.clear()
            self.local.unattended.clear()
        except Broken:
            self._has_ended = True
