"""All the replicas of one owner: starting, replacing and retiring them."""

import asyncio
import contextlib
import secrets
from collections import defaultdict
from typing import Any

import ray

from obswire._client.rpc import KeeperClient, Rpc
from obswire._errors import Broken, Closed
from obswire._keepers import growth
from obswire._keepers.link import Link, State
from obswire._keepers.pool import KeeperPool
from obswire._keepers.replica import Replica
from obswire._relay.budget import Budget
from obswire._relay.source_sink import RelayCalls, RelayContext
from obswire._shm import native
from obswire._shm.address import ArenaRef, Settings
from obswire._shm.arena_provider import ArenaProvider
from obswire._shm.background import Tasks, log
from obswire._shm.states import EndReason, Flag, Pattern
from obswire._shm.waiting import run_async
from obswire._stats.stats import NodeStats

# Seconds without use before a replica retires. Its keeper then lingers for a while, and after
# that the autoscaler may remove the node.
IDLE_TIME = 20.0
_STARTS = 3  # replicas that may die while they start, before a process turns to the proxy
_CLOSE_PATIENCE = 5.0


class ReplicaLinks:
    def __init__(
        self,
        settings: Settings,
        pool: KeeperPool,
        provider: ArenaProvider,
        budget: Budget,
        tasks: Tasks,
    ) -> None:
        self._settings, self._pool, self._provider = settings, pool, provider
        self._budget, self._tasks = budget, tasks
        self.by_name: dict[str, Link] = {}  # the lost ones too, for their figures
        self._retired = NodeStats()
        self._inflows: dict[str, asyncio.Task[None]] = {}  # of each node's newest link
        self._turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._is_shut = self._has_ended = False

    def living(self) -> list[Link]:
        return [link for link in self.by_name.values() if link.is_alive]

    def inflows(self) -> list[asyncio.Task[None]]:
        """The tasks that may still bring messages to the owner's arena."""
        return [inflow for inflow in self._inflows.values() if not inflow.done()]

    # ---- Starting ----

    async def arena_on(self, node: str) -> ArenaRef | None:
        """The arena of that node's replica, or None if none can be started there."""
        async with self._turns[node]:
            for _ in range(_STARTS):
                links = (link for link in self.by_name.values() if link.node == node)
                serving = next((link for link in links if link.state is State.SERVING), None)
                try:
                    return await (serving or await self._add(node)).call(Replica.arena_for_user)
                except Broken as error:
                    if self._has_ended:
                        raise Broken(EndReason.DESTROYED) from None
                    if isinstance(error.__cause__, ray.exceptions.ActorUnschedulableError):
                        break  # the node is draining
                    log.warning(
                        "A replica on node %s has ended: %s", node, error.__cause__ or error
                    )
        if node in self._inflows:  # or messages sent by proxy could overtake the last replica's
            await asyncio.wait([self._inflows[node]])
        return None

    async def _add(self, node: str) -> Link:
        self._check_open()
        settings = self._settings
        name = f"{settings.id}-{secrets.token_hex(4)}"
        in_flight = native.max_message_size(growth.initial(settings), settings.pattern)
        await self._budget.admit(in_flight)
        owner = KeeperClient[RelayCalls](ray.get_runtime_context().current_actor, settings.id)

        def open_replica(keeper: Any) -> Rpc[None]:
            return Rpc(keeper.open_replica.remote(name, settings, in_flight, owner))

        try:
            keeper, _ = await run_async(self._pool.open(node, open_replica))
        except BaseException:
            self._release_unused_budget()
            raise
        try:
            self._check_open()
        except (Broken, Closed):
            KeeperClient[Replica](keeper, name).ask(Replica.destroy).ignore()
            raise
        context = RelayContext(
            name, settings, self._provider, self._budget, KeeperClient(keeper, name)
        )
        link = self.by_name[name] = Link(node, context, after=self._inflows.get(node))
        self._inflows[node] = link.inflow
        self._tasks.spawn(self._retire_and_clear_up(name, link))
        return link

    def _check_open(self) -> None:
        if self._has_ended:
            raise Broken(EndReason.DESTROYED)
        if self._is_shut and self._settings.pattern is not Pattern.LATEST:
            raise Closed(EndReason.CLOSED)

    # ---- Ending ----

    async def _retire_and_clear_up(self, name: str, link: Link) -> None:
        """Retire a replica once it is idle, and clear up after it however it ends."""
        while link.state is State.SERVING:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(link.has_ended.wait(), IDLE_TIME / 4)
            if link.state is State.SERVING:
                async with self._turns[link.node]:
                    await link.retire_if_idle(IDLE_TIME)
        await link.finish()
        if link.state is State.RETIRED:
            del self.by_name[name]
            for field, amount in link.share_of_stats().totals.items():
                self._retired.totals[field] += amount
        self._release_unused_budget()

    def _release_unused_budget(self) -> None:
        if not self.living() and not self.inflows():
            self._budget.release()

    def shut(self) -> None:
        """Start no more replicas for senders."""
        self._is_shut = True

    async def raise_flags(self, flags: Flag) -> None:
        """A node that does not respond soon is told when it does, and holds up no caller."""
        if told := [self._tasks.spawn(link.raise_flags(flags)) for link in self.living()]:
            await asyncio.wait(told, timeout=_CLOSE_PATIENCE)

    async def destroy(self) -> None:
        self._has_ended = True
        await asyncio.gather(*(link.destroy() for link in self.by_name.values()))

    # ---- Figures ----

    async def refresh(self) -> None:
        await asyncio.gather(*(link.refresh() for link in self.living()))

    def shares_of_stats(self) -> list[NodeStats]:
        return [self._retired, *(link.share_of_stats() for link in self.by_name.values())]
