"""A channel as it is hosted on its own node. It has the replicas, and decides when it ends."""

import asyncio
import contextlib
import time
from typing import Any

import ray

from obswire._client.frames import Frame
from obswire._client.keeper_calls import LastState, OwnerCalls
from obswire._errors import Broken
from obswire._keepers import close_after, metrics
from obswire._keepers.hosted_channel import OnError
from obswire._keepers.links import ReplicaLinks
from obswire._keepers.pool import KeeperPool
from obswire._keepers.proxy_server import ProxyServer
from obswire._relay.relay import Relay
from obswire._relay.source_sink import RelayCalls
from obswire._shm.address import ArenaRef, Settings
from obswire._shm.replies import pickled_error
from obswire._shm.states import EndReason, Flag, Moved, Pattern
from obswire._shm.waiting import SLICE, Deadline
from obswire._stats.stats import Stats, add_up

# Once a service is closed, its callers give up if it has had no server for this long.
NO_SERVER_AFTER = 3.0


class Owner(ProxyServer, OwnerCalls, RelayCalls):
    def __init__(self, settings: Settings, on_error: OnError, pool: KeeperPool) -> None:
        super().__init__(settings, on_error)
        self._links = ReplicaLinks(settings, pool, self._provider, self._budget, self._tasks)
        self._closer: asyncio.Task[None] | None = None
        self._exporter: asyncio.Task[None] | None = None
        self._is_shut, self._opened_at = False, time.monotonic()
        self._failure = b""
        self._progress, self._stalled_since = 0, self._opened_at
        self._server_patience = Deadline(NO_SERVER_AFTER)

    @property
    def title(self) -> str:
        """What `obswire doctor` calls the channel."""
        name = self.settings.name
        return self.settings.id if name is None else f"{self.settings.id} ({name})"

    # ---- Other nodes ----

    async def arena_on(self, node: str) -> ArenaRef | None:
        return await (self.arena_to_join() if node == self._node else self._links.arena_on(node))

    def _relay(self, name: str) -> Relay:
        if (link := self._links.by_name.get(name)) is None:
            raise Broken(EndReason.DESTROYED)
        return link.relay

    async def fetch(
        self, relay: str, number: int, credit: int, acknowledged: int, link_speed: float
    ) -> Frame | None:
        return await self._relay(relay).fetch(number, credit, acknowledged, link_speed)

    async def notify(self, relay: str, notice: Any) -> None:
        self._relay(relay).policy.notify(notice)

    async def note_counts(self, replica: str, sent: int, dropped: int) -> None:
        if (link := self._links.by_name.get(replica)) is not None:
            link.note_counts(sent, dropped)

    # ---- Closing ----

    async def close(self) -> None:
        """Refuse senders on all nodes now. Receivers are told once all that was sent is here."""
        if self.settings.pattern is Pattern.SERVICE and not self._is_shut:
            self._tasks.spawn(self._end_calls_without_server())
        self._is_shut = True
        self._links.shut()
        if not (inflows := self._links.inflows()) or self.settings.pattern is Pattern.LATEST:
            return await self.raise_flags(Flag.NO_SENDERS | Flag.NO_MORE_MESSAGES)
        await self.raise_flags(Flag.NO_SENDERS)
        self._tasks.spawn(self._seal_after(inflows))
        return await self._links.raise_flags(Flag.NO_SENDERS | Flag.NO_MORE_MESSAGES)

    async def _seal_after(self, inflows: list[asyncio.Task[None]]) -> None:
        await asyncio.wait(inflows)
        await self.raise_flags(Flag.NO_MORE_MESSAGES)

    async def close_after(self, refs: list[ray.ObjectRef], ignore_failures: bool) -> bool:
        if self._closer is not None:
            return False
        self._closer = self._tasks.spawn(self._close_after(refs, ignore_failures))
        return True

    async def _close_after(self, refs: list[ray.ObjectRef], ignore_failures: bool) -> None:
        error = await close_after.wait_for_all(refs, stop_at_failure=not ignore_failures)
        # A task that fails after a close has most likely just been told of that close.
        if error is not None and not self._is_shut:
            self._failure = pickled_error(error)
            await self.raise_flags(Flag.FAILED)
        await self.close()

    async def failure(self) -> bytes:
        return self._failure

    async def note_server(self) -> None:
        self._server_patience = Deadline(NO_SERVER_AFTER)

    async def _end_calls_without_server(self) -> None:
        """A server shows itself by taking calls, by holding one, or through `note_server`."""
        progress = None
        while progress is None or self._server_patience.left() > 0:
            with contextlib.suppress(Moved):
                arena = self._port.arena
                if progress != (progress := arena.progress) or arena.is_serving:
                    await self.note_server()
            await asyncio.sleep(SLICE)
        await self.raise_flags(Flag.NO_SERVER)  # each relay passes that on, after its last reply

    # ---- Ending ----

    @property
    def is_destroyed(self) -> bool:
        """Whether a process has destroyed the arena, even if its RPC to say so never comes."""
        with contextlib.suppress(Broken, Moved):
            return Flag.DESTROYED in self._port.arena.flags
        return False

    async def last_state(self) -> LastState:
        sent, queued = 0, 1
        with contextlib.suppress(Broken, Moved):
            sent, queued = self._port.arena.sent, self._port.arena.queued
        is_finished = not queued and not self._failure and not self._links.inflows()
        return LastState(self._is_shut, self._is_shut and is_finished, sent)

    async def destroy(self) -> None:
        await asyncio.gather(super().destroy(), self._links.destroy())

    # ---- Figures ----

    def _tend(self) -> None:
        super()._tend()
        self._stalled_seconds()

    def _stalled_seconds(self) -> float:
        """For how long messages have been queued with none received. Each call looks again."""
        now = time.monotonic()
        with contextlib.suppress(Broken, Moved):
            arena = self._port.arena
            has_no_backlog = not arena.queued or self.settings.pattern is Pattern.LATEST
            if has_no_backlog or arena.progress != self._progress:
                self._progress, self._stalled_since = arena.progress, now
        return max(now - self._stalled_since, 0.0)

    async def stats(self) -> Stats:
        await self._links.refresh()
        own = await self.node_stats()
        # Nothing is awaited here, or a message that arrived meanwhile would go uncounted.
        shares = self._links.shares_of_stats()
        own.totals["stalled_seconds"] = self._stalled_seconds()
        seconds = time.monotonic() - self._opened_at
        return add_up(self.settings, self._arenas.capacity(), seconds, [own, *shares])

    async def export_metrics(self, label: str, interval: float) -> None:
        if self._exporter is not None:
            self._exporter.cancel()
        self._exporter = self._tasks.spawn(metrics.export(self.stats, label, interval))
