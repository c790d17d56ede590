"""The newest version of one value, such as a policy's weights."""

import asyncio
import operator
import sys
from typing import Any, Literal, Protocol

from obswire._api.handle import Handle
from obswire._errors import Broken, Closed, Empty
from obswire._memory.loans import Loan
from obswire._shm.messages import Received
from obswire._shm.native import Lease
from obswire._shm.port import Port
from obswire._shm.states import EndReason, Pattern
from obswire._shm.waiting import Deadline, Expired, Steps, run, run_async
from obswire._wire.batch import Batch
from obswire._wire.native import batch_of, decode, pack

# Smaller arrays get memory of their own, so that keeping a statistic does not keep the weights.
_DETACH_BELOW = 2**14
_VERSION_LIMIT = 2**63


class Loadable(Protocol):
    """A torch module, an optimizer, or anything else that takes a state as they do."""

    def load_state_dict(self, state: Any, /) -> object: ...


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

    def publish(self, value: Any, *, version: int | None = None) -> int:
        """Replace the value, and return its version. This never waits for readers.

        Args:
            version: A number above the newest, such as a resumed run's count of updates. By
                default it is the next, from 1 up.

        Raises:
            ValueError: `version` is not above the newest.
            TooLarge: The value is too large for its capacity, or for the object store.
            CapacityError: It must grow for the value, and other channels have taken the room.
            Closed: `close` was called.
            Broken: It is gone.
        """
        order = 0 if version is None else operator.index(version)
        if version is not None and not 0 < order < _VERSION_LIMIT:
            raise ValueError(f"version={version!r} must be at least 1, and under 2**63.")
        draft, deadline = pack(value), Deadline(None)
        self._check_size(draft.size)
        sending = self._writing(lambda port: port.send(draft, deadline, order=order), deadline)
        if published := run(sending):
            return published
        newest = run(self._writing(lambda port: port.counts(), deadline)).sent
        raise ValueError(
            f"version={order} is not above the newest, {newest}, so nothing was published. Give a "
            "higher one, or leave it out to get the next."
        )

    def get(self, *, newer_than: int = 0, timeout: float | None = None) -> tuple[int, Any]:
        """The newest `(version, value)`, once its version is above `newer_than`.

        The value is private and writable, and never a mix of versions. With `timeout=0`, finding
        that there is nothing newer usually takes no Ray call.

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

    def load_into(
        self, module: Loadable, *, newer_than: int = 0, timeout: float | None = None
    ) -> int:
        """Give the newest value to `module.load_state_dict`, and return its version.

        A torch module copies its weights straight from shared memory, to any device and dtype.
        The tensors that it is given are on the CPU, and one that is changed or kept becomes a
        private copy. If `module` keeps the memory in another way, as by keeping a numpy array, it
        is loaded once more, from a private copy. Raises what `get` and `load_state_dict` do.

        Example:
            >>> weights.publish(model.state_dict())  # in the learner
            >>> version = weights.load_into(policy, newer_than=version)  # in an actor
        """
        load = module.load_state_dict
        newest = run(self._newest(newer_than, Deadline(timeout), shared=True))
        memory, handles = newest.buffer, newest.handles
        if isinstance(memory, Lease):
            references = sys.getrefcount(memory)  # Each view of the memory adds to these.
            with Loan(memory.size) as loan:
                load(loan.read(lambda: batch_of(memory, handles, False, shared=True).value))
            if sys.getrefcount(memory) == references:
                return newest.order
            memory = Received.copy_of(memoryview(memory)).buffer
        load(Loan(memory.size).read(lambda: decode(memory, handles, _DETACH_BELOW)))
        return newest.order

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
        """The newest version that has reached this node, or 0. Asking usually takes no Ray call."""
        return self._counts().sent
