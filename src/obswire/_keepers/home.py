"""A channel's site on its own node. It owns the outposts, and decides when the channel ends."""

import asyncio
import contextlib
from typing import cast

import ray

from obswire._keepers import metrics, tasks
from obswire._keepers.branches import Branches
from obswire._keepers.pool import KeeperPool
from obswire._keepers.site import Site
from obswire._keepers.stand_ins import ProxiedSenders
from obswire._transport import native
from obswire._transport.address import ArenaRef, Settings
from obswire._transport.bundles import Bundle
from obswire._transport.calls import HomeCalls
from obswire._transport.messages import Encoded
from obswire._transport.port import Counts
from obswire._transport.states import Flag
from obswire._transport.stats import Stats, add_up
from obswire._transport.waiting import Copy, Deadline, Expired, run_async


class Home(Site, HomeCalls):
    _branches_class = Branches

    def __init__(self, settings: Settings, pool: KeeperPool) -> None:
        super().__init__(settings.id, settings)
        self._branches = self._branches_class(
            settings, pool, self._host, self._transit, self._spawn
        )
        self._proxied = ProxiedSenders(self._host)
        self._most_in_transit = native.max_message_size(settings.capacity)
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

    async def arena_on(self, node: str) -> ArenaRef | None:
        return await (self.arena_ref() if node == self._node else self._branches.arena_on(node))

    async def note_counts(self, site: str, sent: int, dropped: int) -> None:
        self._branches.note_counts(site, sent, dropped)

    # ---- Processes that cannot map the arena ----

    async def _admit_transit(self) -> None:
        """Set room aside in the store for the largest message that the arena takes at present."""
        await self._transit.admit(min(self._port.arena.max_message_size, self._most_in_transit))

    async def send(
        self, message: Encoded, seconds: float, caller: int = 0, will_return: bool = False
    ) -> int | None:
        await self._admit_transit()
        return await self._proxied.send(message, seconds, caller, will_return)

    async def send_all(self, messages: list[Encoded]) -> bool:
        await self._admit_transit()
        with contextlib.suppress(Expired):
            await run_async(self._port.send_all(messages))
            return True
        return False

    async def receive(self, limit: int) -> Bundle | None:
        await self._admit_transit()
        room = max(self._port.arena.max_message_size, self._most_in_transit)
        with contextlib.suppress(Expired):
            if not self._host.leftovers:
                bundle, _ = await run_async(self._take_bundle(limit, room, Deadline(0)))
                self._transit.ask_for(bundle.wire_size)
                return bundle if bundle.sizes else None
            first = await run_async(self._port.receive(Deadline(0), to_copy=True))
            handles = {0: first.handles} if first.handles else {}
            return Bundle.of([first.buffer], handles, self._compressor)
        return None

    async def receive_all(self, count: int) -> list[Encoded] | None:
        await self._admit_transit()
        with contextlib.suppress(Expired):
            return [each.encoded() for each in await run_async(self._port.receive_all(count))]
        return None

    async def wait_for_message(self, seconds: float) -> bool:
        with contextlib.suppress(Expired):
            await run_async(self._port.wait_for_newer(0, Deadline(seconds)))
            return True
        return False

    async def newest(self, newer_than: int, seconds: float) -> Encoded | None:
        await self._admit_transit()
        with contextlib.suppress(Expired):
            newest = (await run_async(self._port.newest(newer_than, Deadline(seconds)))).encoded()
            shrinking = Copy(lambda: self._compressor.shrink(newest), newest.size)
            return cast(Encoded, await shrinking.wait_async())
        return None

    async def counts(self) -> Counts:
        return await run_async(self._port.counts())

    # ---- Ending ----

    async def close(self) -> None:
        """Refuse senders on all nodes now. Receivers are told once all that was sent is here."""
        self._is_shut = True
        self._branches.shut()
        if not (relays := self._branches.relays()):
            await self.raise_flags(Flag.SHUT | Flag.SEALED)
            return
        await self.raise_flags(Flag.SHUT)
        self._spawn(self._seal_after(relays))
        await self._branches.refuse_senders()

    async def _seal_after(self, relays: list[asyncio.Task[None]]) -> None:
        await asyncio.wait(relays)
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
        await asyncio.gather(super().destroy(), self._branches.destroy())

    # ---- Diagnosis ----

    async def stats(self) -> Stats:
        await self._branches.refresh()
        own = await self.census()
        # Nothing is awaited here, or a message that came home meanwhile would go uncounted.
        shares = self._branches.shares_of_stats()
        return add_up(self._arenas.capacity(), self.settings.capacity, [own, *shares])

    async def export_metrics(self, label: str, interval: float) -> None:
        if self._exporter is not None:
            self._exporter.cancel()
        self._exporter = self._spawn(metrics.export(self.stats, label, interval))
