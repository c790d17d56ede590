"""The policy of a `Service`: requests go from a replica to the owner, and replies come back.

The replica takes its node's calls as a server would, and the owner makes them again as a caller.
Each message's label has the number that the replica gave to its call.
"""

import asyncio
import contextlib
import itertools

import numpy as np

from obswire._client.frames import Frame
from obswire._errors import Closed, TooLarge
from obswire._relay.counting import CountingSink, stamp
from obswire._relay.source_sink import RelayCalls, RelayContext, Sink, Source
from obswire._shm import native
from obswire._shm.background import Tasks
from obswire._shm.local_calls import LocalServicePort
from obswire._shm.messages import Encoded
from obswire._shm.replies import NO_MESSAGE, Reply, refusal
from obswire._shm.sleeping import Sleep
from obswire._shm.states import Ending, EndReason, Flag
from obswire._shm.waiting import SLICE, Deadline, limit_of, run_async

_CALLS_IN_A_FRAME = 512


class ReplicaEnd(Source, Sink):
    """The replica's end."""

    def __init__(self, context: RelayContext, tasks: Tasks) -> None:
        super().__init__(context, tasks)
        self._port = LocalServicePort(context.provider)
        self._calls: dict[int, tuple[native.Group, int]] = {}  # each one's group, and its index
        self._numbers, self._has_calls = itertools.count(), asyncio.Event()
        tasks.spawn(self._report_withdrawals())

    async def take(self, credit: int, deadline: Deadline) -> Frame:
        group = native.Group(self._port.unreleased, _CALLS_IN_A_FRAME, 0, _CALLS_IN_A_FRAME)
        await run_async(self._port.take(group, deadline, copy_limit=credit))
        requests = await run_async(self._port.requests_in(group))
        group.keep_only(range(len(group)))  # which lets go of its copies
        calls = {next(self._numbers): (group, index) for index in range(len(group))}
        self._calls |= calls
        self._has_calls.set()
        frame = await run_async(Frame.pack(requests, self.compressor, labels=list(calls)))
        return stamp(frame, self._port.arena, group.next_size)

    async def put(self, frame: Frame) -> None:
        for (number, ending), (data, handles) in zip(
            frame.labels, await frame.expanded(), strict=True
        ):
            if (call := self._calls.pop(number, None)) is not None:
                await self._answer(*call, ending, Encoded(np.asarray(data), handles))

    async def _answer(
        self, group: native.Group, index: int, ending: Ending, reply: Encoded
    ) -> None:
        if ending not in (Ending.ANSWERED, Ending.FAILED):
            return group.drop(index, ending is Ending.ORPHANED)
        try:
            await run_async(self._port.answer_one(group, index, reply, ending is Ending.FAILED))
        except TooLarge as error:  # this node's store is smaller than the server's
            await run_async(self._port.answer_one(group, index, refusal(error), True))

    async def _report_withdrawals(self) -> None:
        context = self.context
        while await self._has_calls.wait():
            if withdrawn := await run_async(self._port.abandoned(self._calls)):
                for number in withdrawn:
                    group, index = self._calls.pop(number)
                    group.drop(index)
                context.peer.ask(RelayCalls.notify, context.name, withdrawn).ignore()
            if not self._calls:
                self._has_calls.clear()

    def stop(self) -> None:
        self._calls.clear()


class OwnerEnd(Source, CountingSink):
    """The owner's end."""

    def __init__(self, context: RelayContext, tasks: Tasks) -> None:
        super().__init__(context, tasks)
        self._port = LocalServicePort(context.provider)
        self._tickets: dict[int, native.Ticket] = {}
        self._replies: dict[int, Reply] = {}
        self._has_news = asyncio.Event()
        # The calls from this number on are yet to be placed. Of those, some may be withdrawn.
        self._next_number = 0
        self._withdrawn_early: set[int] = set()
        self._is_stopped = False  # if so, every call counts as withdrawn
        self._placing: asyncio.Task[native.Ticket] | None = None

    # ---- Requests ----

    async def put_each(self, frame: Frame) -> None:
        for number, (data, handles) in zip(frame.labels, frame, strict=True):
            ticket = None
            if number not in self._withdrawn_early and not self._is_stopped:
                ticket = await self._place(Encoded(np.asarray(data), handles))
            self.count(len(data), is_withdrawn=ticket is None)
            self._next_number = number + 1
            if number in self._withdrawn_early or self._is_stopped:
                self._withdrawn_early.discard(number)
                if ticket is not None:
                    ticket.hang_up()
            elif ticket is not None:
                self._port.look_after(ticket)  # its node may stall, and its reply must not stay
                self._tickets[number] = ticket
                self._has_news.set()

    async def _place(self, request: Encoded) -> native.Ticket | None:
        """None if the call is withdrawn while it waits for room."""
        ticket = native.Ticket(self._port.arena, self._port.unreleased)
        if not request.handles and ticket.offer(request.data.data, True, True):
            return ticket
        steps = self._port.place(request, Deadline(None), awaited=True, relayed=True)
        placing = self._placing = asyncio.create_task(run_async(steps))
        try:
            await asyncio.wait([placing])
        finally:
            self._placing = None
            placing.cancel()
        return None if placing.cancelled() else placing.result()

    def notify(self, notice: list[int]) -> None:
        """The callers of these calls have gone."""
        for number in notice:
            if (ticket := self._tickets.pop(number, None)) is not None:
                ticket.hang_up()
            elif number >= self._next_number:
                self._withdrawn_early.add(number)
        if self._placing is not None and self._next_number in notice:
            self._placing.cancel()

    # ---- Replies ----

    async def take(self, credit: int, deadline: Deadline) -> Frame:
        while True:
            self._has_news.clear()
            has_no_server = Flag.NO_SERVER in self._port.arena.flags
            waits = await self._gather_replies()
            if self._replies:
                break
            if has_no_server:
                raise Closed(EndReason.CLOSED)
            deadline.check()
            await self._sleep(waits, deadline)
        labels, messages = [], []
        for number, reply in list(self._replies.items()):
            message = reply.message or NO_MESSAGE
            if (credit := credit - message.buffer.size) < 0:
                break
            labels.append((number, self._replies.pop(number).ending))
            messages.append(message)
        sizes = [(reply.message or NO_MESSAGE).buffer.size for reply in self._replies.values()]
        frame = await run_async(Frame.pack(messages, self.compressor, labels=labels))
        frame.backlog, frame.next_size = sum(sizes), sizes[0] if sizes else 0
        return frame

    async def _gather_replies(self) -> list[native.Wait]:
        """Move the calls that have ended to `_replies`, and return what the others wait on."""
        ended, waits = await run_async(self._port.poll(self._tickets))
        for number in ended:
            if (ticket := self._tickets.pop(number, None)) is not None:
                self._replies[number] = await run_async(self._port.reply_to(ticket, Deadline(None)))
        return waits

    async def _sleep(self, waits: list[native.Wait], deadline: Deadline) -> None:
        loop = asyncio.get_running_loop()
        for wait in waits:
            sleep = Sleep(wait, SLICE).in_thread()
            sleep.add_done_callback(lambda _: loop.call_soon_threadsafe(self._has_news.set))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(limit_of(deadline.left())):
                await self._has_news.wait()

    def stop(self) -> None:
        self._is_stopped = True
        self._replies.clear()
        if self._placing is not None:
            self._placing.cancel()
        while self._tickets:
            self._tickets.popitem()[1].hang_up()
