"""The home keeper's side of a node that sends: bringing its messages in."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from obswire._errors import Broken
from obswire._keepers.branch import Branch, Spawn, State
from obswire._keepers.outpost import Outpost, Parcel
from obswire._keepers.stand_ins import StandIn
from obswire._keepers.transit import Transit
from obswire._transport.bundles import INLINE_LIMIT, Bundle
from obswire._transport.calls import KeeperClient
from obswire._transport.compression import Speedometer
from obswire._transport.local import Host
from obswire._transport.messages import Encoded
from obswire._transport.stats import Census
from obswire._transport.waiting import Copy, Deadline, run_async

_WINDOW = 3  # parcels under way from one node: one being packed, one moved and one unpacked
_PARCEL_LIMIT = 8 * 2**20
_RECOUNT_EVERY = 0.5  # seconds between two counts of a node's senders, while the channel is full


@dataclass(frozen=True)
class Dock:
    """What the branches of one channel share at its home."""

    host: Host
    transit: Transit
    allowance: Callable[[], int]  # the bytes of `transit` that one node's parcels may take
    maxsize: int
    spawn: Spawn


class Inbound(Branch):
    """Pulls parcels only while there is room for them, so a full channel blocks far senders."""

    has_senders = True

    def __init__(
        self,
        node: str,
        outpost: KeeperClient[Outpost],
        dock: Dock,
        after: asyncio.Task[None] | None,
    ) -> None:
        """`after` is the relay of the node's last outpost, whose messages come first."""
        super().__init__(node, outpost)
        self._dock, self._after = dock, after
        self._port = StandIn(dock.host, self._places_wanted)
        self._link = Speedometer()

        # Each parcel that was asked for and is not unloaded yet, in order. None marks the end.
        self._parcels: asyncio.Queue[asyncio.Task[Bundle | None] | None] = asyncio.Queue()
        self._asked: dict[int, int] = {}  # the limits of those that have not come, by number
        self._under_way = self._credit = 0  # parcels, and the bytes of transit that they have
        self._newest, self._newest_bytes, self._expected_size = -1, 0, 0
        self._is_emptied = False
        self._changed, self._is_blocked, self._has_all = (asyncio.Event() for _ in range(3))

        self._senders = 1
        self._collected = self._arrived = self._lost = self._bytes_at_hand = 0

    async def run(self) -> None:
        if self._after is not None:
            await asyncio.wait([self._after])
        self._dock.spawn(self._pull())
        counting = self._dock.spawn(self._count_senders())
        try:
            while await self._unload_next():
                self._under_way -= 1
                self._changed.set()
        finally:
            counting.cancel()
            self._port.leave()

    # ---- Asking for parcels ----

    async def _pull(self) -> None:
        number = 0
        while self._asked or (self.is_alive and not self._is_emptied):
            if not (limit := self._next_limit()):
                self._changed.clear()
                await self._changed.wait()
                continue
            if credit := _credit_for(limit):
                await self._dock.transit.take(credit)
            self._asked[number] = limit
            self._under_way, self._credit = self._under_way + 1, self._credit + credit
            self._parcels.put_nowait(self._dock.spawn(self._collect(number, limit)))
            number += 1
        self._parcels.put_nowait(None)
        self._has_all.set()

    def _next_limit(self) -> int:
        """The most bytes for the next parcel, or 0 if it is not the time to ask for one."""
        backlog, allowance = self._known.totals["queued_bytes"], self._dock.allowance()
        # As much as came last time may be sent again while our call is on its way.
        likely = backlog + self._newest_bytes
        limit = max(self._expected_size, min(likely, allowance // _WINDOW, _PARCEL_LIMIT))
        # Small messages gain more from filling one parcel than from overlapping several.
        has_more = self._expected_size > INLINE_LIMIT or backlog > sum(self._asked.values())
        is_in_window = self._under_way < (1 if self._dock.maxsize else _WINDOW)
        lacks_messages = not self._asked and self._at_hand < self._senders
        is_wanted = lacks_messages or (is_in_window and (has_more or not self._asked))
        is_allowed = not self._credit or self._credit + _credit_for(limit) <= allowance
        is_open = self.is_alive and not self._is_emptied
        return max(limit, INLINE_LIMIT) if is_wanted and is_allowed and is_open else 0

    async def _collect(self, number: int, limit: int) -> Bundle | None:
        start, bundle = time.monotonic(), None
        with self._serving():
            arrived = min(self._asked)
            parcel = await self.call(Outpost.collect, number, limit, arrived, self._link.speed)
            if parcel is None:
                self._is_emptied = True
            else:
                self._note(number, parcel)
                bundle = parcel.bundle
                self._link.note(bundle.wire_size, start + parcel.seconds, time.monotonic())
        del self._asked[number]
        self._return_credit(_credit_for(limit) - _credit_for(bundle.wire_size if bundle else 0))
        return bundle

    def _note(self, number: int, parcel: Parcel) -> None:
        sizes = parcel.bundle.sizes
        self.note_counts(parcel.sent, parcel.dropped)
        self._collected += len(sizes)
        self._bytes_at_hand += sum(sizes)
        if sizes:
            self.last_used = time.monotonic()
        if number > self._newest:
            self._newest, self._expected_size = number, parcel.next_size or max(sizes, default=0)
            self._newest_bytes = sum(sizes)
            self._known.totals["queued_bytes"] = parcel.backlog

    def _return_credit(self, nbytes: int) -> None:
        self._credit -= nbytes
        self._dock.transit.give(nbytes)
        self._changed.set()

    # ---- Unloading them ----

    @property
    def _at_hand(self) -> int:
        """The messages that have reached this node, and wait for room in its arena."""
        return self._collected - self._arrived - self._lost

    async def _unload_next(self) -> bool:
        if (coming := await self._parcels.get()) is None:
            return False
        if not coming.done():
            self._port.leave()
        if (bundle := await coming) is not None:
            arrived_before = self._arrived
            with self._serving():
                await self._unload(bundle)
            self._lost += len(bundle.sizes) - (self._arrived - arrived_before)
            self._bytes_at_hand -= sum(bundle.sizes[self._arrived - arrived_before :])
            self._return_credit(_credit_for(bundle.wire_size))
            bundle.chunks.clear()  # they pin Ray's store, and the finished task may outlive us
        return True

    async def _unload(self, bundle: Bundle) -> None:
        if any(chunk.expands_to for chunk in bundle.chunks):
            bundle = await Copy(bundle.expanded, sum(bundle.sizes)).wait_async()
        places, forward = self._port.places, self._port.arena.forward
        for data, handles in bundle:
            if places or handles or not forward(data):
                message = Encoded(np.asarray(data), handles)
                await run_async(self._port.send(message, Deadline(None), relayed=True))
                forward = self._port.arena.forward
            self._arrived += 1
            self._bytes_at_hand -= len(data)

    def _places_wanted(self) -> int:
        """One place in line for each of the node's senders, as if they were here."""
        self._is_blocked.set()
        return min(self._senders, self._at_hand)

    async def _count_senders(self) -> None:
        """Those who have sent or waited since the last count. It matters only when we wait."""
        before: set[tuple[int, int, float]] = set()
        while await self._is_blocked.wait():
            await self.refresh()
            rows = {(row.pid, row.sent, row.blocked_seconds) for row in self._known.processes}
            self._senders, before = max(len(rows - before), 1), rows
            self._changed.set()
            self._is_blocked.clear()
            await asyncio.sleep(_RECOUNT_EVERY)

    # ---- Retiring, and figures ----

    async def note_use(self) -> None:
        if self._known.totals["queued_bytes"] and not self._is_emptied:
            self.last_used = time.monotonic()

    async def begin_retiring(self) -> None:
        with contextlib.suppress(Broken):
            if await self.call(Outpost.retire) and self.state is State.SERVING:
                self.state = State.RETIRING

    async def finish_retiring(self) -> None:
        await self._has_all.wait()
        await self.refresh()
        await super().finish_retiring()

    def share_of_stats(self) -> Census:
        share, known = super().share_of_stats(), self._known.totals
        on_node = known["sent"] - known["dropped"] - self._collected
        share.totals.update(
            sent=known["sent"] - self._arrived,  # the home arena counts those that have arrived
            dropped=known["dropped"],
            pickled=known["pickled"],
            blocked_seconds=known["blocked_seconds"],
            lost=self._lost + (0 if self.is_alive else on_node),
            queued=self._at_hand + (on_node if self.is_alive else 0),
            queued_bytes=self._bytes_at_hand + (known["queued_bytes"] if self.is_alive else 0),
        )
        return share


def _credit_for(nbytes: int) -> int:
    """The bytes of Ray's store that a parcel of this size takes."""
    return nbytes if nbytes > INLINE_LIMIT else 0
