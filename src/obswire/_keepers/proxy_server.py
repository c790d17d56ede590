"""The owner's half of the proxy: it works in the arena for processes that cannot map it."""

import asyncio
import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import ray

from obswire._client.frames import Frame, take_frame
from obswire._client.keeper_calls import Key, ProxyCalls
from obswire._client.proxy import LONGEST_POLL
from obswire._keepers.hosted_channel import HostedChannel, OnError
from obswire._ray.keepalive import Keepalive, refs_in_scope
from obswire._relay.line_places import LinePlacesPort
from obswire._shm import native
from obswire._shm.address import Settings
from obswire._shm.messages import Encoded, Received
from obswire._shm.port import Counts
from obswire._shm.replies import NO_MESSAGE, Reply
from obswire._shm.states import Ending
from obswire._shm.waiting import Deadline, Expired, Steps, run_async

T = TypeVar("T")

_TIME_TO_RETURN = 0.5  # seconds that a client's place in line is kept between two of its RPCs


@dataclass
class _Client:
    """What is held for one process. Its calls and groups have the numbers that it gave them."""

    port: LinePlacesPort  # which has its place in the line of senders
    sends: int = 0  # those under way, or expected back
    tickets: dict[int, native.Ticket] = field(default_factory=dict)
    replies: dict[int, Reply] = field(default_factory=dict)
    groups: dict[int, native.Group] = field(default_factory=dict)

    def end_send(self) -> None:
        self.sends -= 1
        if not self.sends:
            self.port.leave()


class ProxyServer(HostedChannel, ProxyCalls):
    def __init__(self, settings: Settings, on_error: OnError) -> None:
        super().__init__(settings.id, settings, on_error)
        self._clients: dict[str, _Client] = {}  # by the id of its keepalive

    async def enroll(self) -> tuple[str, Keepalive]:
        ref = ray.get_runtime_context().current_actor.nothing.remote()
        self._clients[ref.hex()] = _Client(LinePlacesPort(self._provider))
        return ref.hex(), Keepalive(ref)

    def _client(self, name: str) -> _Client:
        """For one that has died, whatever is put here is freed at once."""
        return self._clients.get(name) or _Client(LinePlacesPort(self._provider))

    def _tend(self) -> None:
        super()._tend()
        if known := set(self._clients):
            for dead in known - refs_in_scope():
                for group in list(self._clients.pop(dead).groups.values()):
                    for index in range(len(group)):
                        group.drop(index, orphaned=True)

    async def _frame_of(self, messages: Sequence[Received], labels: Sequence[Any] = ()) -> Frame:
        frame = await run_async(Frame.pack(messages, self._compressor, labels=labels))
        self._budget.ask_for(frame.wire_size)
        return frame

    # ---- Messages ----

    async def send(self, client: str, message: Encoded, seconds: float, order: int) -> int | None:
        self._budget.ask_for(message.data.nbytes)
        sender = self._client(client)
        sender.sends += 1
        try:
            sent = await _in_time(sender.port.send(message, Deadline(seconds), order=order))
            if sent is None and seconds == LONGEST_POLL:  # it will ask again: keep its place
                sender.sends += 1
                asyncio.get_running_loop().call_later(_TIME_TO_RETURN, sender.end_send)
            return sent
        finally:
            sender.end_send()

    async def send_all(self, messages: list[Encoded]) -> bool:
        self._budget.ask_for(sum(message.data.nbytes for message in messages))
        with contextlib.suppress(Expired):
            await run_async(self._port.send_all(messages))
            return True
        return False

    async def receive(self, limit: int) -> Frame | None:
        if self._provider.leftovers:
            first = await _in_time(self._port.receive(Deadline(0), to_copy=True))
            return None if first is None else await self._frame_of([first])
        room = max(self._port.arena.max_message_size, self._budget.limit)
        frame = await _in_time(take_frame(self._port, limit, room, Deadline(0), self._compressor))
        if frame is not None and not frame.sizes:  # the first has overflowed, and is larger still
            taking = take_frame(self._port, 1, frame.next_size, Deadline(0), self._compressor)
            frame = await _in_time(taking)
        if frame is None or not frame.sizes:
            return None
        self._budget.ask_for(frame.wire_size)
        return frame

    async def receive_all(self, count: int) -> Frame | None:
        messages = await _in_time(self._port.receive_all(count))
        return None if messages is None else await self._frame_of(messages)

    async def wait_for_message(self, seconds: float) -> bool | None:
        return await _in_time(self._port.wait_for_newer(0, Deadline(seconds))) and True

    async def newest(self, newer_than: int, seconds: float) -> Frame | None:
        newest = await _in_time(self._port.newest(newer_than, Deadline(seconds)))
        return None if newest is None else await self._frame_of([newest], [newest.order])

    async def counts(self) -> Counts:
        return await run_async(self._port.counts())

    # ---- Calls ----

    async def place(self, key: Key, request: Encoded, awaited: bool, seconds: float) -> bool | None:
        self._budget.ask_for(request.data.nbytes)
        ticket = await _in_time(self._port.place(request, Deadline(seconds), awaited=awaited))
        if ticket is None:
            return None
        self._port.look_after(ticket)
        self._client(key[0]).tickets[key[1]] = ticket
        return True

    async def reply_to(self, key: Key, seconds: float) -> Frame | None:
        client, number = self._client(key[0]), key[1]
        if (ticket := client.tickets.get(number)) is None:
            return await self._frame_of([NO_MESSAGE], [Ending.LOST])
        reply = client.replies.get(number) or await _in_time(
            self._port.reply_to(ticket, Deadline(seconds))
        )
        if reply is None:
            return None
        if number in client.tickets:
            client.replies[number] = reply  # until it hangs up, since it may have to ask again
        return await self._frame_of([reply.message or NO_MESSAGE], [reply.ending])

    async def take(
        self, key: Key, most: int, wait: float, window: int, seconds: float
    ) -> Frame | None:
        group = native.Group(self._port.unreleased, most, wait, window)
        group.stacks = False
        while not len(group):
            await _in_time(self._port.take(group, Deadline(seconds)))
            if not len(group) and not (group.is_gathering and key[0] in self._clients):
                return None
        requests = await run_async(self._port.requests_in(group))
        group.keep_only(range(len(group) if key[0] in self._clients else 0))
        self._client(key[0]).groups[key[1]] = group
        return await self._frame_of(requests) if len(group) else None

    async def keep_only(self, key: Key, indices: list[int]) -> None:
        if (group := self._client(key[0]).groups.get(key[1])) is not None:
            group.keep_only(indices)

    async def answer(self, key: Key, replies: list[Encoded], failed: bool) -> None:
        groups = self._client(key[0]).groups
        if (group := groups.get(key[1])) is not None:
            await run_async(self._port.answer(group, replies, failed=failed))
            groups.pop(key[1], None)

    async def release(self, key: Key, is_unseen: bool) -> None:
        client, number = self._client(key[0]), key[1]
        client.replies.pop(number, None)
        if (ticket := client.tickets.pop(number, None)) is not None:
            ticket.hang_up()
        if (group := client.groups.pop(number, None)) is not None:
            if is_unseen:
                group.keep_only(())
            group.drop_all()


async def _in_time(steps: Steps[T]) -> T | None:
    """The result, or None if the deadline passes."""
    with contextlib.suppress(Expired):
        return await run_async(steps)
    return None
