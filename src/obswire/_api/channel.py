"""The channel."""

import asyncio
import contextlib
import operator
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager
from typing import Any, Literal, TypeVar

from obswire._api.queued_handle import QueuedHandle
from obswire._api.reservation import Reservation
from obswire._api.slot import Slot
from obswire._api.stacking import Grouping, Stacks, receive_stacked
from obswire._errors import Broken, Closed, Empty, Full
from obswire._shm import native, yielding
from obswire._shm.messages import Message
from obswire._shm.port import Port
from obswire._shm.states import Moved, OnFull, Pattern
from obswire._shm.waiting import LONG_COPY, Deadline, Expired, Steps, run, run_async
from obswire._units import format_size
from obswire._wire.batch import Batch
from obswire._wire.native import Draft, batch_of, pack

T = TypeVar("T")


class Channel(native.ChannelBase, QueuedHandle):
    """Carries values from any number of senders to any number of receivers, each to one of them.

    The handle can be passed to any task or actor, on any node, and shared between threads. The
    channel lives no longer than the process that created it. Like `ray.put`, creating one starts
    Ray if need be.

    Example:
        >>> with ow.Channel() as channel:
        ...     channel.close_after([act.remote(channel) for _ in range(4)])  # these call `send`
        ...     for batch in channel:
        ...         learn(batch.value)

    Args:
        capacity: Bytes to take from the object store on each node that sends, or a string such as
            "256MiB". By default it takes 1 MiB, and grows and shrinks with its backlog, up to an
            eighth of the store or 256 MiB; and further if one message needs that.
        maxsize: The most messages that may be queued on each node.
        on_full: "block" has `send` wait. "drop_oldest" has it drop queued messages, and count them.
        near: A node id or an actor: where the receiver is. The default is this process's node.
        name: Lets any task or driver in this Ray namespace find it with `Channel.named`.
        compress: Whether to compress messages between nodes. "auto" does so when that is faster.

    Raises:
        CapacityError: The store cannot safely hold that capacity.
        ValueError: The name is taken.
    """

    __module__ = "obswire"
    _pattern = Pattern.CHANNEL

    def __init__(
        self,
        capacity: int | str | None = None,
        *,
        maxsize: int | None = None,
        on_full: Literal["block", "drop_oldest"] = "block",
        near: Any = None,
        name: str | None = None,
        compress: bool | Literal["auto"] = "auto",
    ) -> None:
        if on_full not in ("block", "drop_oldest"):
            raise ValueError(f'on_full={on_full!r} must be "block" or "drop_oldest".')
        self._create(capacity, near, name, compress, OnFull(on_full), _checked_maxsize(maxsize))

    # ---- Sending ----

    def _wait_and_send(self, draft: Draft, timeout: float | None) -> None:
        run(self._send(draft, Deadline(timeout)))

    async def send_async(self, value: Any, *, timeout: float | None = None) -> None:
        """`send`, without blocking the event loop. If it is cancelled, nothing was sent.

        The exception is a process that sends by proxy, such as a Ray Client driver. There the
        cancellation can come too late, and the message is then delivered whole and once.
        """
        deadline = Deadline(timeout)
        if yielding.is_due():
            await yielding.give_way()
        draft = pack(value)
        if draft.size >= LONG_COPY or not self._outbox.offer(draft):
            await run_async(self._send(draft, deadline))

    def reserve(self, like: Any, *, timeout: float | None = None) -> AbstractContextManager[Slot]:
        """For `with`: a slot of shared memory, shaped as `like`, to write a message into directly.

        It is sent when the block ends, and discarded if that raises. If a view of the slot is
        still alive then, a copy is sent instead, so that no later write can reach the receiver.
        Raises what `send` does.
        """
        return Reservation(self, like, timeout)

    def _send(self, message: Message, deadline: Deadline) -> Steps[int]:
        return self._write(message, deadline, lambda port: port.send(message, deadline))

    def _write(
        self, message: Message, deadline: Deadline, work: Callable[[Port], Steps[T]]
    ) -> Steps[T]:
        self._check_size(message.size)
        try:
            return (yield from self._writing(work, deadline))
        except Expired:
            raise self._full(message.size, deadline) from None

    def _full(self, size: int, deadline: Deadline) -> Full:
        capacity, state = self.capacity, ""
        remedy = 'Receive faster, allow a longer `timeout`, or use on_full="drop_oldest"'
        with contextlib.suppress(Broken, Moved):
            arena, maxsize = self._outbox, self._settings.maxsize
            capacity, queued = arena.capacity, arena.queued
            state = f": {queued:,} messages ({format_size(arena.queued_bytes)}) are queued"
            state += f", and maxsize is {maxsize:,}" if maxsize else ""
            is_small = capacity < self.capacity or size > arena.max_message_size
            if is_small and not 0 < maxsize <= queued:
                state += ", and the object store has no room for it to grow"
                if not queued:
                    remedy = "Destroy another channel, or raise Ray's `object_store_memory`"
        return Full(
            f"There was no room for {format_size(size)} within {deadline.timeout:g} s in "
            f"this channel of {format_size(capacity)}{state}. Nothing was sent. {remedy}."
        )

    # ---- Receiving ----

    def _wait_and_receive(self, timeout: float | None, writable: bool) -> Batch:
        if timeout == 0 and self._inbox.is_idle:  # so that polling is cheap
            raise Empty("Nothing is queued, and the channel is still open.")
        return run(self._receive(Deadline(timeout), writable))

    async def receive_async(self, *, timeout: float | None = None, writable: bool = False) -> Batch:
        """`receive`, without blocking the event loop. If it is cancelled, nothing was taken."""
        if yielding.is_due():
            await yielding.give_way()
        if (batch := self._inbox.poll(timeout, writable)) is not None:
            return batch
        return await run_async(self._receive(Deadline(timeout), writable))

    async def __aiter__(self) -> AsyncIterator[Batch]:
        while True:
            try:
                batch = await self.receive_async()
            except Closed:
                return
            yield batch
            batch.release()

    def receive_stacked(
        self,
        n: int,
        *,
        wait: float | None = None,
        timeout: float | None = None,
        axis: int = 0,
        out: Any = None,
        optional: Any = None,
        ragged: Any = None,
    ) -> Any:
        """`ow.stack` of the next 1 to `n` messages, copied straight into its columns.

        After a timeout, an interrupt or a cancellation, the messages are still to be received.

        Example:
            >>> channel.receive_stacked(256, wait=0.01)["obs"].shape
            (256, 17)

        Args:
            wait: Seconds to wait for more, once the first has come. None waits until there are `n`
                or the channel closes.
            timeout: Seconds to wait for the first.
            axis: As in `ow.stack`.
            out: As in `ow.stack`.
            optional: As in `ow.stack`: keys under which a missing key counts as None.
            ragged: As in `ow.stack`: keys whose parts differ in length, and become `Sequences`.

        Raises:
            ShapeError: The messages do not stack. Those that were taken are in its `consumed`.
            Empty, Closed, Broken: As `receive` does, for the first message.
        """
        grouping = Grouping.checked(n, wait, axis, out, optional, ragged)
        return run(receive_stacked(self, grouping, timeout))

    async def receive_stacked_async(
        self,
        n: int,
        *,
        wait: float | None = None,
        timeout: float | None = None,
        axis: int = 0,
        out: Any = None,
        optional: Any = None,
        ragged: Any = None,
    ) -> Any:
        """`receive_stacked`, without blocking the event loop."""
        grouping = Grouping.checked(n, wait, axis, out, optional, ragged)
        steps = receive_stacked(self, grouping, timeout)
        await asyncio.sleep(0)
        return await run_async(steps)

    def stacked(
        self,
        n: int,
        *,
        wait: float | None = None,
        axis: int = 0,
        out: Any = None,
        optional: Any = None,
        ragged: Any = None,
    ) -> Stacks:
        """Iterate over `receive_stacked` until the channel is closed and empty, `async` or not.

        Example:
            >>> for steps in channel.stacked(64):
            ...     replay.extend(steps)
        """
        return Stacks(self, Grouping.checked(n, wait, axis, out, optional, ragged))

    def _receive(self, deadline: Deadline, writable: bool) -> Steps[Batch]:
        received = yield from self._read(deadline, lambda port: port.receive(deadline))
        return batch_of(received.buffer, received.handles, writable)


def _checked_maxsize(maxsize: Any) -> int:
    if maxsize is None:
        return 0
    if isinstance(maxsize, bool) or not hasattr(maxsize, "__index__"):
        raise TypeError(f"maxsize={maxsize!r} must be a whole number of messages, or None.")
    if maxsize < 1:
        raise ValueError(f"maxsize={maxsize!r} must be at least 1; None sets no limit.")
    return min(operator.index(maxsize), 2**32)
