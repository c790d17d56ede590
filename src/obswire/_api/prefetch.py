"""`prefetch`: a thread that fetches and converts the next items while the loop works on this one.

The loop gives the thread a credit for each item that it takes, and the thread spends one for each
that it fetches. They share only `SimpleQueue`s, which a finalizer may use at any moment.
"""

import contextlib
import contextvars
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import Any, Self

from obswire import _prefetching, _ray
from obswire._api.channel import Channel
from obswire._api.queued_handle import QueuedHandle
from obswire._api.stacking import Grouping, Stacking, Stacks
from obswire._batch.tensors import to_torch
from obswire._batch.uploads import Streams, Upload, current_upload, stream_setter
from obswire._errors import Closed
from obswire._replay.options import checked_int
from obswire._shm.messages import Received
from obswire._shm.native import Batches, Lease
from obswire._shm.waiting import SLICE, Deadline, run
from obswire._wire.native import batch_of

_PATIENCE = 2.0  # Seconds that leaving the loop waits for a source that cannot be interrupted.


def prefetch(source: Iterable[Any], device: Any = None, *, depth: int = 2) -> "Prefetch":
    """Iterate over `source` in a thread, and give each item as from `to_torch(device)`.

    An error of the source is raised in the place of its item. On CUDA, the copies are made from
    pinned memory while the loop's own work runs.

    Leaving the loop ends the thread; if you keep the iterator in a variable, call its `close`.
    Messages that were fetched ahead from a `Channel`, or from its `stacked`, go back to it.

    Example:
        >>> for drawn in ow.prefetch(replay.draws(256), "cuda"):
        ...     learn(drawn.value)

    Args:
        source: A channel, `stacked`, `draws`, a collector, or any other iterable.
        device: Where the tensors go. With None, arrays become tensors on the CPU.
        depth: The most items that are fetched before the loop has asked for them. A collector
            works ahead only by its own `lag`.
    """
    import torch

    depth = checked_int(depth, "depth", least=1)
    return Prefetch(_Fetcher(source, None if device is None else torch.device(device), depth))


class Prefetch:
    """What `prefetch` returns. It is for one thread, and ends with its last reference."""

    def __init__(self, fetcher: "_Fetcher") -> None:
        self._fetcher = fetcher
        self._stop = weakref.finalize(self, fetcher.stop)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if not self._stop.alive:
            raise StopIteration
        try:
            return self._fetcher.take()
        except StopIteration:
            self._stop()
            raise
        finally:
            del self  # A kept traceback, as in a notebook, would keep the thread going.

    def close(self) -> list[Any]:
        """End the thread. Returns the items that were fetched ahead, unless a channel has them."""
        return [item.handed_over() for item in self._stop() or ()]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


@dataclass(slots=True)
class _Item:
    """One item of the source, or the error in its place."""

    upload: Upload | None = None
    value: Any = None
    is_converted: bool = False
    error: BaseException | None = None
    messages: Callable[[], list[Received]] = list
    """Gives the messages that it was made from, should they have to go back."""

    def handed_over(self) -> Any:
        """The value, for use in this thread."""
        if self.upload is not None:
            self.upload.hand_over()
        return self.value


class _Fetcher:
    """The thread, and the loop's side of its queues. It has no reference to its `Prefetch`."""

    def __init__(self, source: Iterable[Any], device: Any, depth: int) -> None:
        self._channel: QueuedHandle | None = None
        source = source.channel if isinstance(source, Batches) else source
        if isinstance(source, Channel):
            self._channel, self._next = source, _batches_of(source)
        elif isinstance(source, Stacks):
            self._channel, self._next = source.channel, _stacks_of(source)
        else:
            self._next = _items_of(iter(source))
        self._streams = Streams.of(device)
        self._device = device if self._streams is None else self._streams.device
        self._is_on_demand, self._owes_credit = isinstance(source, _prefetching.OnDemand), False
        self._set_stream = stream_setter(self._streams)
        self._depth = 1 if self._is_on_demand else depth
        self._credits: SimpleQueue[int] = SimpleQueue()
        self._ready: SimpleQueue[_Item] = SimpleQueue()
        self._consumer = _prefetching.Consumer()
        self._thread: threading.Thread | None = None
        self._is_paused = True  # as it also is after an error

    # ---- In the loop's thread ----

    def take(self) -> Any:
        if self._thread is None:
            self._consumer.thread = _prefetching.acting_thread()
            work = contextvars.copy_context().run
            self._thread = threading.Thread(
                target=work, args=[self._work], name="obswire-prefetch", daemon=True
            )
            self._thread.start()
        if self._owes_credit:
            self._owes_credit = False
            self._credits.put(1)
        if self._is_paused:
            self._is_paused = False
            self._credits.put(0)
        item = self._wait(self._thread)
        if item.error is not None:
            self._is_paused = True
            try:
                raise item.error
            finally:
                item.error = None  # Its traceback has this frame, which would make a cycle.
        if self._is_on_demand:
            self._owes_credit = True
        else:
            self._credits.put(1)
        return item.handed_over()

    def _wait(self, thread: threading.Thread) -> _Item:
        while True:  # in slices, since Ctrl-C ends no wait on Windows
            with contextlib.suppress(Empty):
                return self._ready.get(timeout=SLICE)
            _prefetching.raise_if_abandoned()  # One prefetch may be the source of another.
            if self._consumer.has_left:
                raise StopIteration
            if not thread.is_alive():
                raise RuntimeError("A forked child cannot use its parent's prefetch. Make another.")
            _ray.offer_task_cpu()

    def stop(self) -> list[_Item]:
        self._consumer.has_left = True
        self._credits.put(0)
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join(_PATIENCE)
        return [] if self._channel is not None else [i for i in self._drain() if i.is_converted]

    def _drain(self) -> Iterator[_Item]:
        with contextlib.suppress(Empty):
            while True:
                item = self._ready.get_nowait()
                item.error = None  # See `take`.
                yield item

    # ---- In the prefetching thread ----

    def _work(self) -> None:
        _prefetching.consumer.set(self._consumer)
        self._set_stream()
        self._fetch_until_left()
        self._consumer.is_told = True
        if self._channel is not None:
            self._channel._unreceive([each for item in self._drain() for each in item.messages()])
        del self._next  # A generator that only this refers to is closed now.

    def _fetch_until_left(self) -> None:
        """After an error the source rests until the loop asks again, which is a credit of 0."""
        credits, is_paused = self._depth, True
        while not self._consumer.has_left:
            if is_paused or not credits:
                credit = self._credits.get()
                credits, is_paused = credits + credit, is_paused and credit > 0
            elif self._fetch():
                credits -= 1
            else:
                is_paused = True

    def _fetch(self) -> bool:
        """Queue the next item or its error, and return whether it was an item."""
        item = _Item()
        try:
            item.upload = None if self._streams is None else Upload(self._streams)
            item.value = _converted(self._next(item), self._device, item.upload)
            item.is_converted = True
        except BaseException as error:
            item.error = error
        self._ready.put(item)
        return item.is_converted


def _converted(value: Any, device: Any, upload: Upload | None) -> Any:
    method = getattr(type(value), "to_torch", to_torch)
    # Another library's method might compute with tensors whose copies have only been started.
    is_ours = str(getattr(method, "__module__", "")).startswith("obswire.")
    token = current_upload.set(upload if is_ours else None)
    try:
        return method(value, device)
    finally:
        current_upload.reset(token)


def _items_of(iterator: Iterator[Any]) -> Callable[[_Item], Any]:
    return lambda _: next(iterator)


def _batches_of(channel: Channel) -> Callable[[_Item], Any]:
    def next_batch(item: _Item) -> Any:
        deadline = Deadline(None)
        try:
            message = run(channel._read(deadline, lambda port: port.receive(deadline)))
        except Closed:
            raise StopIteration from None
        item.messages = [message].copy
        batch = batch_of(message.buffer, message.handles, False)
        if item.upload is not None and isinstance(message.buffer, Lease):
            # The staged copy can go back to the channel, so the block is free after the conversion.
            staged, handles = item.upload.stage(batch.buffer), message.handles
            item.messages = lambda: [Received.copy_of(staged.data, handles)]
        return batch

    return next_batch


def _stacks_of(stacks: Stacks) -> Callable[[_Item], Any]:
    if stacks.grouping.out is not None:
        raise ValueError(
            "prefetch would fill `out` again while the loop still uses it. Leave `out` out."
        )

    def next_stack(item: _Item) -> Any:
        def begin(grouping: Grouping) -> Stacking:
            stacking = Stacking(grouping)
            item.messages = stacking.used_messages
            return stacking

        return stacks.next_with(begin)

    return next_stack
