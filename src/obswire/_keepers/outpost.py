"""A channel's site on a node other than its own, and the parcels that it sends home."""

import asyncio
import time
from dataclasses import dataclass

from obswire._errors import Closed
from obswire._keepers.site import Site, in_thread
from obswire._transport.address import Settings
from obswire._transport.bundles import INLINE_LIMIT, Bundle
from obswire._transport.calls import repeatable
from obswire._transport.messages import Encoded
from obswire._transport.states import Flag, OnFull
from obswire._transport.waiting import Deadline, Expired, run_async

# Seconds that `collect` waits for a message. It is brief if the home has set room aside for it.
_LONG_POLL, _BRIEF_POLL = 5.0, 0.1
# An arena of this size has room for the small messages of several round trips to the home.
_ROOMY = 16 * 2**20


@dataclass(frozen=True)
class Parcel:
    """One answer to `collect`: messages, if there were any, and how the outpost stands."""

    bundle: Bundle
    next_size: int  # of the message that did not fit, or 0
    backlog: int  # the bytes that are still queued
    sent: int
    dropped: int
    seconds: float  # from the call's arrival until the parcel was ready


class Outpost(Site):
    """The home site makes all the calls that move messages."""

    def __init__(self, name: str, settings: Settings, transit: int) -> None:
        super().__init__(name, settings, transit)
        self._parcels: dict[int, asyncio.Task[Parcel | None]] = {}  # until they have arrived
        self._arrived = self._next_to_pack = self._bytes_under_way = 0
        self._turn = asyncio.Condition()

    @repeatable
    async def collect(
        self, number: int, limit: int, arrived: int, link_speed: float
    ) -> Parcel | None:
        """Parcel `number`, of up to `limit` bytes. None once no message will come.

        Calls may come in any order and more than once. Parcels are packed in the order of their
        numbers, and each is kept until a later call says that all below `arrived` have arrived.
        """
        self._compressor.link_speed = link_speed
        while self._arrived < arrived:
            if parcel := self._parcels.pop(self._arrived).result():
                self._bytes_under_way -= parcel.bundle.wire_size
                parcel.bundle.chunks.clear()  # this frees the blocks that they borrowed
            self._arrived += 1
        if number < self._arrived:  # a late repeat, whose answer nobody reads
            return None
        if number not in self._parcels:
            self._parcels[number] = asyncio.create_task(self._pack(number, limit))
        return await self._parcels[number]

    async def _pack(self, number: int, limit: int) -> Parcel | None:
        start = time.monotonic()
        async with self._turn:
            await self._turn.wait_for(lambda: self._next_to_pack == number or self.has_ended)
            self._next_to_pack += 1
            self._turn.notify_all()
            self._grow_if_cramped()
            deadline = Deadline(_LONG_POLL if limit <= INLINE_LIMIT else _BRIEF_POLL)
            # A borrowed block cannot be dropped, so it could block a sender that must not wait.
            may_borrow = self.settings.on_full is OnFull.BLOCK
            taking = self._take_bundle(self.settings.maxsize or None, limit, deadline, may_borrow)
            try:
                bundle, next_size = await run_async(taking)
            except Closed:
                return None
            except Expired:
                bundle, next_size = Bundle([], [], {}), 0
        self._bytes_under_way += bundle.wire_size
        self._transit.ask_for(self._bytes_under_way)
        arena, seconds = self._port.arena, time.monotonic() - start
        return Parcel(bundle, next_size, arena.queued_bytes, arena.sent, arena.dropped, seconds)

    def _grow_if_cramped(self) -> None:
        """Grow an arena that senders fill between two parcels, since its size limits their rate.

        They do not ask for this themselves: the next parcel makes room before they have stalled.
        """
        live = self._arenas.live
        arena = live.arena
        if arena.capacity < _ROOMY and arena.blocked_senders and arena.growth_would_help:
            self._spawn(self.grow(live.number, 0))

    async def retire(self) -> bool:
        """Send this node's senders back to the home for another outpost. False if it is in use.

        A message that was sent at the last moment moves along, and can still be collected.
        """
        if Flag.SEALED not in self._port.arena.flags:
            if self._port.arena.queued or not await in_thread(self._arenas.vacate):
                return False
            await self.raise_flags(Flag.SHUT | Flag.SEALED)
        return True

    async def mirror(self, message: Encoded) -> None:
        """Make a copy of the home node's newest message the newest here, under the same number."""
        await run_async(self._port.send(message, Deadline(None), relayed=True, order=message.order))

    @repeatable
    async def destroy(self) -> None:
        await super().destroy()
        async with self._turn:
            self._turn.notify_all()
        self._parcels.clear()
