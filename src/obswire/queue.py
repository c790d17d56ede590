"""A stand-in for `ray.util.queue`: change the import, and keep the program."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import ray
from ray.util.queue import Empty, Full
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from obswire import _errors
from obswire._api.channel import Channel
from obswire._ray import unpickling
from obswire._shm.states import Pattern
from obswire._shm.waiting import Deadline, Expired, run
from obswire._units import format_size
from obswire._wire import native as wire

__all__ = ["Empty", "Full", "Queue"]

# How long `put` on an unbounded queue waits for a consumer to make room, before it gives up.
_MEMORY_PATIENCE = 2.0


class Queue:
    """A first-in, first-out queue that any task or actor can share, as `ray.util.queue.Queue`.

    Items come out as private, writable copies. The queue lives no longer than its creator.

    Example:
        >>> queue = Queue(maxsize=100)
        >>> queue.put({"obs": np.zeros(4)})  # in any task or actor
        >>> queue.get()["obs"]
        array([0., 0., 0., 0.])

    Args:
        maxsize: The most items that it holds; 0 sets no limit but its memory.
        actor_options: As for Ray's queue. Only a node affinity has any effect.
        capacity: Its memory, as for a `Channel`.
    """

    def __init__(
        self,
        maxsize: int = 0,
        actor_options: dict[str, Any] | None = None,
        *,
        capacity: int | str | None = None,
    ) -> None:
        self.maxsize = maxsize
        self._items = _Items(capacity, max(int(maxsize), 0), _node_in(actor_options or {}))

    def __len__(self) -> int:
        return self.size()

    def size(self) -> int:
        """The number of items in the queue."""
        with self._ray_errors():
            return self._items.count()

    qsize = size

    def empty(self) -> bool:
        return self.size() == 0

    def full(self) -> bool:
        return 0 < self.maxsize <= self.size()

    def put(self, item: Any, block: bool = True, timeout: float | None = None) -> None:
        """Add an item. An `ObjectRef` stands for its value, as it does in Ray's queue.

        Raises:
            Full: There was no room in time, or an unbounded queue is out of memory.
        """
        if isinstance(item, ray.ObjectRef):
            item = unpickling.get(item)
        try:
            self._items.send(item, timeout=self._put_timeout(block, timeout))
        except _errors.ObswireError:
            with self._ray_errors():
                raise

    async def put_async(self, item: Any, block: bool = True, timeout: float | None = None) -> None:
        """`put`, without blocking the event loop."""
        if isinstance(item, ray.ObjectRef):
            item = await item
        with self._ray_errors():
            await self._items.send_async(item, timeout=self._put_timeout(block, timeout))

    def put_nowait(self, item: Any) -> None:
        self.put(item, block=False)

    def put_nowait_batch(self, items: Iterable[Any]) -> None:
        """Add all the items in order, or raise `Full` and add none."""
        if not isinstance(items, Iterable):
            raise TypeError(f"`items` must be an iterable, not a {type(items).__name__}.")
        with self._ray_errors():
            self._items.send_all(items)

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        """Remove the oldest item and return it.

        Raises:
            Empty: There was none in time.
        """
        try:
            with self._items.receive(timeout=timeout if block else 0) as batch:
                return batch.copy()
        except _errors.ObswireError:
            with self._ray_errors():
                raise

    async def get_async(self, block: bool = True, timeout: float | None = None) -> Any:
        """`get`, without blocking the event loop."""
        with self._ray_errors():
            batch = await self._items.receive_async(timeout=timeout if block else 0)
        with batch:
            return batch.copy()

    def get_nowait(self) -> Any:
        return self.get(block=False)

    def get_nowait_batch(self, num_items: int) -> list[Any]:
        """Remove that many items and return them in order, or raise `Empty` and remove none."""
        if not isinstance(num_items, int):
            raise TypeError(f"`num_items` must be an int, not a {type(num_items).__name__}.")
        if num_items < 0:
            raise ValueError(f"num_items={num_items} must be 0 or more.")
        with self._ray_errors():
            return self._items.receive_all(num_items)

    def shutdown(self, force: bool = False, grace_period_s: int = 5) -> None:
        """End the queue now, whatever the arguments. Later calls raise `RayActorError`."""
        self._items.destroy()

    def _put_timeout(self, block: bool, timeout: float | None) -> float | None:
        if not block:
            return 0
        return _MEMORY_PATIENCE if timeout is None and self.maxsize <= 0 else timeout

    @contextlib.contextmanager
    def _ray_errors(self) -> Iterator[None]:
        try:
            yield
        except _errors.Empty:
            raise Empty("The queue has too few items.") from None
        except _errors.Full:
            limit = f"{self.maxsize:,} items and " if self.maxsize > 0 else ""
            raise Full(
                f"No room in this queue of {limit}{format_size(self._items.capacity)}. "
                "Take items out sooner, or give it a larger `capacity` or `maxsize`."
            ) from None
        except _errors.Broken as error:
            raise ray.exceptions.RayActorError(error_msg=str(error)) from error


class _Items(Channel):
    """A channel that is all on one node, so that its order and its size are the same for all."""

    _pattern = Pattern.QUEUE

    def __init__(self, capacity: int | str | None, maxsize: int, node: str | None) -> None:
        self._create(capacity, node, maxsize=maxsize)

    def count(self) -> int:
        return self._counts().queued

    def send_all(self, values: Iterable[Any]) -> None:
        drafts = [wire.pack(value) for value in values]
        self._check_size(max((draft.size for draft in drafts), default=0))
        try:
            run(self._writing(lambda port: port.send_all(drafts), Deadline(None)))
        except Expired:
            raise _errors.Full from None

    def receive_all(self, count: int) -> list[Any]:
        try:
            messages = run(self._reading(lambda port: port.receive_all(count), Deadline(None)))
        except Expired:
            raise _errors.Empty from None
        return [wire.batch_of(each.buffer, each.handles, False).copy() for each in messages]


def _node_in(actor_options: dict[str, Any]) -> str | None:
    for option in ("name", "lifetime"):
        if actor_options.get(option) not in (None, "non_detached"):
            raise ValueError(
                f"actor_options[{option!r}] is not supported: this queue is no actor that could be "
                "looked up or outlive its creator. Pass the queue itself to those who use it."
            )
    strategy = actor_options.get("scheduling_strategy")
    return strategy.node_id if isinstance(strategy, NodeAffinitySchedulingStrategy) else None
