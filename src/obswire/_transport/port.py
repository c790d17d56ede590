"""Sending to and receiving from an arena that this process has joined, however long it takes."""

import contextlib
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, TypeVar

import numpy as np
import ray
from numpy.typing import NDArray

from obswire._codec import native as codec
from obswire._transport import native
from obswire._transport.waiting import SLICE, Copy, Deadline, Expired, Nap, Steps

T = TypeVar("T")

# Even a timeout of 0 waits this long for the lock, whose holder may only have lost its CPU.
_LOCK_GRACE = 0.25


def bytes_of(lease: codec.Buffer) -> NDArray[np.uint8]:
    return np.frombuffer(memoryview(lease), np.uint8)


@dataclass(frozen=True)
class Packed:
    """A whole message in private memory, as it travels through Ray."""

    data: NDArray[np.uint8]
    handles: list[Any] | None = None
    pickled: bool = False
    order: int = 0

    @classmethod
    def of(cls, message: "Message") -> "Packed":
        if isinstance(message, Packed):
            return message
        lease = codec.private_buffer(message.size)
        message.write(lease)
        return cls(bytes_of(lease), message.handles, message.pickled)

    @property
    def size(self) -> int:
        return self.data.nbytes

    def write(self, lease: codec.Buffer) -> None:
        lease.fill(self.data)


Message = codec.Draft | Packed


@dataclass(frozen=True)
class Received:
    """A message's memory, which is now this process's, and the Ray handles in it."""

    lease: codec.Buffer
    handles: list[Any] | None
    order: int

    def packed(self) -> Packed:
        return Packed(bytes_of(self.lease), self.handles, order=self.order)


class Keeper(Protocol):
    """What a port needs from the actor that keeps its arena."""

    def pin(self, token: int, handles: list[Any], deadline: Deadline) -> Steps[None]: ...

    def pinned(self, token: int, deadline: Deadline) -> Steps[list[Any] | None]: ...

    def dozer(self, wait: native.Wait) -> Callable[[], ray.ObjectRef] | None: ...


@dataclass(frozen=True)
class Port:
    """Every method raises `Expired` at its deadline, and then has changed nothing."""

    arena: native.Arena
    keeper: Keeper
    # Called before a copy is handed out because too much is kept. If it raises, nothing is taken.
    on_crowded: Callable[[], None] | None = None

    def persist(self, attempt: Callable[[], T | native.Wait], deadline: Deadline) -> Steps[T]:
        return persist(attempt, deadline, self.keeper)

    def send(
        self, message: Message, deadline: Deadline, *, relayed: bool = False, order: int = 0
    ) -> Steps[int]:
        """Queue a message, and return its place in the order of all."""
        lease = yield from self.acquire(message, deadline, relayed)
        try:
            yield Copy(partial(message.write, lease), message.size)
            return (yield from commit(lease, deadline, order))
        finally:
            lease.free()

    def send_all(self, messages: Sequence[Message]) -> Steps[None]:
        """Queue all of the messages if there is room for all at once, and otherwise none."""
        leases: list[native.Lease] = []
        try:
            for message in messages:
                leases.append((yield from self.acquire(message, Deadline(0))))
                yield Copy(partial(message.write, leases[-1]), message.size)
            for lease in leases:
                yield from commit(lease, Deadline(None))
        finally:
            for lease in leases:
                lease.free()

    def acquire(
        self, message: Message, deadline: Deadline, relayed: bool = False
    ) -> Steps[native.Lease]:
        """Room for a message. The caller must commit it or free it."""
        token = secrets.randbits(63) + 1 if message.handles else 0
        lease = native.Lease(self.arena)
        try:
            yield from self.persist(
                lambda: lease.acquire(message.size, token, message.pickled, relayed), deadline
            )
            if message.handles:  # only now, since the keeper drops tokens that no block has
                yield from self.keeper.pin(token, message.handles, deadline)
        except BaseException:
            lease.free()
            raise
        return lease

    def receive(self, deadline: Deadline, *, to_copy: bool = False) -> Steps[Received]:
        """The oldest message: lent if that cannot block senders, and otherwise a copy."""
        lease = native.Lease(self.arena)
        try:
            yield from self.persist(lambda: lease.take(to_copy), deadline)
            if lease.crowded and self.on_crowded:
                self.on_crowded()
            received = yield from self._claim(lease, deadline)
        except BaseException:
            put_back(lease)
            raise
        if not lease.lendable:
            lease.free()
        return received

    def receive_all(self, count: int) -> Steps[list[Received]]:
        """Copies of the `count` oldest messages if there are that many, and otherwise none."""
        if self.arena.queued < count:
            raise Expired
        leases = [native.Lease(self.arena) for _ in range(count)]
        received = []
        try:
            for lease in leases:
                yield from self.persist(partial(lease.take, True), Deadline(0))
            for lease in leases:
                received.append((yield from self._claim(lease, Deadline(0))))
        except BaseException:
            for lease in reversed(leases):
                put_back(lease)
            raise
        for lease in leases:
            lease.free()
        return received

    def _claim(self, lease: native.Lease, deadline: Deadline) -> Steps[Received]:
        """A message that was taken, with its handles, in memory that may be kept."""
        handles = (yield from self.keeper.pinned(lease.token, deadline)) if lease.token else None
        if lease.lendable:
            return Received(lease, handles, lease.order)
        copy = codec.private_buffer(lease.size)
        yield Copy(partial(copy.fill, lease), lease.size)
        return Received(copy, handles, lease.order)

    def newest(self, newer_than: int, deadline: Deadline) -> Steps[Received]:
        """A copy of the newest message, which stays where it is."""
        while True:
            found = yield from self.persist(lambda: self.arena.copy_newest(newer_than), deadline)
            if found is False:
                continue
            copy, order, token = found
            handles = (yield from self.keeper.pinned(token, deadline)) if token else None
            if handles or not token:  # or else it was replaced, and its handles let go
                return Received(copy, handles, order)


def persist(
    attempt: Callable[[], T | native.Wait], deadline: Deadline, keeper: Keeper | None = None
) -> Steps[T]:
    """Repeat an attempt until it has an answer. Waiting for the lock alone needs no keeper."""
    while isinstance(outcome := attempt(), native.Wait):
        left = deadline.left(_LOCK_GRACE if outcome.for_lock else 0)
        if left <= 0:
            raise Expired
        in_ray = keeper.dozer(outcome) if keeper else None
        yield Nap(outcome, left, in_ray, deadline.keep_cpu_for())
    return outcome


def commit(lease: native.Lease, deadline: Deadline, order: int = 0) -> Steps[int]:
    # The message is written, so the lock gets its grace afresh.
    rest = Deadline(max(deadline.left(), 0))
    yield from persist(lambda: lease.commit(order), rest)
    return lease.order


def put_back(lease: native.Lease) -> None:
    """Return a lease's message to the queue, if it has one and the channel is still there."""
    with contextlib.suppress(Exception):
        while isinstance(wait := lease.put_back(), native.Wait):
            wait.sleep(SLICE)
    lease.free()
