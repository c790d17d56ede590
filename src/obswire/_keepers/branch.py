"""One outpost, as its home keeper knows it."""

import abc
import asyncio
import contextlib
import enum
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from typing import Any, ClassVar, Concatenate, ParamSpec, TypeVar

from obswire._errors import Broken
from obswire._keepers.outpost import Outpost
from obswire._transport.calls import KeeperClient
from obswire._transport.states import Flag
from obswire._transport.stats import Census
from obswire._transport.waiting import Expired, run_async

T = TypeVar("T")
P = ParamSpec("P")

Spawn = Callable[[Coroutine[Any, Any, Any]], asyncio.Task[Any]]

_PATIENCE = 2.0  # seconds for an answer that the home can do without


class State(enum.Enum):
    SERVING = enum.auto()
    RETIRING = enum.auto()  # its node's users have left it, and its last parcels are coming
    RETIRED = enum.auto()
    LOST = enum.auto()  # Ray says that it is dead, or the relay has failed


class Branch(abc.ABC):
    """The base of `Inbound` and `Outbound`."""

    has_senders: ClassVar[bool]  # if so, the channel is not over until `run` has ended

    def __init__(self, node: str, outpost: KeeperClient[Outpost]) -> None:
        self.node, self.outpost = node, outpost
        self.state = State.SERVING
        self.last_used = time.monotonic()
        self._known = Census()

    @abc.abstractmethod
    async def run(self) -> None:
        """Relay messages until there are no more to relay."""

    @abc.abstractmethod
    async def note_use(self) -> None:
        """Bring `last_used` up to date."""

    @abc.abstractmethod
    async def begin_retiring(self) -> None:
        """Leave the state SERVING, unless the outpost turns out to be in use."""

    async def finish_retiring(self) -> None:
        if self.state is State.RETIRING:
            self._end(State.RETIRED)

    @property
    def is_alive(self) -> bool:
        return self.state in (State.SERVING, State.RETIRING)

    async def call(
        self,
        method: Callable[Concatenate[Outpost, P], Awaitable[T]],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T:
        """This waits through any fault of the link, and raises `Broken` if the outpost is dead."""
        try:
            return await run_async(self.outpost.ask(method, *args, **kwargs).answer())
        except Broken:
            self._end(State.LOST)
            raise

    def _end(self, state: State) -> None:
        """An outpost that nobody serves must end, so that its node's users get a new one."""
        if self.is_alive:
            self.state = state
            self.outpost.ask(Outpost.destroy)

    @contextlib.contextmanager
    def _serving(self) -> Iterator[None]:
        try:
            yield
        except Broken:  # the outpost is dead, or the channel was destroyed
            pass
        except Exception:
            logging.getLogger("obswire").exception("Giving up the outpost on node %s", self.node)
            self._end(State.LOST)

    async def raise_flags(self, flags: Flag) -> None:
        with contextlib.suppress(Broken):
            await self.call(Outpost.raise_flags, flags)

    async def destroy(self) -> None:
        with contextlib.suppress(Broken, Expired):
            await run_async(self.outpost.ask(Outpost.destroy).answer(_PATIENCE))

    async def refresh(self) -> None:
        """Get fresh figures, if the outpost gives them soon."""
        if self.is_alive:
            with contextlib.suppress(Broken, TimeoutError):
                fresh = await asyncio.wait_for(self.call(Outpost.census), _PATIENCE)
                stale, self._known = self._known.totals, fresh
                self.note_counts(stale["sent"], stale["dropped"])

    def note_counts(self, sent: int, dropped: int) -> None:
        """News of the outpost's counters comes by several ways, so the highest is the latest."""
        known = self._known.totals
        known["sent"], known["dropped"] = max(known["sent"], sent), max(known["dropped"], dropped)

    def share_of_stats(self) -> Census:
        """What to add to the home arena's figures as they are this instant."""
        if self.state is State.LOST:
            return Census(lost_nodes=(self.node,))
        return Census(processes=self._known.processes if self.is_alive else ())
