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

from obswire._errors import Broken, Closed, Full, ShapeError
from obswire._ray import unpickling
from obswire._replay.adding import Priorities
from obswire._replay.buffer import ReplayBuffer
from obswire._replay.schema import Schema, chunks_of
from obswire._replay.survey import Incoming
from obswire._shared_replay.client import Client, NotYet
from obswire._shared_replay.limiter import LEASE
from obswire._shared_replay.messages import COLUMNS, LIST, MARK, NO_MORE_STEPS, STEP, UPDATE
from obswire._transport.waiting import Deadline
from obswire._values.arrays import describe, unwrap
from obswire._values.lent import Lent
from obswire._values.tree import map_leaves

_MESSAGE_BYTES = 2**21  # A larger `extend` goes in pieces.
_NOT_ADDED = "No step was added within {:g} s, for want of {}."

Rows = slice | NDArray[np.int64]


class _Process:
    """What all handles to one replay share in this process, which is one writer.

    Attributes:
        credit: The steps that the limiter still allows, until `credit_ends`.
        sent, settled: A number for the last message, and for the last that has taken effect.
            They serve as marks, so no two writers have the same.
        refusals_seen: The last version of the refusals that had none left for this writer.
    """

    def __init__(self) -> None:
        self.id = secrets.randbits(62)
        self.schema = Schema()
        self.credit, self.credit_ends, self.credit_lock = 0, 0.0, threading.Lock()
        self.numbers, self.sent, self.settled = itertools.count(secrets.randbits(62)), 0, 0
        self.turns = itertools.count(self.id)
        self.refusals_seen = 0


@functools.lru_cache(256)
def _process(replay_id: str) -> _Process:
    return _Process()


class Writer:
    def __init__(self, client: Client) -> None:
        self._client, self._parts = client, client.parts
        self._own = _process(self._parts.id)
        self._channels = [shard.steps for shard in self._parts.shards]
        self._is_limited = self._parts.rate.samples_per_insert is not None

    def append(self, step: Any, priorities: Priorities, timeout: float | None) -> None:
        self.raise_refusal()
        if self._own.schema.fits(step, False) < 0:
            self._check(Incoming([step], "step"))
        shard = 0 if len(self._channels) == 1 else self._shards_of(STEP, step, 1)[0]
        if self._is_limited:
            timeout = self._spend_credit(1, timeout)
        self._send(shard, (STEP, self._own.id, 1, step, priorities), timeout)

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
            self._update(0, ids, priorities)
            return
        for shard in range(count):
            if (own := ids % count == shard).any():
                self._update(shard, ids[own] // count, priorities[own])

    def call_after_writes(self, deadline: Deadline, method: str, *args: Any) -> Any:
        """Have the coordinator serve a call once what this process has sent has taken effect.

        Raises:
            NotYet: The deadline has passed.
        """
        own = self._own
        sent = own.sent
        mark = None if sent == own.settled else sent
        result = self._client.wait_for(
            deadline, method, lambda: args, lambda: self._send_mark(mark, deadline)
        )
        own.settled = sent
        return result

    def flush(self, deadline: Deadline) -> None:
        self.call_after_writes(deadline, "raise_refusal", self._own.id)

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
            self._client.call(0, "raise_refusal", own.id)
        own.refusals_seen = version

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

    def _agree(self, offer: Schema | None) -> Schema:
        """Adopt the coordinator's schema. That is `offer`, unless another writer's came first."""
        pickled = None if offer is None else (offer.version, ray.cloudpickle.dumps(offer.empty))
        version, empty = self._client.call(0, "schema", pickled)
        self._own.schema = Schema(unpickling.loads(empty), version)
        return self._own.schema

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
            self._send(shard, (kind, self._own.id, size, piece, given), timeout)
            timeout = None  # A timeout must not leave some of the steps added.

    def _pieces(self, kind: int, steps: Any, count: int) -> Iterator[tuple[int, Rows]]:
        """The shard and the rows of each message."""
        size = max(1, _MESSAGE_BYTES // max(1, self._own.schema.step_bytes))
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
            granted = self._client.wait_for(deadline, "credit", arguments)
        except NotYet as reason:
            raise Full(_NOT_ADDED.format(deadline.timeout, reason)) from None
        with own.credit_lock:
            own.credit += granted - count
            own.credit_ends = time.monotonic() + LEASE / 4
        return max(deadline.left(), 0)

    def _send(self, shard: int, message: tuple[Any, ...], timeout: float | None) -> None:
        try:
            self._channels[shard].send(message, timeout=timeout)
        except Closed as error:
            self._client.raise_if_dead(error)
            raise Closed(NO_MORE_STEPS) from None
        except Broken as error:
            self._client.raise_broken(error)
        except BaseException as error:
            with self._own.credit_lock:
                self._own.credit += message[2]  # Or the limiter would go on expecting these steps.
            if isinstance(error, Full):
                reason = "room in the store's queue"
                raise Full(_NOT_ADDED.format(timeout, reason)) from None
            raise
        self._own.sent = next(self._own.numbers)

    def _update(self, shard: int, ids: NDArray[np.int64], priorities: Priorities) -> None:
        try:
            self._send(shard, (UPDATE, self._own.id, 0, ids, priorities), None)
        except Closed:  # Learners go on for a while after the writers.
            self._client.call(shard, "update", ids, priorities)

    def _send_mark(self, mark: int | None, deadline: Deadline) -> int | None:
        for channel in self._channels if mark is not None else ():
            try:
                channel.send((MARK, self._own.id, 0, mark, None), timeout=max(deadline.left(), 0))
            except Full:
                raise NotYet("room in a store's queue") from None
            except (Closed, Broken):
                pass  # The coordinator knows when a closed channel is empty.
        return mark


def _value(step: Any) -> Any:
    return step.value if isinstance(step, Lent) else step


def _cut(kind: int, steps: Any, rows: Rows) -> Any:
    if kind == COLUMNS:
        return map_leaves(lambda leaf: None if leaf is None else unwrap(leaf)[rows], steps)
    return steps[rows] if isinstance(rows, slice) else [steps[row] for row in rows]
