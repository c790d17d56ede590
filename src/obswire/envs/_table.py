"""The step table: how the workers on the caller's node take a command together, and answer it.

It is one object in Ray's store, with a row for each environment, as in PufferLib and EnvPool. The
caller writes the actions and rings once. Workers write their results in place, and the last one to
finish rings back. So the caller's work is a few copies, however many workers there are.

The table has room for one command, and for some infos from each worker. A command that is larger,
or that comes while an earlier one is unfinished, goes on a `Latest`. A reply that is anything more
than rows and small infos is a message, as from a worker on another node.
"""

import os
import secrets
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import ray

import obswire as ow
from obswire._memory import admission
from obswire._memory.machine import usable_cpus
from obswire._ray import unpickling
from obswire.envs import native
from obswire.envs._idle_threads import move_away_from, teams_to_wait_in
from obswire.envs._layout import ObservationLayout
from obswire.envs._links import LONGEST_POLL, destroy
from obswire.envs._messages import STEP, Command, Reply, dumps, share_of

_BYTES_PER_ROW = 1024  # for its action, and again for its infos
_LEAST_COMMAND_BYTES = 64 * 1024
_ALIGNMENT = 64
_LAST_SERIALS = (2**63, 2**63 + 1)  # odd and even commands ring different bells
_LONGEST_SLEEP = 1.0  # seconds, after which a worker looks whether it has been dismissed


@dataclass(frozen=True)
class TableShape:
    """All that a process needs to find its way in a table's memory."""

    name: int
    workers: int
    rows: int

    def parts(self, layout: ObservationLayout) -> list[int]:
        """The bytes of the barrier, and of each column. A list of objects takes none."""
        sizes = [self.rows * getattr(column, "nbytes", 0) for column in layout.zeros(1)]
        sizes.insert(0, native.Barrier.size_for(*self._barrier_sizes()))
        return [-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes]

    def open(
        self, memory: Any, layout: ObservationLayout, *, is_new: bool
    ) -> tuple[native.Barrier, tuple[Any, ...]]:
        words, *parts = np.split(native.writable(memory), np.cumsum(self.parts(layout)))
        columns = tuple(
            np.ndarray((self.rows, *row.shape[1:]), row.dtype, part)
            if isinstance(row, np.ndarray)
            else [None] * self.rows
            for row, part in zip(layout.zeros(1), parts, strict=False)
        )
        return native.Barrier(words, *self._barrier_sizes(), self.name, is_new), columns

    def _barrier_sizes(self) -> tuple[int, int, int]:
        command_bytes = max(self.rows * _BYTES_PER_ROW, _LEAST_COMMAND_BYTES)
        return self.workers, command_bytes, -(-self.rows // self.workers) * _BYTES_PER_ROW


class StepTable:
    """The caller's end. It has a place for every worker; those of far workers are vacant."""

    def __init__(self, layout: ObservationLayout, workers: int, rows: int, seated: int) -> None:
        self._shape = TableShape(secrets.randbits(62), workers, rows)
        size = sum(self._shape.parts(layout))
        self._ref, memory = admission.allocate(_ledger_name(self._shape), size)
        self.barrier, self.columns = self._shape.open(memory, layout, is_new=True)
        self._board = ow.Latest()
        self._backlog: dict[int, bytes] = {}  # what is on the board, by serial number
        self._polls = seated <= usable_cpus()
        self._teams, self._pid = teams_to_wait_in(), os.getpid()

    def seat(
        self, index: int, worker_id: int, envs: range, replies: ow.Channel, finished: int
    ) -> "Seat":
        """The end for a worker, whose first command is the one after `finished`."""
        self.barrier.seat(index, worker_id, finished)
        shared = self._shape, self._ref, self._board, replies
        return Seat(worker_id, index, envs, *shared, self._polls)

    def post(self, serial: int, operation: int, argument: Any) -> None:
        """Start all workers on a command. If this raises, none has it."""
        if os.getpid() != self._pid:  # or its parent would take these results for its own
            raise RuntimeError("A forked process cannot use the environments of its parent.")
        barrier = self.barrier
        if operation != STEP or not barrier.hold(serial, argument):
            pickled = dumps((operation, argument))
            if not barrier.hold(serial, pickled):
                done = min(map(barrier.finished, range(self._shape.workers)))
                backlog = {n: each for n, each in self._backlog.items() if n > done}
                self._board.publish(backlog := backlog | {serial: pickled})
                self._backlog = backlog
        barrier.post(serial)

    def wait(self, until: float) -> bool:
        """Whether all have finished the newest command by then. It may give up early."""
        poll = LONGEST_POLL if self._polls else 0
        team = next(self._teams, ())  # a second Ctrl-C can end that generator
        return self.barrier.wait_for_all(poll, max(until - time.monotonic(), 0), *team)

    def destroy(self) -> None:
        for index in range(self._shape.workers):
            self.barrier.dismiss(index)
        for serial in _LAST_SERIALS:  # a worker that is polling sees nothing but a new command
            self.barrier.post(serial)
        destroy([self._board])


@dataclass
class Seat:
    """A worker's end. Its commands end when it is dismissed."""

    id: int
    index: int
    envs: range
    shape: TableShape
    memory: ray.ObjectRef
    board: ow.Latest
    replies: ow.Channel
    polls: bool

    def columns(self, layout: ObservationLayout, rows: slice) -> tuple[Any, ...]:
        """Where this worker is to write its results."""
        memory = unpickling.get(self.memory)
        admission.record_mapping(_ledger_name(self.shape), memory)
        self._barrier, columns = self.shape.open(memory, layout, is_new=False)
        self._rows, self._has_objects = rows, layout.has_objects
        return tuple(column[rows] for column in columns)

    def send(self, reply: Reply) -> None:
        _, serial, _, columns, infos, failure, seconds = reply
        is_plain = columns is not None and failure is None and not self._has_objects
        # The caller listens for a message only once all have finished, so that comes first.
        if not self._barrier.finish(
            self.index, serial, seconds, infos or b"" if is_plain else None
        ):
            self.replies.send(reply)

    def __iter__(self) -> Iterator[Command]:
        barrier, rows = self._barrier, self._rows
        serial, poll = barrier.finished(self.index) + 1, 0.0
        while True:
            has_command = barrier.wait_for_command(serial, poll, _LONGEST_SLEEP)
            if not barrier.is_seated(self.index, self.id):
                return
            if not has_command:
                poll = 0.0
                continue
            if self.polls and not barrier.claim_cpu(serial):
                move_away_from(barrier.claimed_cpus(serial))
            start = time.perf_counter()
            command = barrier.read(serial, rows.start, rows.stop - rows.start)
            if type(command) is np.ndarray:
                yield serial, STEP, command
            else:
                yield serial, *self._own_share(command or self.board.get()[1][serial])
            serial, took = serial + 1, time.perf_counter() - start
            poll = min(took, LONGEST_POLL) if self.polls else 0.0

    def _own_share(self, pickled: bytes) -> tuple[int, Any]:
        try:
            operation, argument = unpickling.loads(pickled)
        except Exception:  # only actions can fail to load; the step tries again, and reports it
            return STEP, pickled
        # Rows that are chosen by a list are copied, so they are writable, as on the usual path.
        rows = list(range(self._rows.start, self._rows.stop))
        return operation, share_of(operation, argument, self.envs, rows)


def _ledger_name(shape: TableShape) -> str:
    return f"step-table-{shape.name:016x}"
