"""A channel as it is hosted on a node other than its own."""

import time
from typing import Any

from obswire._client.frames import Frame
from obswire._client.rpc import KeeperClient, repeatable
from obswire._errors import Broken, ObswireError
from obswire._keepers.hosted_channel import HostedChannel, OnError
from obswire._relay.receiver import FrameReceiver
from obswire._relay.relay import AT_REPLICA, Relay
from obswire._relay.source_sink import RelayCalls, RelayContext
from obswire._shm.address import ArenaRef, Settings
from obswire._shm.states import Flag, Pattern

_IDLE_WORKER = "ray::IDLE"  # how the name of a Ray worker begins while it has no task


class Replica(HostedChannel, RelayCalls):
    """It gives that node's processes an arena, and has one relay, to the owner."""

    def __init__(
        self,
        name: str,
        settings: Settings,
        on_error: OnError,
        in_flight: int,
        owner: KeeperClient[RelayCalls],
    ) -> None:
        super().__init__(name, settings, on_error, in_flight)
        self._context = RelayContext(name, settings, self._provider, self._budget, owner)
        self._relay: Relay | None = None
        self._error: Exception | None = None
        self._last_used, self._is_retired = time.monotonic(), False

    def _started(self) -> Relay:
        """The relay starts at the owner's first word, by when that is ready for fetches."""
        if self._relay is None:
            self._relay = Relay(AT_REPLICA[self.settings.pattern], self._context, self._fail)
            if self._relay.receiver is not None:
                self._relay.tasks.spawn(self._receive(self._relay.receiver))
        return self._relay

    async def _receive(self, receiver: FrameReceiver) -> None:
        await receiver.run()
        if self._error is None:
            # No version will come any more, or no reply.
            await self.raise_flags(Flag.NO_SENDERS | Flag.NO_MORE_MESSAGES | Flag.NO_SERVER)

    def _fail(self, error: Exception) -> None:
        self._error = error
        if not self._is_retired:
            super()._fail(error)

    @repeatable
    async def arena_for_user(self) -> ArenaRef | None:
        """The arena, for a process that is about to join. A `Latest`'s has the newest version."""
        self._last_used, receiver = time.monotonic(), self._started().receiver
        if receiver is not None and self.settings.pattern is Pattern.LATEST:
            await receiver.has_begun.wait()
        if isinstance(self._error, ObswireError):
            raise self._error
        return await self.arena_to_join()

    async def fetch(
        self, relay: str, number: int, credit: int, acknowledged: int, link_speed: float
    ) -> Frame | None:
        try:
            return await self._started().fetch(number, credit, acknowledged, link_speed)
        except Broken:
            if self._is_retired and not self.has_ended:  # its arena ended with nothing in it
                return None
            raise

    async def notify(self, relay: str, notice: Any) -> None:
        self._started().policy.notify(notice)

    @repeatable
    async def retire_if_idle(self, idle_time: float) -> bool:
        """Refuse all further use, so that this node's processes ask the owner for a new replica."""
        if self._is_retired:
            return True
        is_latest, sender = self.settings.pattern is Pattern.LATEST, self._started().sender
        if is_latest:  # reading leaves no trace, so any process that is at work may be reading
            processes = (await self.node_stats()).processes
            if any(not process.name.startswith(_IDLE_WORKER) for process in processes):
                self._last_used = time.monotonic()
        last_used = max(self._last_used, 0 if sender is None else sender.last_sent)
        if time.monotonic() - last_used > idle_time:
            self._is_retired = is_latest or self._arenas.end_if_unused()
        return self._is_retired

    @repeatable
    async def destroy(self) -> None:
        if self._relay is not None:
            self._relay.stop()
        await super().destroy()
