"""Receiving several messages as one value of columns."""

import asyncio
import operator
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any, Self

from obswire._api.queued_handle import QueuedHandle
from obswire._batch.joining import checked_axis
from obswire._errors import Closed, ShapeError
from obswire._shm import native
from obswire._shm.messages import Received
from obswire._shm.port import Port
from obswire._shm.waiting import Deadline, Expired, Steps, run, run_async
from obswire._tree.optional import KeyTree, key_tree
from obswire._wire.native import MessageStacker, decode


@dataclass(frozen=True)
class Grouping:
    """The arguments of `receive_stacked`, checked."""

    limit: int
    wait: float
    axis: int
    out: Any
    optional: KeyTree
    ragged: KeyTree

    @classmethod
    def checked(
        cls,
        n: int,
        wait: float | None,
        axis: int,
        out: Any,
        optional: Any = None,
        ragged: Any = None,
    ) -> Self:
        if isinstance(n, bool) or not hasattr(n, "__index__"):
            raise TypeError(f"n={n!r} must be a whole number of messages.")
        if n < 1:
            raise ValueError(f"n={n!r} must be at least 1.")
        axis, ragged = checked_axis(axis), None if ragged is None else key_tree(ragged, "ragged")
        if out is not None:
            # It refuses a bad `out`, before any message is taken.
            MessageStacker(1, axis, out, None, ragged)
        limit, seconds = min(operator.index(n), 2**62), native.seconds_of(wait, "wait")
        return cls(limit, seconds, axis, out, key_tree(optional), ragged)


class Stacking:
    """The messages of one `receive_stacked`, as they come."""

    def __init__(self, grouping: Grouping) -> None:
        self._wait = grouping.wait
        self._stacker = MessageStacker(
            grouping.limit, grouping.axis, grouping.out, grouping.optional, grouping.ragged
        )
        self._pending: list[Received] = []  # received, but not yet in the stacker
        self._used = 0  # the messages that went into the result, or into a ShapeError

    def receive(self, port: Port, deadline: Deadline) -> Steps[Any]:
        """`deadline` is for the first message. After an error, no message is missing."""
        try:
            yield from self._receive_some(port, deadline)
            rest = Deadline(self._wait)
            while self._stacker.room:
                try:
                    yield from self._receive_some(port, rest)
                except (Expired, Closed):
                    break
            self._used = self._stacker.count
            return self._stacker.result()
        except BaseException as error:
            # A ShapeError carries copies of the messages that it has used up.
            self._used = len(error.consumed) if isinstance(error, ShapeError) else 0
            port.unreceive([*self._stacked(), *self._pending][self._used :])
            raise

    def used_messages(self) -> list[Received]:
        """The messages that `receive` has used up. Its result must not have been changed."""
        return self._stacked()[: self._used] if self._used else []

    def _stacked(self) -> list[Received]:
        messages = self._stacker.messages()
        return [each if isinstance(each, Received) else Received(each) for each in messages]

    def _receive_some(self, port: Port, deadline: Deadline) -> Steps[None]:
        stacker, pending = self._stacker, self._pending
        pending += yield from port.receive_some(stacker.room, deadline, stacker)
        while pending and stacker.room:
            if not stacker.add_buffer(pending[0].buffer):
                try:
                    value = decode(pending[0].buffer, pending[0].handles)
                except Exception:
                    # It cannot be read here, and would fail every later call too if it went back.
                    del pending[0]
                    raise
                stacker.add_decoded(value, pending[0])
            del pending[0]


def receive_stacked(
    channel: QueuedHandle,
    grouping: Grouping,
    timeout: float | None,
    begin: Callable[[Grouping], Stacking] = Stacking,
) -> Steps[Any]:
    deadline = Deadline(timeout)
    return channel._read(deadline, lambda port: begin(grouping).receive(port, deadline))


class Stacks:
    """What `Channel.stacked` returns. It serves both `for` and `async for`."""

    def __init__(self, channel: QueuedHandle, grouping: Grouping) -> None:
        self.channel, self.grouping = channel, grouping

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return self.next_with(Stacking)

    def next_with(self, begin: Callable[[Grouping], Stacking]) -> Any:
        """`next`, for a caller that makes the `Stacking` of each attempt itself."""
        try:
            return run(receive_stacked(self.channel, self.grouping, None, begin))
        except Closed:
            raise StopIteration from None

    def __aiter__(self) -> AsyncIterator[Any]:
        return self

    async def __anext__(self) -> Any:
        await asyncio.sleep(0)
        try:
            return await run_async(receive_stacked(self.channel, self.grouping, None))
        except Closed:
            raise StopAsyncIteration from None
