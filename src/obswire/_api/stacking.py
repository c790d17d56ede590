"""Receiving several messages as one value of columns."""

import asyncio
import operator
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any, Self

from obswire._codec.native import Stacker, decode
from obswire._errors import Closed, ShapeError
from obswire._transport import native
from obswire._transport.messages import Received
from obswire._transport.port import Port
from obswire._transport.waiting import Deadline, Expired, Steps, run, run_async
from obswire._values.joiner import Joiner, checked_axis
from obswire._values.optional import KeyTree, key_tree


@dataclass(frozen=True)
class Grouping:
    """The arguments of `receive_stacked`, checked."""

    limit: int
    wait: float
    axis: int
    out: Any
    optional: KeyTree

    @classmethod
    def checked(cls, n: int, wait: float | None, axis: int, out: Any, optional: Any = None) -> Self:
        if isinstance(n, bool) or not hasattr(n, "__index__"):
            raise TypeError(f"n={n!r} must be a whole number of messages.")
        if n < 1:
            raise ValueError(f"n={n!r} must be at least 1.")
        axis = checked_axis(axis)
        if out is not None:
            Joiner(axis=axis, out=out)  # it refuses a bad `out`, before any message is taken
        limit, seconds = min(operator.index(n), 2**62), native.seconds_of(wait, "wait")
        return cls(limit, seconds, axis, out, key_tree(optional))


class Stacking:
    """The messages of one `receive_stacked`, as they come.

    The compiled stacker takes them for as long as they are alike and plain. From the first that is
    not, the general joiner takes over, and starts again from the first message.
    """

    def __init__(self, grouping: Grouping) -> None:
        self._grouping = grouping
        self._stacker: Stacker | None = Stacker(
            grouping.limit, grouping.axis, grouping.out, grouping.optional
        )
        self._joiner: Joiner | None = None
        # What the stacker does not hold, in order. It is kept so that it can be given back.
        self._messages: list[Received] = []

    def receive(self, port: Port, deadline: Deadline) -> Steps[Any]:
        """`deadline` is for the first message. After an error, no message is missing."""
        try:
            yield from self._receive_some(port, deadline)
            rest = Deadline(self._grouping.wait)
            while self._count < self._grouping.limit:
                try:
                    yield from self._receive_some(port, rest)
                except (Expired, Closed):
                    break
            return self._result()
        except BaseException as error:
            # A ShapeError carries copies of the messages that it has used up.
            used = len(error.consumed) if isinstance(error, ShapeError) else 0
            port.unreceive([*self._stacked(), *self._messages][used:])
            raise

    @property
    def _count(self) -> int:
        return len(self._messages) + (0 if self._stacker is None else self._stacker.count)

    def _stacked(self) -> list[Received]:
        messages = [] if self._stacker is None else self._stacker.messages()
        return [each if isinstance(each, Received) else Received(each) for each in messages]

    def _receive_some(self, port: Port, deadline: Deadline) -> Steps[None]:
        room = self._grouping.limit - self._count
        self._messages += yield from port.receive_some(room, deadline, self._stacker)
        while self._messages and self._add_compiled(self._messages[0]):
            del self._messages[0]
        if self._messages:
            self._join()

    def _add_compiled(self, message: Received) -> bool:
        """Offer the stacker a message that it has refused as bytes, as for a pickle in it."""
        if self._stacker is None:
            return False
        if self._stacker.add_buffer(message.buffer):
            return True
        try:
            value = decode(message.buffer, message.handles)
        except Exception:
            return False  # `_join` deals with it.
        return self._stacker.add_value(value, message)

    def _join(self) -> None:
        if self._joiner is None:
            self._messages, self._stacker = [*self._stacked(), *self._messages], None
            grouping = self._grouping
            self._joiner = Joiner(axis=grouping.axis, out=grouping.out, optional=grouping.optional)
        for index in range(self._joiner.count, len(self._messages)):
            message = self._messages[index]
            try:
                self._joiner.add(decode(message.buffer, message.handles))
            except ShapeError:
                raise
            except Exception:
                # It cannot be read here, and would fail every later call too if it went back.
                del self._messages[index]
                raise

    def _result(self) -> Any:
        if self._joiner is not None:
            return self._joiner.finish()
        assert self._stacker is not None
        return self._stacker.result()


class Stacks:
    """What `Channel.stacked` returns. It serves both `for` and `async for`."""

    def __init__(self, receive: Callable[[], Steps[Any]]) -> None:
        self._receive = receive

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        try:
            return run(self._receive())
        except Closed:
            raise StopIteration from None

    def __aiter__(self) -> AsyncIterator[Any]:
        return self

    async def __anext__(self) -> Any:
        await asyncio.sleep(0)
        try:
            return await run_async(self._receive())
        except Closed:
            raise StopAsyncIteration from None
