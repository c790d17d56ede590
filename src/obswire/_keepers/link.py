"""One replica, as its owner knows it: the relay to it, its state and its figures."""

import asyncio
import contextlib
import enum
from collections.abc import Awaitable, Callable
from typing import Concatenate, ParamSpec, TypeVar

from obswire._client.keeper_calls import HostedCalls
from obswire._client.rpc import KeeperClient
from obswire._errors import Broken
from obswire._keepers.replica import Replica
from obswire._relay.relay import AT_OWNER, Relay
from obswire._relay.source_sink import RelayContext
from obswire._shm.background import log
from obswire._shm.states import Flag
from obswire._shm.waiting import Expired, run_async
from obswire._stats.stats import NodeStats

T = TypeVar("T")
P = ParamSpec("P")

_PATIENCE = 2.0  # seconds for a response that the owner can do without


class State(enum.Enum):
    SERVING = enum.auto()
    RETIRING = enum.auto()  # its node's processes have left it, and its last frames are coming
    RETIRED = enum.auto()
    LOST = enum.auto()  # Ray says that it is dead, or the relay has failed


class Link:
    def __init__(self, node: str, context: RelayContext, after: asyncio.Task[None] | None) -> None:
        """`after` delivers the frames of that node's last replica, which must come first."""
        self.node, self.state = node, State.SERVING
        self.replica = KeeperClient[Replica](context.peer.actor, context.peer.name)
        self.relay = Relay(AT_OWNER[context.settings.pattern], context, self._lose)
        self.has_ended = asyncio.Event()
        # This ends when nothing more will come from the replica to the owner's arena.
        self.inflow = self.relay.tasks.spawn(self._receive(after))
        self._known = NodeStats()

    async def _receive(self, after: asyncio.Task[None] | None) -> None:
        if self.relay.receiver is not None:
            if after is not None:
                await asyncio.wait([after])
            await self.relay.receiver.run()

    @property
    def is_alive(self) -> bool:
        return self.state in (State.SERVING, State.RETIRING)

    async def call(
        self,
        method: Callable[Concatenate[Replica, P], Awaitable[T]],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T:
        """This waits through any fault of the network. `Broken` says that the replica is dead."""
        try:
            return await run_async(self.replica.ask(method, *args, **kwargs).result())
        except Broken as error:
            self._lose(error)
            raise

    async def raise_flags(self, flags: Flag) -> None:
        with contextlib.suppress(Broken):
            await self.call(HostedCalls.raise_flags, flags)

    # ---- Ending ----

    async def retire_if_idle(self, idle_time: float) -> None:
        with contextlib.suppress(Broken):
            if await self.call(Replica.retire_if_idle, idle_time) and self.is_alive:
                self.state = State.RETIRING

    async def finish(self) -> None:
        """Free the replica's node as soon as its last frames are here, and deliver those."""
        if self.state is State.RETIRING and self.relay.receiver is not None:
            await self.relay.receiver.has_all.wait()
        await self.refresh()
        self._end(State.RETIRED)
        await asyncio.wait([self.inflow])
        self.relay.stop()

    def _lose(self, error: Exception) -> None:
        if self.is_alive and not isinstance(error, Broken):
            log.error("Giving up the replica on node %s", self.node, exc_info=error)
        self._end(State.LOST)

    def _end(self, state: State) -> None:
        """A replica that has no relay must end, so that its node's processes get a new one."""
        if self.is_alive:
            self.state = state
            self.replica.ask(Replica.destroy).ignore()
            self.relay.end()
            self.has_ended.set()

    async def destroy(self) -> None:
        self.relay.stop()
        if self.is_alive:
            self.state = State.RETIRED
            with contextlib.suppress(Broken, Expired):
                await run_async(self.replica.ask(Replica.destroy).result(_PATIENCE))

    # ---- Figures ----

    async def refresh(self) -> None:
        """Get fresh figures, if the replica gives them soon."""
        if self.is_alive:
            with contextlib.suppress(Broken, TimeoutError):
                fresh = await asyncio.wait_for(self.call(HostedCalls.node_stats), _PATIENCE)
                stale, self._known = self._known.totals, fresh
                self.note_counts(stale["sent"], stale["dropped"])

    def note_counts(self, sent: int, dropped: int) -> None:
        """News of the replica's counters comes by several ways, so the highest is the latest."""
        known = self._known.totals
        known["sent"], known["dropped"] = max(known["sent"], sent), max(known["dropped"], dropped)

    def share_of_stats(self) -> NodeStats:
        """What to add to the figures of the owner's arena as they are this instant."""
        share = NodeStats(
            processes=self._known.processes if self.is_alive else (),
            lost_nodes=(self.node,) if self.state is State.LOST else (),
        )
        share.totals.update(self.relay.policy.share_of_stats(self._known.totals, self.is_alive))
        share.totals["held"] = sum(row.held for row in share.processes)
        share.totals["held_bytes"] = sum(row.held_bytes for row in share.processes)
        return share
