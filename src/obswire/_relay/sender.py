"""The sending half of a relay: it packs each frame once, and keeps it until it is acknowledged."""

import asyncio
import time

from obswire._client.frames import Frame
from obswire._errors import Broken, Closed
from obswire._relay.source_sink import Source
from obswire._shm.messages import INLINE_LIMIT
from obswire._shm.states import EndReason
from obswire._shm.waiting import Deadline, Expired

# Seconds that a fetch waits for something to send. It is brief if the receiver has set room aside
# for the frame, since other nodes may need that room.
_LONG_POLL, _BRIEF_POLL = 5.0, 0.1


class FrameSender:
    def __init__(self, source: Source) -> None:
        self.last_sent = 0.0  # when a frame last had a message
        self._source = source
        self._frames: dict[int, asyncio.Task[Frame | None]] = {}  # those not yet acknowledged
        self._acknowledged = self._next_to_pack = self._bytes_in_flight = 0
        self._turn = asyncio.Condition()
        self._is_stopped = False

    async def fetch(self, number: int, credit: int, acknowledged: int) -> Frame | None:
        """Frame `number`, of at most `credit` bytes; None once the source has ended.

        Fetches may come in any order, and Ray repeats one whose connection broke. So each frame is
        kept until a later fetch says that all those below `acknowledged` have arrived.
        """
        while self._acknowledged < acknowledged and not self._is_stopped:
            if frame := self._frames.pop(self._acknowledged).result():
                self._bytes_in_flight -= frame.wire_size
                frame.release()
            self._acknowledged += 1
        if number < self._acknowledged:  # a late repeat, whose result nobody reads
            return None
        if not self._is_stopped:
            if number not in self._frames:
                self._frames[number] = asyncio.create_task(self._pack(number, credit))
            await asyncio.wait([packing := self._frames[number]])
        if self._is_stopped:
            raise Broken(EndReason.DESTROYED)
        return packing.result()

    async def _pack(self, number: int, credit: int) -> Frame | None:
        start = time.monotonic()
        async with self._turn:
            await self._turn.wait_for(lambda: self._next_to_pack == number)
            self._next_to_pack += 1
            self._turn.notify_all()
            deadline = Deadline(_LONG_POLL if credit <= INLINE_LIMIT else _BRIEF_POLL)
            try:
                frame = await self._source.take(credit, deadline)
            except Closed:
                return None
            except Expired:
                frame = Frame()
        now = time.monotonic()
        frame.packing_seconds = now - start
        if frame.sizes:
            self.last_sent = now
        self._bytes_in_flight += frame.wire_size
        self._source.context.budget.ask_for(self._bytes_in_flight)
        return frame

    def stop(self) -> None:
        self._is_stopped = True
        while self._frames:
            _, packing = self._frames.popitem()
            if not packing.cancel():
                packing.exception()  # or asyncio would log one that no fetch has waited for
