"""The receiving half of a relay: it fetches frames while there is room, and delivers them in order.

It stops fetching while its sink is blocked, which in turn blocks the senders on the other node.
"""

import asyncio
import time
from collections.abc import Callable

from obswire._client.compression import Speedometer
from obswire._client.frames import Frame
from obswire._relay.source_sink import RelayCalls, Sink
from obswire._shm.messages import INLINE_LIMIT
from obswire._shm.waiting import run_async

_MOST_CREDIT = 8 * 2**20  # for one frame, unless a single message is larger


class FrameReceiver:
    def __init__(self, sink: Sink, on_error: Callable[[Exception], None]) -> None:
        """After an error it fetches no more, but still delivers the frames that have arrived."""
        self.has_begun = asyncio.Event()  # the first frame is delivered, or none will be
        self.has_all = asyncio.Event()  # no more frames will arrive
        self._sink, self._on_error = sink, on_error
        self._budget = sink.context.budget
        self._link = Speedometer()
        self._is_open = True

        # The frames that were asked for and are not delivered yet, in order. None marks the end.
        self._frames: asyncio.Queue[asyncio.Task[Frame | None] | None] = asyncio.Queue()
        self._credits: dict[int, int] = {}  # of those that have not arrived, by their numbers
        self._under_way = self._budget_taken = 0
        # What the newest frame to arrive says of those to come.
        self._newest = -1
        self._backlog = self._next_size = self._usual_bytes = 0

    async def run(self) -> None:
        """Returns when all that will ever arrive has been delivered."""
        self._budget.receivers += 1
        self._sink.tasks.spawn(self._fetch_all())
        try:
            while (coming := await self._next_frame()) is not None:
                if (frame := await coming) is not None:
                    await self._deliver(frame)
                self._under_way -= 1
                self._sink.changed.set()
                self.has_begun.set()
        finally:
            self._budget.receivers -= 1
            self._give_back(self._budget_taken)
            self._sink.pause()
            self.has_begun.set()
            self.has_all.set()

    def stop_fetching(self) -> None:
        self._is_open = False
        self._sink.changed.set()

    # ---- Fetching ----

    async def _fetch_all(self) -> None:
        number = 0
        while self._credits or self._is_open:
            if not (credit := self._next_credit()):
                self._sink.changed.clear()
                await self._sink.changed.wait()
                continue
            if in_store := _store_bytes(credit):
                await self._budget.take(in_store)
            self._credits[number] = credit
            self._under_way += 1
            self._budget_taken += in_store
            self._frames.put_nowait(self._sink.tasks.spawn(self._fetch(number, credit)))
            number += 1
        self._frames.put_nowait(None)
        self.has_all.set()

    def _next_credit(self) -> int:
        """The most bytes for the next frame, or 0 if it is not the time to ask for one."""
        share, window = self._budget.share, self._sink.window
        likely = self._backlog + self._usual_bytes
        credit = max(self._next_size, min(likely, share // Sink.window, _MOST_CREDIT))
        # Small messages gain more from filling one frame than from overlapping several.
        has_more = self._next_size > INLINE_LIMIT or self._backlog > sum(self._credits.values())
        if self._credits:
            is_wanted = has_more and self._under_way < window
        else:
            is_wanted = self._under_way < window or self._sink.wants_more
        is_allowed = not self._budget_taken or self._budget_taken + _store_bytes(credit) <= share
        return max(credit, INLINE_LIMIT) if self._is_open and is_wanted and is_allowed else 0

    async def _fetch(self, number: int, credit: int) -> Frame | None:
        context, start, frame = self._sink.context, time.monotonic(), None
        acknowledged = min(self._credits)
        try:
            call = context.peer.ask(
                RelayCalls.fetch, context.name, number, credit, acknowledged, self._link.speed
            )
            if (frame := await run_async(call.result())) is None:
                self.stop_fetching()
            else:
                self._link.note(frame.wire_size, start + frame.packing_seconds, time.monotonic())
                self._note(number, frame)
        except Exception as error:
            frame = None
            self._fail(error)
        del self._credits[number]
        self._give_back(_store_bytes(credit) - _store_bytes(frame.wire_size if frame else 0))
        return frame

    def _note(self, number: int, frame: Frame) -> None:
        self._sink.arrived(frame)
        if number > self._newest:
            self._newest, self._backlog = number, frame.backlog
            self._next_size = frame.next_size or max(frame.sizes, default=0)
            # As much as came lately may come again. An empty frame says that the stream has paused.
            lately = self._usual_bytes * 3 // 4 if frame.sizes else 0
            self._usual_bytes = max(sum(frame.sizes), lately)

    # ---- Delivering ----

    async def _next_frame(self) -> asyncio.Task[Frame | None] | None:
        if self._frames.empty():
            self._sink.pause()
        if (coming := await self._frames.get()) is not None and not coming.done():
            self._sink.pause()
        return coming

    async def _deliver(self, frame: Frame) -> None:
        try:
            await self._sink.put(frame)
        except Exception as error:
            self._fail(error)
        self._give_back(_store_bytes(frame.wire_size))
        frame.release()

    def _give_back(self, nbytes: int) -> None:
        self._budget_taken -= nbytes
        self._budget.give(nbytes)
        self._sink.changed.set()

    def _fail(self, error: Exception) -> None:
        self.stop_fetching()
        self._on_error(error)


def _store_bytes(nbytes: int) -> int:
    """The bytes of Ray's store that a frame of this size takes."""
    return nbytes if nbytes > INLINE_LIMIT else 0
