"""A channel as seen by a process that cannot map it: each message is a call to the home keeper."""

import asyncio
from collections import deque
from collections.abc import Sequence

import ray

from obswire._codec.native import Stacker, private_buffer
from obswire._transport import native
from obswire._transport.calls import ANSWER_GRACE, HomeCalls, KeeperClient, Request
from obswire._transport.messages import Encoded, Message, Received, stack_while_fit
from obswire._transport.port import NO_ARENA, Counts
from obswire._transport.waiting import Copy, Deadline, Expired, Get, Steps

INLINE_LIMIT = 90_000  # Ray passes a value of up to 100 KB without using its store
_LONGEST_CALL = 1.0  # so that a call whose caller has died soon ends


class ProxyPort:
    """A `Port` that works by copy."""

    def __init__(self, home: KeeperClient[HomeCalls]) -> None:
        self._home = home
        # What the next receives must return first: messages that were given back, and calls whose
        # callers stopped waiting.
        self.leftovers: deque[Received | Request[Encoded | None]] = deque()
        self._watching: Request[bool] | None = None

    @property
    def arena(self) -> native.Arena:
        return NO_ARENA

    def send(self, message: Message, deadline: Deadline) -> Steps[int]:
        encoded = yield Copy(lambda: Encoded.of(message), message.size)
        if encoded.size > INLINE_LIMIT:
            encoded = ray.put(encoded)  # once, however many calls it takes
        while True:
            request = self._home.ask(HomeCalls.send, encoded, _slice(deadline))
            try:
                # We set no limit of our own, since only the keeper can say whether it was sent.
                order = yield from request.answer()
            except (asyncio.CancelledError, KeyboardInterrupt):
                ray.cancel(request.ref)
                raise
            if order is not None:
                return order
            deadline.check()

    def send_all(self, messages: Sequence[Message]) -> Steps[None]:
        request = self._home.ask(HomeCalls.send_all, [Encoded.of(each) for each in messages])
        if not (yield from request.answer()):
            raise Expired

    def reserve(self, message: Message, deadline: Deadline) -> Steps[native.Lease | None]:
        yield from ()
        return None

    def receive(self, deadline: Deadline) -> Steps[Received]:
        while True:
            try:
                request, is_fresh = self.leftovers.popleft(), False
            except IndexError:
                request, is_fresh = self._home.ask(HomeCalls.receive), True
            if isinstance(request, Received):
                return request
            try:
                encoded = yield from request.answer(_patience(deadline))
                if encoded is not None:
                    return (yield from _private(encoded))
            except BaseException as error:
                if isinstance(error, Expired) or not isinstance(error, Exception):
                    self.leftovers.appendleft(request)
                raise
            if is_fresh:
                deadline.check()
                waiting = self._home.ask(HomeCalls.wait_for_message, _slice(deadline))
                yield from waiting.answer(_patience(deadline))

    def receive_some(
        self, limit: int, deadline: Deadline, stacker: Stacker | None
    ) -> Steps[list[Received]]:
        return stack_while_fit([(yield from self.receive(deadline))], stacker)

    def receive_all(self, count: int) -> Steps[list[Received]]:
        messages = yield from self._home.ask(HomeCalls.receive_all, count).answer()
        if messages is None:
            raise Expired
        received = []
        for encoded in messages:
            received.append((yield from _private(encoded)))
        return received

    def unreceive(self, messages: Sequence[Received]) -> None:
        self.leftovers.extendleft(reversed(messages))

    def newest(self, newer_than: int, deadline: Deadline) -> Steps[Received]:
        while True:
            request = self._home.ask(HomeCalls.newest, newer_than, _slice(deadline))
            if (encoded := (yield from request.answer(_patience(deadline)))) is not None:
                return (yield from _private(encoded))
            deadline.check()

    def watch(self) -> Steps[Get | None]:
        if self.leftovers or (yield from self._home.ask(HomeCalls.wait_for_message, 0).answer()):
            return None
        if self._watching is None or ray.wait([self._watching.ref], timeout=0)[0]:
            self._watching = self._home.ask(HomeCalls.wait_for_message, _LONGEST_CALL)
        return Get(self._watching.ref)

    def counts(self) -> Steps[Counts]:
        return self._home.ask(HomeCalls.counts).answer()

    def failure(self) -> Steps[bytes]:
        return self._home.ask(HomeCalls.failure).answer()


def _private(encoded: Encoded) -> Steps[Received]:
    """A copy, since keeping the original would pin Ray's store."""
    buffer = private_buffer(encoded.size)
    yield Copy(lambda: encoded.write(buffer), encoded.size)
    return Received(buffer, encoded.handles, encoded.order)


def _slice(deadline: Deadline) -> float:
    return max(0.0, min(deadline.left(), _LONGEST_CALL))


def _patience(deadline: Deadline) -> float:
    return max(deadline.left(), 0) + ANSWER_GRACE
