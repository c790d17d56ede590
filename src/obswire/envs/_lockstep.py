"""Giving all workers a command at once, and joining their replies."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from obswire.envs import native
from obswire.envs._failures import error_in, infos_from, loads_from
from obswire.envs._group import WorkerGroup, deadline_after
from obswire.envs._layout import ObservationLayout
from obswire.envs._messages import CALL, RESET, SET, STEP, Info, Reply, dumps, portable, share_of
from obswire.envs._process import Worker


class Lockstep:
    """One command at a time. A new one makes the replies to the last one void.

    A pool or a collector has other commands under way too. It gets their replies through
    `on_other_reply`, and gives a replacement their work in `resend_others`.
    """

    def __init__(
        self,
        group: WorkerGroup,
        layout: ObservationLayout,
        on_other_reply: Callable[[Worker, Reply], None] = lambda worker, reply: None,
        resend_others: Callable[[Worker], None] = lambda worker: None,
    ) -> None:
        self._group, self._workers = group, group.workers
        self._on_other_reply, self._resend_others = on_other_reply, resend_others
        self._layout = layout
        self._serial, self._operation = 0, STEP
        self._argument: Any = None
        self._replies: dict[int, tuple[Any, bytes | None]] = {}  # by worker: results and Failure

    @functools.cached_property
    def _like(self) -> tuple[Any, ...]:
        return self._layout.zeros(self._group.size * self._group.width)

    def start_step(self, actions: Any) -> None:
        """`actions` is a checked batch."""
        self._start(STEP, actions)
        self._group.steps += self._group.size

    def start_reset(self, keywords: Mapping[int, Any], only_if_over: Iterable[int] = ()) -> None:
        """Reset the environments that have keywords."""
        unless_playing = set(only_if_over)
        resets = {env: (dumps(each), env in unless_playing) for env, each in keywords.items()}
        self._start(RESET, resets)

    def start_call(self, envs: Iterable[int], function: Callable[..., Any], *args: Any) -> None:
        """Have `function(env, *args)` called for each of these environments."""
        self._start(CALL, dict.fromkeys(envs, (dumps((function, args)),)))

    def apply(self, function: Callable[..., Any], columns: Sequence[Iterable[Any]]) -> list[Any]:
        """`function(env, *row)` for each environment, and its row of the columns."""
        if not callable(function):
            raise TypeError(f"`apply` takes a function, not a {type(function).__name__}.")
        size, listed = self._group.size, [list(column) for column in columns]
        for index, column in enumerate(listed):
            if len(column) != size:
                raise ValueError(
                    f"Column {index} has {len(column)} values for {size} environments. "
                    "The function was called for none of them."
                )
        if listed:
            rows = enumerate(zip(*listed, strict=True))
            self._start(CALL, {env: (dumps((function, row)),) for env, row in rows})
        else:
            self.start_call(range(size), function)
        return self.results(None)

    def set_attr(self, function: Callable[..., Any], name: str, values: Mapping[int, Any]) -> None:
        """Have `function(env, name, value)` called, and again in any replacement worker."""
        distinct = {id(value): value for value in values.values()}
        pickles = {key: dumps((function, (name, value))) for key, value in distinct.items()}
        self._start(SET, {env: (pickles[id(value)],) for env, value in values.items()})
        self.results(None)
        if self._group.restarts:
            for env, value in values.items():
                worker = self._group.worker_of[env]
                worker.settings[env - worker.envs.start, name] = pickles[id(value)]

    def wait_until_served(self) -> None:
        """So that a worker that cannot join fails the start, and no step pays for joining."""
        self._start(SET, {})
        self.results(None)

    def rows(self, timeout: float | None) -> tuple[list[Any], list[Info]]:
        """New columns that hold the results of a step or a reset, and the infos in row order."""
        columns, pickles = self._wait(timeout, has_rows=True)
        infos: list[Info] = []
        for index in sorted(pickles):
            infos += infos_from(self._workers[index].envs, pickles[index])
        return columns, infos

    def results(self, timeout: float | None) -> list[Any]:
        """The results of a call, in the order of the environments."""
        _, pickles = self._wait(timeout, has_rows=False)
        return [loads_from(w.envs, each) for w in self._workers for each in pickles[w.index]]

    def _start(self, operation: int, argument: Any) -> None:
        """Whatever can fail comes before any worker has the command."""
        group, serial = self._group, self._group.serial + 1
        shares = [(worker, self._share(worker, operation, argument)) for worker in group.unseated]
        # A replacement may need it later, when the caller has reused its actions.
        kept = native.snapshot(argument) if group.restarts and operation == STEP else argument
        if group.table is not None:
            group.table.post(serial, operation, argument)
        group.serial = self._serial = serial
        self._operation, self._replies = operation, {}
        self._argument = kept
        for worker, share in shares:
            worker.send((serial, operation, share))
            worker.owed += 1
        group.links.flush()

    def _share(self, worker: Worker, operation: int, argument: Any) -> Any:
        share = share_of(operation, argument, worker.envs, self._group.rows_of(worker))
        return portable(share)

    def _resend(self, worker: Worker) -> None:
        """A replacement at the table finds the command there."""
        if not worker.is_seated:
            share = self._share(worker, self._operation, self._argument)
            worker.send((self._serial, self._operation, share))
            worker.owed += 1
        self._resend_others(worker)

    def _late(self) -> list[Worker]:
        table = self._group.table
        silent = [worker for worker in self._workers if worker.index not in self._replies]
        return [
            worker
            for worker in silent
            if not (table and worker.is_seated and table.barrier.has_answer(worker.index))
        ]

    def _wait(self, timeout: float | None, *, has_rows: bool) -> tuple[list[Any], dict[int, Any]]:
        """The columns, and the pickled infos or results of each worker that has any."""
        group, table, replies = self._group, self._group.table, self._replies
        columns = native.empty_like(self._like) if has_rows else []
        pickles: dict[int, Any] = {}
        for until in group.waits(deadline_after(timeout), self._late, self._resend):
            expected = len(group.unseated)
            if table is not None:
                if not table.wait(until):
                    # A worker may be waiting for room for the reply to an earlier command.
                    self._receive(len(self._workers), 0, columns)
                    continue
                pickles, by_message = table.barrier.infos()
                expected += len(by_message)
            if len(replies) >= expected or self._receive(expected, until, columns):
                break
        if has_rows and table is not None:
            group.copy_table_rows(table, columns)
        for index in sorted(replies):
            results, failure = replies[index]
            if failure is not None:
                raise error_in(failure)
            if results is not None:
                pickles[index] = results
        return columns, pickles

    def _receive(self, count: int, until: float, columns: list[Any]) -> bool:
        """Whether this many messages have come by then. Their rows go into `columns`."""
        group = self._group
        while len(self._replies) < count:
            if (received := group.receive(until)) is None:
                return False
            worker, (_, serial, first, rows, results, failure, _) = received
            if serial != self._serial:
                self._on_other_reply(*received)
                continue
            self._replies[worker.index] = results, failure
            if rows is not None:
                native.place(columns, first * group.width, rows)
        return True
