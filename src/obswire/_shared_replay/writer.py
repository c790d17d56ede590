"""Sending steps and priorities to the stores."""

import functools
import itertools
import secrets
import threading
import time
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np
import ray.cloudpickle
from numpy.typing import NDArray

from obswire._batch.lent import Lent
from obswire._errors import Broken, Closed, Full, ShapeError
from obswire._prefetching import acting_thread
from obswire._ray import unpickling
from obswire._replay.adding import Priorities, batch_rows
from obswire._replay.arrow import ArrowSteps
from obswire._replay.buffer import ReplayBuffer
from obswire._replay.schema import StepChecker, chunks_of
from obswire._replay.survey import Incoming
from obswire._shared_replay.client import Client, NotYet
from obswire._shared_replay.deadlock import PATIENCE, Caller
from obswire._shared_replay.limiter import LEASE
from obswire._shared_replay.messages import (
    COLUMNS,
    LIST,
    MARK,
    MESSAGE_BYTES,
    NO_MORE_STEPS,
    STEP,
    UPDATE,
    Mark,
    Message,
)
from obswire._shared_replay.outbox import Outbox
from obswire._shm import session
from obswire._shm.waiting import Deadline
from obswire._tree.arrays import describe, unwrap
from obswire._tree.tree import map_leaves

_NOT_ADDED = "No step was added within {:g} s, for want of {}."

Rows = slice | NDArray[np.int64]


class _Process:
    """What all handles to one replay share in this process, which is one writer.

    Attributes:
        credit: The steps that the limiter still allows, until `credit_ends`.
        sent, settled: A number for the last message, and for the last that has taken effect.
            They serve as marks, so no two writers have the same.
        refusals_seen: The last version of the refusals that had none left for this writer.
        highest: The highest priority that it has given, if there are several shards to tell.
        outboxes: For each shard, one if it is on another node, and otherwise None.
        sole_thread: The thread that made the replay, until another process can have a handle.
    """

    def __init__(self, nodes: tuple[str, ...]) -> None:
        self.id = secrets.randbits(62)
        here = session.current().node  # None is Ray Client, whose sends cannot be lost.
        self.outboxes = [
            None if here in (node, None) else Outbox(shard, self.id)
            for shard, node in enumerate(nodes)
        ]
        self.is_near = tuple(outbox is None for outbox in self.outboxes)
        self.highest: float | None = None
        self.sole_thread: int | None = None
        self.schema = StepChecker()
        self.credit, self.credit_ends, self.credit_lock = 0, 0.0, threading.Lock()
        self.numbers, self.sent, self.settled = itertools.count(secrets.randbits(62)), 0, 0
        self.turns = itertools.count(self.id)
        self.refusals_seen = self.refusals_fetched = 0


@functools.lru_cache(256)
def _process(replay_id: str, nodes: tuple[str, ...]) -> _Process:
    return _Process(nodes)


class Writer:
    def __init__(self, client: Client) -> None:
        self._client, self._parts = client, client.parts
        self._channels = [shard.steps for shard in self._parts.shards]
        self._is_limited = self._parts.rate.samples_per_insert is not None

    @functools.cached_property
    def _own(self) -> _Process:
        """Made at the first use, since a handle may be unpickled where Ray is not running."""
        return _process(self._parts.id, tuple(shard.node for shard in self._parts.shards))

    def set_alone(self, is_alone: bool) -> None:
        """Say whether this thread's handle is the only one."""
        self._own.sole_thread = threading.get_ident() if is_alone else None

    def caller(self, deadline: Deadline) -> Caller:
        own, thread = self._own, acting_thread()
        return Caller(own.id ^ thread, own.sole_thread == thread, deadline.timeout > PATIENCE)

    def new_number(self) -> int:
        """One that no other call to this replay has."""
        return next(self._own.numbers)

    def append(self, step: Any, priorities: Priorities, timeout: float | None) -> None:
        self.raise_refusal()
        if self._own.schema.fits(step, False) < 0:
            self._check(Incoming([step], "step"))
        shard = 0 if len(self._channels) == 1 else self._shards_of(STEP, step, 1)[0]
        if self._is_limited:
            timeout = self._spend_credit(1, timeout)
        self._send(shard, STEP, 1, step, priorities, timeout)

    def extend(self, steps: Any, priorities: Priorities, timeout: float | None) -> None:
        self.raise_refusal()
        deadline = Deadline(timeout)
        if isinstance(steps, ReplayBuffer) and priorities is None:
            is_prioritized = self._parts.options.alpha is not None
            for columns, own in chunks_of(steps):
                self._extend(COLUMNS, columns, own if is_prioritized else None, deadline)
            return
        is_columns = self._own.schema.fits(steps, True) >= 0
        if not is_columns:
            if self._own.schema.empty is None:  # The steps held decide how a list is read.
                self._agree(None)
            steps, is_columns = self._own.schema.read(steps)
        if is_columns:
            self._extend(COLUMNS, steps, priorities, deadline)
        elif isinstance(steps, ArrowSteps):
            for batches, own in steps.pieces(priorities):
                self._extend_by_batches(batches, own, deadline)
        elif not isinstance(steps, Iterable):
            raise TypeError(
                f"steps is {describe(steps)}: give arrays with a row for each step, or an iterable"
            )
        elif isinstance(steps, Collection) or priorities is not None:
            self._extend(LIST, [_value(step) for step in steps], priorities, deadline)
        else:
            for step in steps:
                self.append(_value(step), None, max(deadline.left(), 0))

    def update(self, ids: NDArray[np.int64], priorities: NDArray[np.float64]) -> None:
        self.raise_refusal()
        if (count := len(self._channels)) == 1:
            self._send(0, UPDATE, 0, ids, priorities, None)
            return
        for shard in range(count):
            if (own := ids % count == shard).any():
                self._send(shard, UPDATE, 0, ids[own] // count, priorities[own], None)

    def call_after_writes(
        self, deadline: Deadline, method: str, *args: Any, caller: Caller | None = None
    ) -> Any:
        """Have the coordinator serve a call once what this process has sent has taken effect.

        Raises:
            NotYet: The deadline has passed.
        """
        own = self._own
        sent = own.sent
        mark = None if sent == own.settled else Mark(sent, own.is_near)
        result = self._client.wait_for(
            deadline, method, lambda: args, caller, lambda: self._send_mark(mark, deadline)
        )
        own.settled = sent
        return result

    def flush(self, deadline: Deadline) -> None:
        own = self._own
        self._raise(self.call_after_writes(deadline, "refusal", own.id, own.refusals_fetched))

    def raise_refusal(self) -> None:
        """Raise what a store has refused of this process, if anything."""
        own, refusals = self._own, self._parts.refusals
        try:
            if refusals.version == own.refusals_seen:
                return
            version, writers = refusals.get()
        except Broken as error:
            self._client.raise_broken(error)
        if own.id in writers:
            self._raise(self._client.call(0, "refusal", own.id, own.refusals_fetched))
        own.refusals_seen = version

    def _raise(self, refusal: bytes | None) -> None:
        if refusal is not None:
            self._own.refusals_fetched += 1
            error = unpickling.loads(refusal)
            error.add_note(
                "A shard refused this from an earlier call of this process to the shared replay. "
                "The call that raises it has done nothing."
            )
            raise error

    def _check(self, steps: Incoming) -> int:
        """Count `steps`. If they need a wider schema, have the coordinator agree to it first."""
        while True:
            known = self._own.schema
            try:
                schema, count = known.widened(self._parts.options, steps)
            except ShapeError:
                if self._agree(None).version == known.version:  # Nor has anyone widened it.
                    raise
                continue
            if schema is known:
                return count
            self._agree(schema)

    def _agree(self, offer: StepChecker | None) -> StepChecker:
        """Adopt the coordinator's schema. That is `offer`, unless another writer's came first."""
        pickled = None if offer is None else (offer.version, ray.cloudpickle.dumps(offer.empty))
        version, empty = self._client.call(0, "schema", pickled)
        self._own.schema = StepChecker(unpickling.loads(empty), version)
        return self._own.schema

    def _extend_by_batches(
        self, batches: list[Any], priorities: Priorities, deadline: Deadline
    ) -> None:
        """Send none of `batches` unless all fit."""
        if len(batches) > 1:
            self._check(Incoming(batches, "steps", batched=True))
        for batch in batches:
            count = batch_rows(batch)
            own, priorities = (None, None) if priorities is None else np.split(priorities, [count])
            self._extend(COLUMNS, batch, own, deadline)
            deadline = Deadline(None)  # A timeout must not leave some of the steps added.

    def _extend(self, kind: int, steps: Any, priorities: Priorities, deadline: Deadline) -> None:
        schema = self._own.schema
        if kind == COLUMNS:
            count = schema.fits(steps, True)
            count = count if count >= 0 else self._check(Incoming([steps], "steps", batched=True))
        elif all(schema.fits(step, False) > 0 for step in steps):
            count = len(steps)
        else:
            count = self._check(Incoming(steps, "steps[{}]"))
        if priorities is not None and len(priorities) != count:
            raise ShapeError(
                f"there are {len(priorities):,} priorities for {count:,} steps: give one for each"
            )
        if count == 0:
            return
        pieces = list(self._pieces(kind, steps, count))
        timeout: float | None = max(deadline.left(), 0)
        if self._is_limited:
            timeout = self._spend_credit(count, timeout)
        for shard, rows in pieces:
            piece = steps if len(pieces) == 1 else _cut(kind, steps, rows)
            given = None if priorities is None else priorities[rows]
            size = len(range(count)[rows] if isinstance(rows, slice) else rows)
            self._send(shard, kind, size, piece, given, timeout)
            timeout = None  # A timeout must not leave some of the steps added.

    def _pieces(self, kind: int, steps: Any, count: int) -> Iterator[tuple[int, Rows]]:
        """The shard and the rows of each message."""
        size = max(1, MESSAGE_BYTES // max(1, self._own.schema.step_bytes))
        if len(self._channels) == 1:
            yield from ((0, slice(start, start + size)) for start in range(0, count, size))
            return
        shards = np.array(self._shards_of(kind, steps, count))
        for shard in range(len(self._channels)):
            rows = np.flatnonzero(shards == shard)
            yield from ((shard, rows[start : start + size]) for start in range(0, len(rows), size))

    def _shards_of(self, kind: int, steps: Any, count: int) -> list[int]:
        """An episode stays in one shard. Steps that name none are dealt in turn."""
        hashes = self._own.schema.episode_hashes
        if self._parts.options.order is None:
            numbers = list(itertools.islice(self._own.turns, count))
        elif kind == LIST:
            numbers = [hashes(step, False)[0] for step in steps]
        else:
            numbers = hashes(steps, kind == COLUMNS)
        return [number % len(self._channels) for number in numbers]

    def _spend_credit(self, count: int, timeout: float | None) -> float | None:
        """Wait until the limiter allows `count` steps, and return what is left of `timeout`."""
        own = self._own
        with own.credit_lock:
            if own.credit >= count and time.monotonic() < own.credit_ends:
                own.credit -= count
                return timeout

        def arguments() -> tuple[int, int, int]:
            with own.credit_lock:
                unused, own.credit = own.credit, 0
            return own.id, count, unused

        deadline = Deadline(timeout)
        try:
            granted = self._client.wait_for(deadline, "credit", arguments, self.caller(deadline))
        except NotYet as reason:
            raise Full(_NOT_ADDED.format(deadline.timeout, reason)) from None
        with own.credit_lock:
            own.credit += granted - count
            own.credit_ends = time.monotonic() + LEASE / 4
        return max(deadline.left(), 0)

    def _send(
        self,
        shard: int,
        kind: int,
        count: int,
        value: Any,
        priorities: Priorities,
        timeout: float | None,
    ) -> None:
        own = self._own
        message = kind, own.id, count, value, own.highest if priorities is None else priorities
        try:
            self._post(shard, message, timeout)
        except Closed as error:
            self._client.raise_if_dead(error)
            if kind != UPDATE:  # Learners go on for a while after the writers.
                raise Closed(NO_MORE_STEPS) from None
            if (outbox := own.outboxes[shard]) is None:
                self._client.call(shard, "update", value, priorities)
            else:
                outbox.send_after_close(self._client, message)
        except BaseException as error:
            with own.credit_lock:
                own.credit += count  # Or the limiter would go on expecting these steps.
            if isinstance(error, Full):
                reason = "room in the shard's queue"
                raise Full(_NOT_ADDED.format(timeout, reason)) from None
            raise
        own.sent = next(own.numbers)
        if priorities is not None and len(self._channels) > 1:
            own.highest = float(priorities.max(initial=own.highest or 0.0))

    def _post(self, shard: int, message: Message, timeout: float | None) -> None:
        if (outbox := self._own.outboxes[shard]) is not None:
            outbox.send(self._client, message, timeout)
            return
        try:
            self._channels[shard].send(message, timeout=timeout)
        except Broken as error:
            self._client.raise_broken(error)

    def _send_mark(self, mark: Mark | None, deadline: Deadline) -> Mark | None:
        if mark is None:
            return None
        own = self._own
        message = MARK, own.id, 0, mark.number, own.highest
        for shard, outbox in enumerate(own.outboxes):
            try:
                self._post(shard, message, max(deadline.left(), 0))
            except Full:
                raise NotYet("room in a shard's queue") from None
            except Closed:
                if outbox is not None:
                    outbox.send_after_close(self._client, message)
        return mark


def _value(step: Any) -> Any:
    return step.value if isinstance(step, Lent) else step


def _cut(kind: int, steps: Any, rows: Rows) -> Any:
    if kind == COLUMNS:
        return map_leaves(lambda leaf: None if leaf is None else unwrap(leaf)[rows], steps)
    return steps[rows] if isinstance(rows, slice) else [steps[row] for row in rows]
