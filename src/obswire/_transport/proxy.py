"""A channel as seen by a process that cannot map it: each message is a call to the home keeper."""

import asyncio
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ray

from obswire._codec import native as codec
from obswire._transport.calls import ANSWER_GRACE, answer
from obswire._transport.port import Message, Packed, Received
from obswire._transport.waiting import Copy, Deadline, Expired, Steps

INLINE_LIMIT = 90_000  # Ray passes a value of up to 100 KB without using its store
_CALL = 1.0  # the longest that one call waits: a pending call keeps the channel alive


@dataclass(frozen=True)
class RemotePort:
    """The methods of `Port`, by copy."""

    keeper: Any
    unclaimed: deque[ray.ObjectRef]  # calls to `receive` whose callers stopped waiting

    def send(self, message: Message, deadline: Deadline) -> Steps[int]:
        packed = yield Copy(lambda: Packed.of(message), message.size)
        if packed.size > INLINE_LIMIT:
            packed = ray.put(packed)  # once, however many calls it takes
        while True:
            call = self.keeper.send.remote(packed, _slice(deadline))
            try:
                # With no limit of our own: only the keeper can say whether it was sent.
                order: int | None = yield from answer(call)
            except (asyncio.CancelledError, KeyboardInterrupt):
                ray.cancel(call)
                raise
            if order is not None:
                return order
            _check(deadline)

    def receive(self, deadline: Deadline) -> Steps[Received]:
        while True:
            try:
                call, is_fresh = self.unclaimed.popleft(), False
            except IndexError:
                call, is_fresh = self.keeper.receive.remote(), True
            try:
                packed = yield from answer(call, _patience(deadline))
                if packed is not None:
                    return (yield from _unpacked(packed))
            except BaseException as error:
                if isinstance(error, Expired) or not isinstance(error, Exception):
                    self.unclaimed.appendleft(call)
                raise
            if is_fresh:
                _check(deadline)
                waiting = self.keeper.wait_for_message.remote(_slice(deadline))
                yield from answer(waiting, _patience(deadline))

    def send_all(self, messages: Sequence[Message]) -> Steps[None]:
        if not (yield from answer(self.keeper.send_all.remote(list(map(Packed.of, messages))))):
            raise Expired

    def receive_all(self, count: int) -> Steps[list[Received]]:
        if (messages := (yield from answer(self.keeper.receive_all.remote(count)))) is None:
            raise Expired
        received = []
        for packed in messages:
            received.append((yield from _unpacked(packed)))
        return received

    def newest(self, newer_than: int, deadline: Deadline) -> Steps[Received]:
        while True:
            call = self.keeper.newest.remote(newer_than, _slice(deadline))
            if (packed := (yield from answer(call, _patience(deadline)))) is not None:
                return (yield from _unpacked(packed))
            _check(deadline)


def _unpacked(packed: Packed) -> Steps[Received]:
    """Copied, so that keeping it does not pin Ray's store."""
    lease = codec.private_buffer(packed.size)
    yield Copy(lambda: packed.write(lease), packed.size)
    return Received(lease, packed.handles, packed.order)


def _slice(deadline: Deadline) -> float:
    return max(0.0, min(deadline.left(), _CALL))


def _patience(deadline: Deadline) -> float:
    return max(deadline.left(), 0) + ANSWER_GRACE


def _check(deadline: Deadline) -> None:
    if deadline.left() <= 0:
        raise Expired
