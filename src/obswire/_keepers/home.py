"""A channel's site on its own node. It owns the outposts, and decides when the channel ends."""

import asyncio
import contextlib
import secrets
from collections import defaultdict
from typing import Any

import ray

from obswire._errors import Broken, Closed
from obswire._keepers import metrics, tasks
from obswire._keepers.outpost import Outpost
from obswire._keepers.pool import KeeperPool
from obswire._keepers.relay import Branch, Budget, Inbound, Outbound, Shared
from obswire._keepers.site import Site
from obswire._transport import native
from obswire._transport.address import ArenaRef, Settings
from obswire._transport.calls import HomeCalls, KeeperClient, Request
from obswire._transport.messages import Encoded
from obswire._transport.port import Counts
from obswire._transport.states import Fate, Flag, Pattern
from obswire._transport.stats import Stats, add_up
from obswire._transport.waiting import Deadline, Expired, run_async

_DESTROY_PATIENCE = 2.0


class Home(Site, HomeCalls):
    def __init__(self, settings: Settings, pool: KeeperPool) -> None:
        super().__init__(settings.id, settings)
        self._pool = pool
        self._branches: list[Branch] = []  # the lost ones too, for their figures
        self._relays: dict[str, asyncio.Task[None]] = {}  # the last of each node
        self._node_turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._budget = Budget(settings.id, native.max_message_size(settings.capacity))
        self._shared = Shared(self._port)
        self._watcher: asyncio.Task[None] | None = None
        self._exporter: asyncio.Task[None] | None = None
        self._is_shut = False
        self._failure = b""

    @property
    def title(self) -> str:
        """What `obswire doctor` calls the channel."""
        name = self.settings.name
        return self.settings.id if name is None else f"{self.settings.id} ({name})"

    # ---- Other nodes ----

    async def arena_on(self, node: str) -> ArenaRef:
        if node == self._node:
            return await self.arena_ref()
        async with self._node_turns[node]:
            for branch in self._living(node):
                with contextlib.suppress(Broken):
                    return await branch.call(Outpost.arena_ref)
            return await (await self._add_branch(node)).call(Outpost.arena_ref)

    def _living(self, node: str | None = None) -> list[Branch]:
        return [b for b in self._branches if not b.is_lost and node in (None, b.node)]

    async def _add_branch(self, node: str) -> Branch:
        await self._budget.admit()
        name = f"{self.name}-{secrets.token_hex(4)}"

        def open_outpost(keeper: Any) -> Request[None]:
            return Request(keeper.open_outpost.remote(name, self.settings, self._budget.total))

        keeper, _ = await run_async(self._pool.open(node, open_outpost))
        outpost = KeeperClient[Outpost](keeper, name)
        branch: Inbound | Outbound
        try:
            if self.settings.pattern is Pattern.LATEST:
                branch = Outbound(node, outpost, self._port, self._shared)
                await branch.catch_up()
            else:
                branch = Inbound(node, outpost, self._port, self._budget, self.settings.maxsize)
            if self.has_ended:
                raise Broken(Fate.DESTROYED)
            if self._is_shut and isinstance(branch, Inbound):
                raise Closed(Fate.CLOSED)
        except BaseException:
            outpost.ask(Outpost.destroy)
            raise
        if isinstance(branch, Inbound):
            self._relays[node] = self._spawn(branch.run(after=self._relays.get(node)))
        else:
            self._spawn(branch.run())
        self._branches.append(branch)
        return branch

    # ---- Processes that cannot map the arena ----

    async def send(self, message: Encoded, seconds: float) -> int | None:
        await self._budget.admit()
        with contextlib.suppress(Expired):
            return await run_async(self._port.send(message, Deadline(seconds)))
        return None

    async def send_all(self, messages: list[Encoded]) -> bool:
        await self._budget.admit()
        with contextlib.suppress(Expired):
            await run_async(self._port.send_all(messages))
            return True
        return False

    async def receive(self) -> Encoded | None:
        await self._budget.admit()
        with contextlib.suppress(Expired):
            return (await run_async(self._port.receive(Deadline(0), to_copy=True))).encoded()
        return None

    async def receive_all(self, count: int) -> list[Encoded] | None:
        await self._budget.admit()
        with contextlib.suppress(Expired):
            return [each.encoded() for each in await run_async(self._port.receive_all(count))]
        return None

    async def wait_for_message(self, seconds: float) -> bool:
        with contextlib.suppress(Expired):
            await run_async(self._port.wait_for_newer(0, Deadline(seconds)))
            return True
        return False

    async def newest(self, newer_than: int, seconds: float) -> Encoded | None:
        await self._budget.admit()
        with contextlib.suppress(Expired):
            return (await run_async(self._port.newest(newer_than, Deadline(seconds)))).encoded()
        return None

    async def counts(self) -> Counts:
        return await run_async(self._port.counts())

    # ---- Ending ----

    async def close(self) -> None:
        """Refuse senders on all nodes now. Receivers are told once all that was sent is here."""
        self._is_shut = True
        if not self._relays:
            await self.raise_flags(Flag.SHUT | Flag.SEALED)
            return
        await self.raise_flags(Flag.SHUT)
        self._spawn(self._seal_after_relays())
        await asyncio.gather(*(b.raise_flags(Flag.SHUT | Flag.SEALED) for b in self._living()))

    async def _seal_after_relays(self) -> None:
        await asyncio.wait(self._relays.values())
        await self.raise_flags(Flag.SEALED)

    async def close_after(self, refs: list[ray.ObjectRef], ignore_failures: bool) -> bool:
        if self._watcher is not None:
            return False
        self._watcher = self._spawn(self._close_after(refs, ignore_failures))
        return True

    async def _close_after(self, refs: list[ray.ObjectRef], ignore_failures: bool) -> None:
        error = await tasks.wait_for_all(refs, stop_at_failure=not ignore_failures)
        # A task that fails after a close has most likely just been told of that close.
        if error is not None and not self._is_shut:
            self._failure = tasks.pickled(error)
            await self.raise_flags(Flag.FAILED)
        await self.close()

    async def failure(self) -> bytes:
        return self._failure

    async def destroy(self) -> None:
        await super().destroy()
        await asyncio.gather(*(branch.destroy(_DESTROY_PATIENCE) for branch in self._living()))

    # ---- Diagnosis ----

    async def stats(self) -> Stats:
        await asyncio.gather(*(branch.refresh() for branch in self._branches))
        own = await self.census()
        # Nothing is awaited here, or a message that came home meanwhile would go uncounted.
        shares = [branch.share_of_stats() for branch in self._branches]
        return add_up(self._arenas.capacity(), self.settings.capacity, [own, *shares])

    async def export_metrics(self, label: str, interval: float) -> None:
        if self._exporter is not None:
            self._exporter.cancel()
        self._exporter = self._spawn(metrics.export(self.stats, label, interval))
