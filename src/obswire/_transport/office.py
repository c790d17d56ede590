"""One process's desks for one service. All its handles to that service share them."""

import weakref
from concurrent.futures import Future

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
        is_tidy = self.local.is_tidy and self._visitor.is_tidy
        if not is_tidy and (self._tidying is None or self._tidying.done()):
            self._tidying = run_in_background(self._tidy())  # it may have to join an arena
        return not self._has_ended and (bool(self._users) or not is_tidy)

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
