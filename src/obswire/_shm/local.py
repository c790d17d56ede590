"""Sending and receiving in shared memory, however long it takes and wherever the channel moves."""

import contextlib
import secrets
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from obswire import _prefetching
from obswire._errors import Broken
from obswire._memory.native import Buffer, private_buffer
from obswire._shm import native
from obswire._shm.arena_provider import ArenaProvider, Leftover
from obswire._shm.messages import BlockSpec, Message, Received, stack_while_fit
from obswire._shm.port import Counts
from obswire._shm.sleeping import LOCK_GRACE, LockExpired, Sleep, retry
from obswire._shm.states import EndReason, Flag, Moved, Outcome
from obswire._shm.wait_queue import WaitQueue
from obswire._shm.waiting import SLICE, Copy, Deadline, Expired, Pause, Steps
from obswire._wire.native import MessageStacker

T = TypeVar("T")


class LocalPort:
    """A `Port` for a process that maps the arena."""

    def __init__(self, provider: ArenaProvider) -> None:
        self.provider = provider
        self._senders, self._receivers = WaitQueue(), WaitQueue()

    @property
    def arena(self) -> native.Arena:
        return self.provider.arena

    def on_arena(self, work: Callable[[native.Arena], Steps[T]], deadline: Deadline) -> Steps[T]:
        """Do `work`, and do it again in the next arena if this one is replaced meanwhile."""
        while True:
            arena = yield from self.provider.join(deadline)
            try:
                return (yield from work(arena))
            except (Moved, Broken) as error:
                if not self.provider.can_replace(arena, error):
                    raise

    def retry(self, attempt: Callable[[], T | native.Wait], deadline: Deadline) -> Steps[T]:
        return retry(attempt, deadline, self.provider.remote_sleeper())

    # ---- Sending ----

    def send(
        self, message: Message, deadline: Deadline, *, relayed: bool = False, order: int = 0
    ) -> Steps[int]:
        def work(arena: native.Arena) -> Steps[int]:
            lease = yield from self._written(arena, message, deadline, relayed)
            try:
                return (yield from commit(lease, deadline, order))
            finally:
                lease.free()

        return self.on_arena(work, deadline)

    def send_all(self, messages: Sequence[Message]) -> Steps[None]:
        unsent = list(messages)

        def work(arena: native.Arena) -> Steps[None]:
            # If the channel moved between two commits, the rest must follow whatever it takes.
            patience = 0 if len(unsent) == len(messages) else None
            leases: list[native.Lease] = []
            try:
                for message in unsent:
                    leases.append((yield from self._written(arena, message, Deadline(patience))))
                for lease in leases:
                    yield from commit(lease, Deadline(None))
                    del unsent[0]
            finally:
                for lease in leases:
                    lease.free()

        return self.on_arena(work, Deadline(None))

    def reserve(self, message: Message, deadline: Deadline) -> Steps[native.Lease | None]:
        """A block for the caller to write a message into; None if that would overflow."""

        def work(arena: native.Arena) -> Steps[native.Lease | None]:
            spec = yield from self._spec_for(arena, message, deadline)
            if native.overflow_size(spec.token):
                return None
            return (yield from self._acquire(arena, spec, message.pickled, deadline, False))

        return self.on_arena(work, deadline)

    def _written(
        self, arena: native.Arena, message: Message, deadline: Deadline, relayed: bool = False
    ) -> Steps[native.Lease]:
        """A block that holds the message or stands for it, and is ready to be queued."""
        spec = yield from self._spec_for(arena, message, deadline)
        lease = yield from self._acquire(arena, spec, message.pickled, deadline, relayed)
        try:
            yield from self._write(message, lease, deadline)
        except BaseException:
            lease.free()
            raise
        return lease

    def _spec_for(
        self, arena: native.Arena, message: Message, deadline: Deadline
    ) -> Steps[BlockSpec]:
        """The block that a message needs in this arena. Raises `Moved` if it had to grow."""
        while message.size > arena.max_message_size:
            stub = yield from self.provider.make_room(arena, message.size, deadline)
            arena.check()
            if stub is not None:
                return stub
            deadline.check()
            yield Pause(min(deadline.left(), SLICE))  # the store has no room for it yet
        return BlockSpec(message.size, secrets.randbits(62) + 1 if message.handles else 0)

    def _acquire(
        self, arena: native.Arena, spec: BlockSpec, pickled: bool, deadline: Deadline, relayed: bool
    ) -> Steps[native.Lease]:
        lease = native.Lease(arena)
        attempt = partial(lease.acquire, spec.size, spec.token, pickled, relayed)
        try:
            room = self._wait_for_room(arena, attempt, spec.size, deadline)
            yield from self._senders.in_turn(room, deadline)
        except BaseException:
            lease.free()
            raise
        return lease

    def _write(self, message: Message, lease: native.Lease, deadline: Deadline) -> Steps[None]:
        """The block comes first, since the keeper drops what it holds for a token that none has."""
        if message.handles:
            yield from self.provider.pin(lease.token, message.handles, deadline)
        if native.overflow_size(lease.token):
            yield from self.provider.upload(lease.token, message, deadline)
        else:
            yield Copy(partial(message.write, lease), message.size)

    def _wait_for_room(
        self,
        arena: native.Arena,
        attempt: Callable[[], Outcome | native.Wait],
        size: int,
        deadline: Deadline,
    ) -> Steps[None]:
        while True:
            try:
                if (yield from self.retry(attempt, deadline)) is Outcome.DONE:
                    return
            except Expired as error:
                # A channel that can still grow is not full, however short the timeout.
                if isinstance(error, LockExpired) or not arena.growth_would_help:
                    raise
            yield from self.provider.grow(arena, size, deadline)

    # ---- Receiving ----

    def receive(self, deadline: Deadline, *, to_copy: bool = False) -> Steps[Received]:
        """The message is lent if that cannot block senders, and is otherwise a copy."""

        def work(arena: native.Arena) -> Steps[Received]:
            taking = self._take(arena, to_copy, deadline)
            taken = yield from self._receivers.in_turn(taking, deadline)
            try:
                if isinstance(taken, native.Lease) and taken.crowded:
                    self.provider.on_crowded(arena)
                return (yield from self._claim(taken, deadline))
            except BaseException:
                self.put_back([taken])
                raise

        return self.on_arena(work, deadline)

    def receive_some(
        self, limit: int, deadline: Deadline, stacker: MessageStacker
    ) -> Steps[list[Received]]:
        def work(arena: native.Arena) -> Steps[list[Received]]:
            unfit: list[native.Lease] = []
            is_prefetching = _prefetching.consumer.get() is not None
            attempt = partial(native.take_into, arena, stacker, unfit, is_prefetching)
            if stacker.count and deadline.left() > 0:
                native.let_gather(arena, limit)
            try:
                if isinstance((yield Copy(attempt, arena.queued_bytes)), native.Wait):
                    yield from self._receivers.in_turn(self.retry(attempt, deadline), deadline)
                return (yield from self._claim_all(unfit))
            except BaseException:
                self.put_back(unfit)
                raise

        if not self.provider.leftovers:
            return (yield from self.on_arena(work, deadline))
        return stack_while_fit([(yield from self.receive(deadline, to_copy=True))], stacker)

    def receive_all(self, count: int) -> Steps[list[Received]]:
        def work(arena: native.Arena) -> Steps[list[Received]]:
            if Counts._make(arena.counts()).queued < count:
                raise Expired
            taken: list[Leftover] = []
            try:
                for _ in range(count):
                    taken.append((yield from self._take(arena, True, Deadline(0))))
                return (yield from self._claim_all(taken))
            except BaseException:
                self.put_back(taken)
                raise

        return self.on_arena(work, Deadline(None))

    def _take(self, arena: native.Arena, to_copy: bool, deadline: Deadline) -> Steps[Leftover]:
        lease = native.Lease(arena)

        def attempt() -> Leftover | native.Wait:
            with contextlib.suppress(IndexError):
                return self.provider.leftovers.pop(0)
            outcome = lease.take(to_copy)
            return outcome if isinstance(outcome, native.Wait) else lease

        return self.retry(attempt, deadline)

    def _claim(self, taken: Leftover, deadline: Deadline) -> Steps[Received]:
        """A message that was taken, with its handles, in memory that may be kept."""
        if isinstance(taken, Received):
            return taken
        message = yield from self.completed(taken, taken.token, deadline)
        message.order = taken.order
        if message.buffer is taken and not taken.lendable:
            copy = message.buffer = private_buffer(taken.size)
            if taken.crowded:  # the receiver keeps its batches, so this memory is new
                yield Copy(copy.prefault, taken.size)
            yield Copy(partial(copy.fill, taken), taken.size)
        return message

    def completed(self, block: Buffer, token: int, deadline: Deadline) -> Steps[Received]:
        """The message of a block that we have taken, with what the keeper holds for it."""
        if (message := (yield from self._fetch(block, token, deadline))) is None:
            raise Broken(EndReason.KEEPER_GONE)
        return message

    def _fetch(self, block: Buffer, token: int, deadline: Deadline) -> Steps[Received | None]:
        """None if the keeper no longer has what the token names."""
        handles = (yield from self.provider.pinned(token, deadline)) if token else None
        if not native.overflow_size(token):
            return Received(block, handles) if handles or not token else None
        body = yield from self.provider.download(token, deadline)
        return None if body is None else Received(body, handles)

    def _claim_all(self, taken: Sequence[Leftover]) -> Steps[list[Received]]:
        received = []
        for each in taken:
            received.append((yield from self._claim(each, Deadline(0))))
        return received

    def put_back(self, taken: Sequence[Leftover]) -> None:
        """Return messages to the queue. Those that it cannot take wait for this process."""
        leftovers = self.provider.leftovers
        for each in reversed(taken):
            with contextlib.suppress(Broken):
                if leftovers or not self._requeue(each):
                    leftovers.insert(0, each)

    def unreceive(self, messages: Sequence[Received]) -> None:
        self.put_back([m.buffer if isinstance(m.buffer, native.Lease) else m for m in messages])

    def _requeue(self, taken: Leftover) -> bool:
        if isinstance(taken, native.Lease):
            with contextlib.suppress(Moved):
                return _insist(taken.put_back)
        # The keeper lets go of a message's handles with its block, so a copy could not have them.
        if taken.token if isinstance(taken, native.Lease) else taken.handles:
            return False
        with contextlib.suppress(Moved):
            buffer = taken if isinstance(taken, native.Lease) else taken.buffer
            return _insist(partial(self.arena.requeue, buffer))
        return False

    def newest(
        self, newer_than: int, deadline: Deadline, *, relayed: bool = False
    ) -> Steps[Received]:
        def work(arena: native.Arena) -> Steps[Received]:
            while True:
                # Waiting and copying are apart, so that an event loop can do each its own way.
                yield from self.retry(partial(arena.watch, newer_than), deadline)
                copying = partial(arena.copy_newest, newer_than, relayed)
                found = yield Copy(copying, arena.queued_bytes)
                if isinstance(found, tuple):
                    copy, order, token = found
                    if (message := (yield from self._fetch(copy, token, deadline))) is not None:
                        message.order = order
                        return message
                deadline.check(LOCK_GRACE)  # it was replaced while we read it

        return self.on_arena(work, deadline)

    def share_newest(self, newer_than: int, deadline: Deadline) -> Steps[Received]:
        def work(arena: native.Arena) -> Steps[Received | None]:
            lease = native.Lease(arena)
            try:
                if (
                    yield from self.retry(partial(lease.pin, newer_than), deadline)
                ) is Outcome.DONE:
                    return (yield from self._claim(lease, deadline))
            except BaseException:
                lease.free()
                raise
            return None

        shared = yield from self.on_arena(work, deadline)
        return shared or (yield from self.newest(newer_than, deadline))

    # ---- Looking ----

    def watch(self) -> Steps[Sleep | None]:
        def work(arena: native.Arena) -> Steps[Sleep | None]:
            yield from ()
            if self.provider.leftovers or not isinstance(wait := arena.watch(0), native.Wait):
                return None
            return Sleep(wait, SLICE, self.provider.remote_sleeper())

        return self.on_arena(work, Deadline(None))

    def wait_for_newer(self, order: int, deadline: Deadline) -> Steps[Outcome]:
        """Wait until a message whose order is above `order` is queued."""
        return self.on_arena(
            lambda arena: self.retry(partial(arena.watch, order), deadline), deadline
        )

    def counts(self) -> Steps[Counts]:
        def work(arena: native.Arena) -> Steps[Counts]:
            yield from ()
            return Counts._make(arena.counts())

        return self.on_arena(work, Deadline(None))

    def failure(self) -> Steps[bytes]:
        def work(arena: native.Arena) -> Steps[bytes]:
            return (yield from self.provider.failure()) if Flag.FAILED in arena.flags else b""

        return self.on_arena(work, Deadline(None))


def commit(lease: native.Lease, deadline: Deadline, order: int = 0) -> Steps[int]:
    """Queue a block that has been written. Writing took time, so the lock's grace starts anew."""
    outcome = yield from retry(partial(lease.commit, order), Deadline(max(deadline.left(), 0)))
    return 0 if outcome is Outcome.STALE else lease.order


def _insist(attempt: Callable[[], Outcome | native.Wait]) -> bool:
    """Wait for the lock here and now, as cleaning up after an exception must."""
    while isinstance(outcome := attempt(), native.Wait):
        outcome.sleep(SLICE)
    return outcome is Outcome.DONE
