"""The port of a process that cannot map the arena: the owner does its work, one RPC at a time.

Such a process is a receiver or a server on another node, or a Ray Client driver. The other half is
`_keepers/proxy_server.py`.
"""

import asyncio
import contextlib
import itertools
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import ray

from obswire._client.compression import Compressor
from obswire._client.frames import Frame
from obswire._client.keeper_calls import Key, OwnerCalls
from obswire._client.rpc import KeeperClient, Rpc
from obswire._errors import Closed, TooLarge
from obswire._ray.keepalive import Keepalive
from obswire._shm import native
from obswire._shm.messages import INLINE_LIMIT, Encoded, Message, Received, stack_while_fit
from obswire._shm.port import NO_ARENA, Counts
from obswire._shm.replies import Replies, Reply
from obswire._shm.states import Compression
from obswire._shm.waiting import Copy, Deadline, Expired, Get, Steps
from obswire._wire.native import MessageStacker, Unstacker

T = TypeVar("T")

LONGEST_POLL = 1.0  # seconds, so that an RPC whose caller has died soon ends

# A call or a group to release: its key, the RPC that may yet make it, and whether it went unseen.
Unreleased = tuple[Key, Rpc[Any] | None, bool]


class RemoteHandle:
    """A call or a group that the owner holds for this process. Freeing this releases that."""

    value = None  # as for a `native.Group` whose requests were not stacked
    has_returned = False

    def __init__(self, key: Key, unreleased: list[Unreleased]) -> None:
        self.key, self._unreleased = key, unreleased
        self.opening: Rpc[Any] | None = None  # the RPC that makes it, until that returns
        self.requests: list[Received] = []
        self.is_open, self.is_unseen = True, True

    def hang_up(self) -> None:
        # A finalizer must not call Ray, so this only leaves a note.
        if self.is_open:
            self.is_open = False
            self._unreleased.append((self.key, self.opening, self.is_unseen))

    __del__ = drop_all = hang_up

    def __len__(self) -> int:
        return len(self.requests)

    def reply(self, rows: Unstacker) -> bool:
        """There is no quick way, as there is for a `native.Group`."""
        return False


class ProxyPort:
    """A `ServicePort`, and so a `Port`, that works by copy."""

    def __init__(
        self,
        owner: KeeperClient[OwnerCalls],
        compression: Compression,
        on_leftover: Callable[[], None],
    ) -> None:
        self._owner, self._on_leftover = owner, on_leftover
        self._compressor = Compressor(compression)
        self._client: tuple[str, Keepalive] | None = None
        self._numbers = itertools.count()
        # What the next receives must return first: messages that were fetched or given back, and
        # then those of the RPCs whose callers stopped waiting, by the RPCs' numbers.
        self._leftovers: deque[Received] = deque()
        self._interrupted: dict[int, Rpc[Frame | None]] = {}
        self._unreleased: list[Unreleased] = []
        self._lock = threading.RLock()
        self._watching: Rpc[bool | None] | None = None

    @property
    def arena(self) -> native.Arena:
        return NO_ARENA

    @property
    def has_leftovers(self) -> bool:
        return bool(self._leftovers or self._interrupted)

    def drop_leftovers(self) -> None:
        self._leftovers.clear()
        self._interrupted.clear()

    def _client_id(self) -> Steps[str]:
        if self._client is None:
            client = yield from self._owner.ask(OwnerCalls.enroll).result()
            self._client = self._client or client
        return self._client[0]

    def _encode(self, message: Message) -> Encoded:
        return self._compressor.shrink(Encoded.of(message))

    def _argument(self, message: Message) -> Steps[Any]:
        """A message for an RPC that may be made many times. A large one is put only once."""
        encoded = yield Copy(lambda: self._encode(message), message.size)
        return ray.put(encoded) if encoded.data.nbytes > INLINE_LIMIT else encoded

    # ---- Sending ----

    def send(self, message: Message, deadline: Deadline, *, order: int = 0) -> Steps[int]:
        client, encoded = (yield from self._client_id()), (yield from self._argument(message))

        def attempt(seconds: float) -> Steps[int | None]:
            rpc = self._owner.ask(OwnerCalls.send, client, encoded, seconds, order)
            try:
                # We set no limit of our own, since only the owner can say whether it was sent.
                return (yield from rpc.result())
            except (asyncio.CancelledError, KeyboardInterrupt):
                ray.cancel(rpc.ref)
                raise

        return (yield from _poll(attempt, deadline))

    def send_all(self, messages: Sequence[Message]) -> Steps[None]:
        rpc = self._owner.ask(OwnerCalls.send_all, [self._encode(each) for each in messages])
        if not (yield from rpc.result()):
            raise Expired

    def reserve(self, message: Message, deadline: Deadline) -> Steps[native.Lease | None]:
        yield from ()
        return None

    # ---- Receiving ----

    def receive(self, deadline: Deadline) -> Steps[Received]:
        (message,) = yield from self._receive_up_to(1, deadline)
        return message

    def receive_some(
        self, limit: int, deadline: Deadline, stacker: MessageStacker
    ) -> Steps[list[Received]]:
        return stack_while_fit((yield from self._receive_up_to(limit, deadline)), stacker)

    def _receive_up_to(self, limit: int, deadline: Deadline) -> Steps[list[Received]]:
        while not (messages := self._take_leftovers(limit)):
            yield from self._fetch(limit, deadline)
        return messages

    def _take_leftovers(self, limit: int) -> list[Received]:
        with self._lock:
            return [self._leftovers.popleft() for _ in range(min(limit, len(self._leftovers)))]

    def _fetch(self, limit: int, deadline: Deadline) -> Steps[None]:
        """Put up to `limit` messages among the leftovers, or else wait a while for one."""
        yield from self._finish_interrupted(deadline)
        if self._leftovers:
            return
        try:
            rpc = self._owner.ask(OwnerCalls.receive, limit)
            if not (yield from self._finish(next(self._numbers), rpc, deadline)):
                deadline.check()
                waiting = self._owner.ask(OwnerCalls.wait_for_message, _poll_time(deadline))
                yield from waiting.result_by(deadline)
        except Closed:
            if not self.has_leftovers:  # another thread's receive may have left the last message
                raise

    def _finish(self, number: int, rpc: Rpc[Frame | None], deadline: Deadline) -> Steps[bool]:
        """Add the messages of a `receive` to the leftovers, and return whether it had any."""
        try:
            frame = yield from rpc.result_by(deadline)
            messages = [] if frame is None else (yield from frame.copies())
        except BaseException as error:
            if isinstance(error, Expired) or not isinstance(error, Exception):
                self._interrupted[number] = rpc
                self._on_leftover()
            raise
        self._leftovers.extend(messages)
        self._on_leftover()
        return bool(messages)

    def _finish_interrupted(self, deadline: Deadline) -> Steps[None]:
        for number in sorted(self._interrupted):
            if (rpc := self._interrupted.pop(number, None)) is not None:
                with contextlib.suppress(Closed):
                    yield from self._finish(number, rpc, deadline)

    def receive_all(self, count: int) -> Steps[list[Received]]:
        yield from self._finish_interrupted(Deadline(None))
        messages = self._take_leftovers(count)
        try:
            rpc = self._owner.ask(OwnerCalls.receive_all, count - len(messages))
            if (frame := (yield from rpc.result())) is None:
                raise Expired
            return messages + (yield from frame.copies())
        except BaseException:
            self.unreceive(messages)
            raise

    def unreceive(self, messages: Sequence[Received]) -> None:
        with self._lock:
            self._leftovers.extendleft(reversed(messages))
        self._on_leftover()

    def newest(self, newer_than: int, deadline: Deadline) -> Steps[Received]:
        def attempt(seconds: float) -> Steps[Frame | None]:
            return self._owner.ask(OwnerCalls.newest, newer_than, seconds).result_by(deadline)

        frame = yield from _poll(attempt, deadline)
        (newest,) = yield from frame.copies()
        (newest.order,) = frame.labels
        return newest

    share_newest = newest

    # ---- Looking ----

    def watch(self) -> Steps[Get | None]:
        if self.has_leftovers or (
            yield from self._owner.ask(OwnerCalls.wait_for_message, 0).result()
        ):
            return None
        if self._watching is None or ray.wait([self._watching.ref], timeout=0)[0]:
            self._watching = self._owner.ask(OwnerCalls.wait_for_message, LONGEST_POLL)
        return Get(self._watching.ref)

    def counts(self) -> Steps[Counts]:
        yield from self._finish_interrupted(Deadline(None))
        sent, queued = yield from self._owner.ask(OwnerCalls.counts).result()
        return Counts(sent, queued + len(self._leftovers))

    def failure(self) -> Steps[bytes]:
        return self._owner.ask(OwnerCalls.failure).result()

    # ---- Calling and serving ----

    def _hold(
        self, ask: Callable[[Key, float], Rpc[T | None]], deadline: Deadline
    ) -> Steps[tuple[RemoteHandle, T]]:
        """Have the owner make a call or take a group, which is released again after an error."""
        handle = RemoteHandle(
            ((yield from self._client_id()), next(self._numbers)), self._unreleased
        )

        def attempt(seconds: float) -> Steps[T | None]:
            handle.opening = rpc = ask(handle.key, seconds)
            return rpc.result_by(deadline)

        try:
            result = yield from _poll(attempt, deadline)
        except BaseException:
            handle.hang_up()
            raise
        handle.opening = None
        return handle, result

    def place(self, message: Message, deadline: Deadline, *, awaited: bool) -> Steps[RemoteHandle]:
        request = yield from self._argument(message)

        def ask(key: Key, seconds: float) -> Rpc[bool | None]:
            return self._owner.ask(OwnerCalls.place, key, request, awaited, seconds)

        ticket, _ = yield from self._hold(ask, deadline)
        return ticket

    def reply_to(self, ticket: RemoteHandle, deadline: Deadline) -> Steps[Reply]:
        def attempt(seconds: float) -> Steps[Frame | None]:
            return self._owner.ask(OwnerCalls.reply_to, ticket.key, seconds).result_by(deadline)

        frame = yield from _poll(attempt, deadline)
        (message,) = yield from frame.copies()
        ticket.hang_up()
        return Reply(frame.labels[0], message)

    def take(self, group: native.Group) -> Steps[RemoteHandle]:
        def ask(key: Key, seconds: float) -> Rpc[Frame | None]:
            limits = group.most, group.wait, group.window
            return self._owner.ask(OwnerCalls.take, key, *limits, seconds)

        self._release_at_once()  # so that the callers of a dropped group hear of it now
        handle, frame = yield from self._hold(ask, Deadline(None))
        handle.requests = yield from frame.copies()
        handle.is_unseen = False
        return handle

    def requests_in(self, group: RemoteHandle) -> Steps[list[Received]]:
        yield from ()
        return group.requests

    def keep_only(self, group: RemoteHandle, indices: list[int]) -> Steps[None]:
        if len(indices) < len(group):
            group.requests, group.has_returned = [group.requests[i] for i in indices], True
            yield from self._owner.ask(OwnerCalls.keep_only, group.key, indices).result()

    def answer(self, group: RemoteHandle, replies: Replies, *, failed: bool) -> Steps[None]:
        encoded = [self._encode(replies[index]) for index in range(len(replies))]
        yield from self._owner.ask(OwnerCalls.answer, group.key, encoded, failed).result()
        group.is_open = False

    @property
    def is_tidy(self) -> bool:
        return not self._unreleased

    def tidy(self) -> Steps[None]:
        for key, opening, is_unseen in self._release_at_once():
            # RPCs are not ordered, so the release must wait for the one that makes the thing.
            with contextlib.suppress(Closed, TooLarge):  # then it made nothing
                if opening is not None and (yield from opening.result()):
                    self._owner.ask(OwnerCalls.release, key, is_unseen).ignore()
            self._unreleased.remove((key, opening, is_unseen))

    def _release_at_once(self) -> list[Unreleased]:
        """Release all that needs no waiting, and return the rest, which is for `tidy` alone."""
        with self._lock:
            for key, opening, is_unseen in list(self._unreleased):
                if opening is None:
                    self._owner.ask(OwnerCalls.release, key, is_unseen).ignore()
                    self._unreleased.remove((key, opening, is_unseen))
            return [each for each in self._unreleased if each[1] is not None]


def _poll(attempt: Callable[[float], Steps[T | None]], deadline: Deadline) -> Steps[T]:
    """Repeat an RPC that waits for so many seconds, until it has a result."""
    while (result := (yield from attempt(_poll_time(deadline)))) is None:
        deadline.check()
    return result


def _poll_time(deadline: Deadline) -> float:
    return max(0.0, min(deadline.left(), LONGEST_POLL))
