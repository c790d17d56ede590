"""The policy of a `Channel`: messages go from a replica to the owner."""

import asyncio

import numpy as np

from obswire._client.frames import Frame, take_frame
from obswire._relay.counting import CountingSink, stamp
from obswire._relay.line_places import LinePlacesPort
from obswire._relay.source_sink import RelayCalls, RelayContext, Source
from obswire._shm.background import Tasks
from obswire._shm.local import LocalPort
from obswire._shm.messages import Encoded
from obswire._shm.states import OnFull
from obswire._shm.waiting import Deadline, run_async

# An arena of this size has room for the small messages of several round trips to the owner.
_ROOMY = 16 * 2**20
_RECOUNT_EVERY = 0.5  # seconds between two counts of a node's senders, while the owner is full


class MessageSource(Source):
    def __init__(self, context: RelayContext, tasks: Tasks) -> None:
        super().__init__(context, tasks)
        self._port = LocalPort(context.provider)

    async def take(self, credit: int, deadline: Deadline) -> Frame:
        settings, provider = self.context.settings, self.context.provider
        arena = await run_async(provider.join(deadline))
        # Senders that fill the arena between two frames are held back by its size. They do not ask
        # for a larger one themselves, since the next frame makes room before they have stalled.
        if arena.capacity < _ROOMY and arena.blocked_senders and arena.growth_would_help:
            self.tasks.spawn(run_async(provider.grow(arena, 0, Deadline(None))))
        # A borrowed block cannot be dropped, so it could block a sender that must not wait.
        may_borrow = settings.on_full is OnFull.BLOCK
        most = settings.maxsize or None
        taking = take_frame(self._port, most, credit, deadline, self.compressor, may_borrow)
        frame = await run_async(taking)
        return stamp(frame, provider.arena, frame.next_size)


class MessageSink(CountingSink):
    """When the owner is full, it takes a place in line for each sender on the other node."""

    def __init__(self, context: RelayContext, tasks: Tasks) -> None:
        super().__init__(context, tasks)
        if context.settings.maxsize:  # its user wants few messages to wait anywhere
            self.window = 1
        self._port = LinePlacesPort(context.provider, self._places_wanted)
        self._senders, self._is_blocked = 1, asyncio.Event()
        tasks.spawn(self._count_senders())

    async def put_each(self, frame: Frame) -> None:
        places, forward = self._port.places, self._port.arena.forward
        for data, handles in frame:
            if places or handles or not forward(data):
                message = Encoded(np.asarray(data), handles)
                await run_async(self._port.send(message, Deadline(None), relayed=True))
                forward = self._port.arena.forward
            self.count(len(data))

    def pause(self) -> None:
        self._port.leave()

    @property
    def wants_more(self) -> bool:
        return self.waiting < self._senders

    def _places_wanted(self) -> int:
        self._is_blocked.set()
        return min(self._senders, self.waiting)

    async def _count_senders(self) -> None:
        """Count the processes there that have sent or waited since the last count."""
        before: set[tuple[int, int, float]] = set()
        while await self._is_blocked.wait():
            stats = await run_async(self.context.peer.ask(RelayCalls.node_stats).result())
            rows = {(row.pid, row.sent, row.blocked_seconds) for row in stats.processes}
            self._senders, before = max(len(rows - before), 1), rows
            self.changed.set()
            self._is_blocked.clear()
            await asyncio.sleep(_RECOUNT_EVERY)
