"""The newest version of one value, such as a policy's weights."""

import asyncio
import operator
from typing import Any, Literal

from obswire._api.handle import Handle
from obswire._errors import Broken, Closed, Empty
from obswire._shm.messages import Received
from obswire._shm.port import Port
from obswire._shm.states import EndReason, Pattern
from obswire._shm.waiting import Deadline, Expired, Steps, run, run_async
from obswire._wire.batch import Batch
from obswire._wire.native import batch_of, decode, pack

# Smaller arrays get memory of their own, so that keeping a statistic does not keep the weights.
_DETACH_BELOW = 2**14


class Latest(Handle):
    """Hands the newest version of a value to any number of readers, with one transfer per node.

    The handle can be passed to any task or actor. It lives no longer than its creator.

    Example:
        >>> weights = ow.Latest()
        >>> weights.publish({"layer": np.zeros(4)})  # in the learner
        1
        >>> version, value = weights.get()  # in an actor

    Args:
        capacity: Bytes to take from the object store on each node that reads. A version may take
            up to `max_message_size`, which is at least a quarter of that. By default it takes what
            its values need.
        name: Lets any task or driver in this Ray namespace find it with `Latest.named`.
        compress: Whether to compress versions between nodes. "auto" does so when that is faster.

    Raises:
        CapacityError: The store cannot safely hold that capacity.
        ValueError: The name is taken.
    """

    __module__ = "obswire"
    _pattern = Pattern.LATEST

    def __init__(
        self,
        capacity: int | str | None = None,
        *,
        name: str | None = None,
        compress: bool | Literal["auto"] = "auto",
    ) -> None:
        self._create(capacity, name=name, compress=compress)

    def publish(self, value: Any) -> int:
        """Replace the value, and return its version, from 1 up. This never waits for readers.

        Raises:
            TooLarge: The value is too large for its capacity, or for the object store.
            CapacityError: It must grow for the value, and other channels have taken the room.
            Closed: `close` was called.
            Broken: It is gone.
        """
        draft, deadline = pack(value), Deadline(None)
        self._check_size(draft.size)
        return run(self._writing(lambda port: port.send(draft, deadline), deadline))

    def get(self, *, newer_than: int = 0, timeout: float | None = None) -> tuple[int, Any]:
        """The newest `(version, value)`, once its version is above `newer_than`.

        The value is private and writable, and never a mix of versions. With `timeout=0`, finding
        that there is nothing newer takes no Ray call.

        Raises:
            Empty: No such version came within `timeout` seconds. None waits, and 0 does not.
            Closed: `close` was called, and there is no such version.
            Broken: It is gone.
        """
        return run(self._get(newer_than, Deadline(timeout)))

    async def get_async(
        self, *, newer_than: int = 0, timeout: float | None = None
    ) -> tuple[int, Any]:
        """`get`, without blocking the event loop."""
        deadline = Deadline(timeout)
        await asyncio.sleep(0)
        return await run_async(self._get(newer_than, deadline))

    def receive(self, *, newer_than: int = 0, timeout: float | None = None) -> Batch:
        """`get` without its copy: a batch of read-only views, whose number is `batch.version`.

        All readers on a node share those bytes. Keeping them never blocks `publish`: while too
        many versions are kept, newer ones arrive as copies. Raises what `get` does.

        Example:
            >>> with weights.receive(newer_than=version) as batch:
            ...     version = batch.version
            ...     np.copyto(layer, batch["layer"])
        """
        return run(self._receive(newer_than, Deadline(timeout)))

    async def receive_async(self, *, newer_than: int = 0, timeout: float | None = None) -> Batch:
        """`receive`, without blocking the event loop."""
        deadline = Deadline(timeout)
        await asyncio.sleep(0)
        return await run_async(self._receive(newer_than, deadline))

    def _get(self, newer_than: int, deadline: Deadline) -> Steps[tuple[int, Any]]:
        newest = yield from self._newest(newer_than, deadline, shared=False)
        return newest.order, decode(newest.buffer, newest.handles, _DETACH_BELOW)

    def _receive(self, newer_than: int, deadline: Deadline) -> Steps[Batch]:
        newest = yield from self._newest(newer_than, deadline, shared=True)
        return batch_of(newest.buffer, newest.handles, False, newest.order, shared=True)

    def _newest(self, newer_than: int, deadline: Deadline, *, shared: bool) -> Steps[Received]:
        floor = max(operator.index(newer_than), 0)

        def read(port: Port) -> Steps[Received]:
            return (port.share_newest if shared else port.newest)(floor, deadline)

        try:
            return (yield from self._reading(read, deadline))
        except Expired:
            raise Empty(
                f"No version above {newer_than} could be read within {deadline.timeout:g} s. "
                "Go on with the one you have, or allow a longer `timeout`."
            ) from None
        except Broken:
            last = self._connection.last_state
            if last is not None and last.was_closed and last.sent <= floor:  # nothing was missed
                raise Closed(EndReason.CLOSED) from None
            raise

    @property
    def version(self) -> int:
        """The newest version that has reached this node, or 0. Asking takes no Ray call."""
        return self._counts().sent
