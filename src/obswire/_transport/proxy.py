"""A channel as seen by a process that cannot map it: it works by calls to the home keeper."""

import asyncio
import secrets
import threading
from collections import deque
from collections.abc import Callable, Sequence

import ray

from obswire._codec.native import Stacker, private_buffer
from obswire._transport import native
from obswire._transport.bundles import INLINE_LIMIT, Bundle
from obswire._transport.calls import ANSWER_GRACE, HomeCalls, KeeperClient, Request
from obswire._transport.compression import Compressor
from obswire._transport.messages import Encoded, Message, Received, stack_while_fit
from obswire._transport.port import NO_ARENA, Counts
from obswire._transport.states import Compression
from obswire._transport.waiting import Copy, Deadline, Expired, Get, Steps

_LONGEST_CALL = 1.0  # so that a call whose caller has died soon ends

# What the next receives must return first: a message that was fetched or given back, or a call
# whose caller stopped waiting.
Leftover = Received | Request[Bundle | None]


class ProxyPort:
    """A `Port` that works by copy."""

    def __init__(
        self,
        home: KeeperClient[HomeCalls],
        compression: Compression,
        on_leftover: Callable[[], None],
    ) -> None:
        self._home, self._on_leftover = home, on_leftover
        self._compressor = Compressor(compression)
        self._caller = secrets.randbits(63)
        self.leftovers: deque[Leftover] = deque()
        self._lock = threading.RLock()
        self._watching: Request[bool] | None = None

    @property
    def arena(self) -> native.Arena:
        return NO_ARENA

    def send(self, message: Message, deadline: Deadline) -> Steps[int]:
        encoded = yield Copy(lambda: self._encode(message), message.size)
        if encoded.data.nbytes > INLINE_LIMIT:
            encoded = ray.put(encoded)  # once, however many calls it takes
        while True:
            seconds = _slice(deadline)
            will_return = seconds == _LONGEST_CALL
            request = self._home.ask(HomeCalls.send, encoded, seconds, self._caller, will_return)
            try:
                # We set no limit of our own, since only the keeper can say whether it was sent.
                order = yield from request.answer()
            except (asyncio.CancelledError, KeyboardInterrupt):
                ray.cancel(request.ref)
                raise
            if order is not None:
                return order
            deadline.check()

    def _encode(self, message: Message) -> Encoded:
        return self._compressor.shrink(Encoded.of(message))

    def send_all(self, messages: Sequence[Message]) -> Steps[None]:
        request = self._home.ask(HomeCalls.send_all, [self._encode(each) for each in messages])
        if not (yield from request.answer()):
            raise Expired

    def reserve(self, message: Message, deadline: Deadline) -> Steps[native.Lease | None]:
        yield from ()
        return None

    def receive(self, deadline: Deadline) -> Steps[Received]:
        (message,) = yield from self.receive_some(1, deadline, None)
        return message

    def receive_some(
        self, limit: int, deadline: Deadline, stacker: Stacker | None
    ) -> Steps[list[Received]]:
        while not (messages := self._take_leftovers(limit)):
            yield from self._fetch(limit, deadline)
        return stack_while_fit(messages, stacker)

    def _take_leftovers(self, limit: int) -> list[Received]:
        messages: list[Received] = []
        with self._lock:
            while len(messages) < limit and self.leftovers:
                if not isinstance(first := self.leftovers[0], Received):
                    break
                messages.append(first)
                self.leftovers.popleft()
        return messages

    def _fetch(self, limit: int, deadline: Deadline) -> Steps[None]:
        """Put up to `limit` messages among the leftovers, or else wait a while for one."""
        with self._lock:
            earlier = self.leftovers.popleft() if self.leftovers else None
            if isinstance(earlier, Received):  # another thread has just put it there
                return self.leftovers.appendleft(earlier)
        request = earlier or self._home.ask(HomeCalls.receive, limit)
        try:
            if (bundle := (yield from request.answer(_patience(deadline)))) is not None:
                return self.unreceive((yield Copy(bundle.copies, sum(bundle.sizes))))
        except BaseException as error:
            if isinstance(error, Expired) or not isinstance(error, Exception):
                self.unreceive([request])
            raise
        if earlier is None:
            deadline.check()
            waiting = self._home.ask(HomeCalls.wait_for_message, _slice(deadline))
            yield from waiting.answer(_patience(deadline))
        return None

    def receive_all(self, count: int) -> Steps[list[Received]]:
        messages = yield from self._home.ask(HomeCalls.receive_all, count).answer()
        if messages is None:
            raise Expired
        received = []
        for encoded in messages:
            received.append((yield from _private(encoded)))
        return received

    def unreceive(self, messages: Sequence[Leftover]) -> None:
        with self._lock:
            self.leftovers.extendleft(reversed(messages))
        self._on_leftover()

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
