"""All the outposts of one channel: starting, replacing and retiring them."""

import asyncio
import logging
import secrets
import time
from collections import defaultdict
from typing import Any

import ray

from obswire._errors import Broken, Closed
from obswire._keepers import growth
from obswire._keepers.branch import Branch, Spawn, State
from obswire._keepers.inbound import Dock, Inbound
from obswire._keepers.outbound import Outbound, Shared
from obswire._keepers.outpost import Outpost
from obswire._keepers.pool import KeeperPool
from obswire._keepers.site import OwnHost
from obswire._keepers.transit import Transit
from obswire._transport import native
from obswire._transport.address import ArenaRef, Settings
from obswire._transport.calls import KeeperClient, Request
from obswire._transport.compression import Compressor
from obswire._transport.local import LocalPort
from obswire._transport.states import Fate, Flag, Pattern
from obswire._transport.stats import Census
from obswire._transport.waiting import run_async

# Seconds without use before an outpost retires. Its keeper then lingers for a while, and after
# that the autoscaler may remove the node.
IDLE_TIME = 20.0
_STARTS = 3  # outposts that may die while they start, before a process turns to the proxy
_CLOSE_PATIENCE = 5.0


class Branches:
    def __init__(
        self, settings: Settings, pool: KeeperPool, host: OwnHost, transit: Transit, spawn: Spawn
    ) -> None:
        self._settings, self._pool, self._transit, self._spawn = settings, pool, transit, spawn
        self._dock = Dock(host, transit, self._allowance, settings.maxsize, spawn)
        self._shared = Shared(LocalPort(host), Compressor(settings.compression), transit)
        self._branches: dict[str, Branch] = {}  # by site; the lost ones too, for their figures
        self._retired = Census()
        self._relays: dict[str, asyncio.Task[None]] = {}  # the last inbound one of each node
        self._turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._is_shut = self._has_ended = False

    def _living(self) -> list[Branch]:
        return [branch for branch in self._branches.values() if branch.is_alive]

    def _allowance(self) -> int:
        return native.max_message_size(self._settings.capacity) // max(len(self._living()), 1)

    # ---- Starting ----

    async def arena_on(self, node: str) -> ArenaRef | None:
        """The arena of that node's outpost, or None if none can be started there."""
        async with self._turns[node]:
            for _ in range(_STARTS):
                serving = [b for b in self._living() if b.node == node and b.state is State.SERVING]
                try:
                    branch = serving[0] if serving else await self._add(node)
                    branch.last_used = time.monotonic()
                    return await branch.call(Outpost.arena_ref)
                except Broken as error:
                    if self._has_ended:
                        raise Broken(Fate.DESTROYED) from None
                    if isinstance(error.__cause__, ray.exceptions.ActorUnschedulableError):
                        break  # the node is draining
                    logging.getLogger("obswire").warning(
                        "An outpost on node %s has ended: %s", node, error.__cause__ or error
                    )
        if node in self._relays:  # or messages sent by proxy could overtake the last outpost's
            await asyncio.wait([self._relays[node]])
        return None

    async def _add(self, node: str) -> Branch:
        self._check_open()
        settings = self._settings
        name = f"{settings.id}-{secrets.token_hex(4)}"
        transit = native.max_message_size(
            growth.first(settings.capacity) if settings.grows else settings.capacity
        )
        await self._transit.admit(transit)

        def open_outpost(keeper: Any) -> Request[None]:
            return Request(keeper.open_outpost.remote(name, settings, transit))

        keeper, _ = await run_async(self._pool.open(node, open_outpost))
        outpost = KeeperClient[Outpost](keeper, name)
        try:
            branch = await self._new_branch(node, outpost)
            self._check_open()
        except BaseException:
            outpost.ask(Outpost.destroy)
            raise
        relay = self._spawn(branch.run())
        if branch.has_senders:
            self._relays[node] = relay
        self._branches[name] = branch
        self._spawn(self._retire_when_idle(branch, relay))
        return branch

    async def _new_branch(self, node: str, outpost: KeeperClient[Outpost]) -> Branch:
        if self._settings.pattern is not Pattern.LATEST:
            return Inbound(node, outpost, self._dock, after=self._relays.get(node))
        branch = Outbound(node, outpost, self._shared)
        await branch.catch_up()
        return branch

    def _check_open(self) -> None:
        if self._has_ended:
            raise Broken(Fate.DESTROYED)
        if self._is_shut and self._settings.pattern is not Pattern.LATEST:
            raise Closed(Fate.CLOSED)

    # ---- Ending ----

    async def _retire_when_idle(self, branch: Branch, relay: asyncio.Task[None]) -> None:
        while branch.state is State.SERVING:
            await asyncio.sleep(IDLE_TIME / 4)
            await branch.note_use()
            async with self._turns[branch.node]:
                if time.monotonic() - branch.last_used > IDLE_TIME:
                    await branch.begin_retiring()
        await branch.finish_retiring()
        if not branch.has_senders:
            relay.cancel()
        await asyncio.wait([relay])
        if branch.state is State.RETIRED:
            del self._branches[branch.outpost.site]
            for name, amount in branch.share_of_stats().totals.items():
                self._retired.totals[name] += amount
        if not self._living() and not self.relays():
            self._shared.release()
            self._transit.release()

    def relays(self) -> list[asyncio.Task[None]]:
        """The tasks that may still bring messages home."""
        return [relay for relay in self._relays.values() if not relay.done()]

    def shut(self) -> None:
        """Start no more outposts for senders."""
        self._is_shut = True

    async def refuse_senders(self) -> None:
        """A node that does not answer soon is told when it does, and holds up no caller."""
        sending = [branch for branch in self._living() if branch.has_senders]
        if told := [self._spawn(each.raise_flags(Flag.SHUT | Flag.SEALED)) for each in sending]:
            await asyncio.wait(told, timeout=_CLOSE_PATIENCE)

    async def destroy(self) -> None:
        self._has_ended = True
        await asyncio.gather(*(branch.destroy() for branch in self._living()))

    # ---- Figures ----

    def note_counts(self, site: str, sent: int, dropped: int) -> None:
        if site in self._branches:
            self._branches[site].note_counts(sent, dropped)

    async def refresh(self) -> None:
        await asyncio.gather(*(branch.refresh() for branch in self._living()))

    def shares_of_stats(self) -> list[Census]:
        return [self._retired, *(branch.share_of_stats() for branch in self._branches.values())]
