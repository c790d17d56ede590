"""The channel."""

import asyncio
import contextlib
import operator
from collections.abc import AsyncIterator, Iterable, Iterator
from typing import Any, Literal

import ray

from obswire._api.handle import Handle
from obswire._api.link import Link
from obswire._api.reservation import Reservation, measure_model
from obswire._api.slot import Slot
from obswire._codec import native as codec
from obswire._codec.batch import Batch
from obswire._errors import Broken, Closed, Empty, Full
from obswire._transport import native
from obswire._transport.port import Message, Port
from obswire._transport.proxy import RemotePort
from obswire._transport.stats import Stats
from obswire._transport.waiting import Deadline, Expired, Steps, run, run_async
from obswire._units import format_size


class Channel(Handle):
    """Carries values from any number of senders to any number of receivers, each to one of them.

    The handle can be passed to any task or actor, on any node, and shared between threads. The
    channel lives no longer than the process that created it. Like `ray.put`, creating one starts
    Ray if need be.

    Args:
        capacity: Bytes to take from the object store on each node that sends, or a string such as
            "256MiB". The default is an eighth of the store, at most 256 MiB.
        maxsize: The most messages that may be queued on each node.
        on_full: "block" has `send` wait. "drop_oldest" has it drop queued messages, and count them.
        near: A node id or an actor: where the receiver is. The default is this process's node.

    Raises:
        CapacityError: The store cannot safely hold that capacity.
    """

    __module__ = "obswire"

    def __init__(
        self,
        capacity: int | str | None = None,
        *,
        maxsize: int | None = None,
        on_full: Literal["block", "drop_oldest"] = "block",
        near: Any = None,
    ) -> None:
        if on_full not in ("block", "drop_oldest"):
            raise ValueError(f'on_full={on_full!r} must be "block" or "drop_oldest".')
        limit = _checked_maxsize(maxsize)
        self._link = Link.create("channel", capacity, near, on_full=on_full, maxsize=limit)
        self._is_creator = True

    # ---- Sending ----

    def send(self, value: Any, *, timeout: float | None = None) -> None:
        """Copy `value` into the channel. It takes whatever `ray.put` takes.

        Once this returns, the value will be received once, in this sender's order, even if the
        sender dies; or it is counted as dropped or lost. The caller may reuse its arrays.

        Raises:
            Full: There was no room within `timeout` seconds. None waits, and 0 does not.
            TooLarge: The message is over `max_message_size`.
            TypeError: Part of the value cannot be pickled.
            Closed: The channel was closed.
            Broken: The channel is gone.
        """
        packet = self._outbox.send(value, timeout)
        if packet is not None:
            run(self._send(packet, Deadline(timeout)))

    async def send_async(self, value: Any, *, timeout: float | None = None) -> None:
        """`send`, without blocking the event loop. If it is cancelled, nothing was sent."""
        deadline = Deadline(timeout)
        await asyncio.sleep(0)
        await run_async(self._send(codec.pack(value), deadline))

    @contextlib.contextmanager
    def reserve(self, like: Any, *, timeout: float | None = None) -> Iterator[Slot]:
        """Yield a slot of shared memory, shaped as `like`, to write a message into directly.

        It is sent when the block ends, and discarded if that raises. If a view of the slot is
        still alive then, a copy is sent instead, so that no later write can reach the receiver.
        Raises what `send` does.
        """
        model, deadline = measure_model(like), Deadline(timeout)
        reservation = Reservation.at_once(self._outbox, model) or run(
            self._write(model, deadline, lambda p: Reservation.make(p, model, deadline))
        )
        try:
            yield reservation.slot
            if reservation.finish_at_once():
                return
            deadline = Deadline(timeout)
            try:
                run(reservation.finish(deadline, lambda copy: self._send(copy, deadline)))
            except Expired:
                raise self._full(model, deadline) from None
        finally:
            reservation.discard()

    def _send(self, message: Message, deadline: Deadline) -> Steps[Any]:
        return self._write(message, deadline, lambda port: port.send(message, deadline))

    def _write(self, message: Message, deadline: Deadline, work: Any) -> Steps[Any]:
        def remember_port(port: Port | RemotePort) -> Any:
            if isinstance(port, Port):
                self._outbox = port.arena
            return work(port)

        self._link.check_size(message.size)
        try:
            return (yield from self._link.through_port(deadline, remember_port, writing=True))
        except Expired:
            raise self._full(message, deadline) from None

    def _full(self, message: Message, deadline: Deadline) -> Full:
        state = ""
        with contextlib.suppress(Broken):
            arena, maxsize = self._outbox, self._link.address.settings.maxsize
            state = f": {arena.queued:,} messages ({format_size(arena.queued_bytes)}) are queued"
            state += f", and maxsize is {maxsize:,}" if maxsize else ""
        return Full(
            f"There was no room for {format_size(message.size)} within {deadline.timeout:g} s in "
            f"this channel of {format_size(self.capacity)}{state}. Nothing was sent. Receive "
            'faster, allow a longer `timeout`, or use on_full="drop_oldest".'
        )

    # ---- Receiving ----

    def receive(self, *, timeout: float | None = None, writable: bool = False) -> Batch:
        """The next message. It goes to this receiver alone, so `writable` costs no copy.

        Raises:
            Empty: Nothing came within `timeout` seconds. None waits, and 0 does not.
            Closed: The channel was closed, and all that it held has been received.
            Broken: The channel is gone, or a task given to `close_after` failed.
        """
        batch = self._inbox.receive(timeout, writable)
        return batch if batch is not None else run(self._receive(Deadline(timeout), writable))

    async def receive_async(self, *, timeout: float | None = None, writable: bool = False) -> Batch:
        """`receive`, without blocking the event loop. If it is cancelled, nothing was taken."""
        deadline = Deadline(timeout)
        await asyncio.sleep(0)
        batch = self._inbox.receive(0, writable)
        return batch if batch is not None else await run_async(self._receive(deadline, writable))

    def __iter__(self) -> Iterator[Batch]:
        """Batches until the channel is closed and empty, each released when the loop moves on."""
        return native.Batches(self.receive, lambda: self._inbox)

    async def __aiter__(self) -> AsyncIterator[Batch]:
        while True:
            try:
                batch = await self.receive_async()
            except Closed:
                return
            yield batch
            batch.release()

    def _receive(self, deadline: Deadline, writable: bool) -> Steps[Batch]:
        try:
            port = yield from self._link.port(deadline, writing=False)
            if isinstance(port, Port):
                self._inbox = port.arena
            try:
                received = yield from port.receive(deadline)
            except Closed:
                yield from self._link.raise_if_failed(port)
                raise
        except Expired:
            raise Empty(
                f"Nothing arrived within {deadline.timeout:g} s, and the channel is still open. "
                "Allow a longer `timeout`, or see whether senders are running in `channel.stats()`."
            ) from None
        return codec.batch_of(received.lease, received.handles, writable)

    # ---- Ending, and diagnosis ----

    def close_after(self, refs: ray.ObjectRef | Iterable[ray.ObjectRef]) -> None:
        """Close the channel when these Ray tasks have all ended. It can be called once.

        At the first failure, receivers get what was sent and then `Broken`, caused by that task's
        error. A program that restarts its actors should call `close` instead.
        """
        is_one = isinstance(refs, ray.ObjectRef | ray.ObjectRefGenerator)
        tasks = [refs] if is_one else list(refs)
        for task in tasks:
            if not isinstance(task, ray.ObjectRef):
                raise TypeError(
                    f"`close_after` takes object refs, not a {type(task).__name__}. Give it the "
                    "results of `.remote()` calls to functions that return rather than yield."
                )
        if not run(self._link.ask("close_after", tasks)):
            raise RuntimeError("`close_after` was already called. Give it all the tasks at once.")

    def stats(self) -> Stats:
        """The channel's figures, over all nodes. This asks the keeper, so it takes a Ray call."""
        stats: Stats = run(self._link.ask("stats"))
        return stats

    def export_metrics(self, name: str, *, interval: float = 5.0) -> None:
        """Publish `stats()` through `ray.util.metrics` every `interval` seconds, from the keeper.

        Each number is a gauge `obswire_<field>`, whose tag `channel` is `name`.
        """
        if not 0 < interval < float("inf"):
            raise ValueError(f"interval={interval!r} must be a positive number of seconds.")
        run(self._link.ask("export_metrics", str(name), float(interval)))


def _checked_maxsize(maxsize: Any) -> int:
    if maxsize is None:
        return 0
    if isinstance(maxsize, bool) or not hasattr(maxsize, "__index__"):
        raise TypeError(f"maxsize={maxsize!r} must be a whole number of messages, or None.")
    if maxsize < 1:
        raise ValueError(f"maxsize={maxsize!r} must be at least 1; None sets no limit.")
    return min(operator.index(maxsize), 2**32)
