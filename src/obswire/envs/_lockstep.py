"""Giving all workers a command at once, and joining their replies."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from obswire.envs import _actions, native
from obswire.envs._failures import error_in, loads_from
from obswire.envs._group import WorkerGroup, deadline_after
from obswire.envs._layout import ObservationLayout
from obswire.envs._messages import CALL, RESET, SET, STEP, Info, dumps, shared_dumps
from obswire.envs._process import Worker


class Lockstep:
    """One command at a time. A new one makes the replies to the last one void."""

    def __init__(self, group: WorkerGroup, layout: ObservationLayout) -> None:
        self._group, self._workers, width = group, group.workers, group.width
        self._rows = [slice(w.envs.start * width, w.envs.stop * width) for w in self._workers]
        self._like = layout.zeros(group.size * width)
        self._operation = STEP
        self._arguments: list[Any] = []  # for each worker; None once it has replied

    def start_step(self, actions: Any) -> None:
        """`actions` is a checked batch."""
        self._start(STEP, [_actions.select(actions, rows) for rows in self._rows])

    def start_reset(self, keywords: Mapping[int, Any], only_if_over: Iterable[int] = ()) -> None:
        """Reset the environments that have keywords."""
        unless_playing = set(only_if_over)
        resets = {env: (dumps(each), env in unless_playing) for env, each in keywords.items()}
        self._start(RESET, self._by_worker(resets))

    def start_call(self, envs: Iterable[int], function: Callable[..., Any], *args: Any) -> None:
        """Have `function(env, *args)` called for each of these environments."""
        self._start(CALL, self._by_worker(dict.fromkeys(envs, (shared_dumps((function, args)),))))

    def set_attr(self, function: Callable[..., Any], name: str, values: Mapping[int, Any]) -> None:
        """Have `function(env, name, value)` called, and again in any replacement worker."""
        distinct = {id(value): value for value in values.values()}
        pickles = {key: shared_dumps((function, (name, value))) for key, value in distinct.items()}
        calls = self._by_worker({env: (pickles[id(value)],) for env, value in values.items()})
        self._start(SET, list(calls))
        self.results(None)
        if self._group.restarts:
            for worker, own in zip(self._workers, calls, strict=True):
                worker.settings |= {(index, name): call for index, call in own}

    def rows(self, timeout: float | None) -> tuple[list[Any], list[Info]]:
        """New columns that hold the results of a step or a reset, and the infos in row order."""
        columns = native.empty_like(self._like)
        infos: list[Info] = []
        for index, pickled in enumerate(self._wait(columns, timeout)):
            if pickled is not None:
                infos += loads_from(self._workers[index].envs, pickled)
        return columns, infos

    def results(self, timeout: float | None) -> list[Any]:
        """The results of a call, in the order of the environments."""
        by_worker = zip(self._workers, self._wait(None, timeout), strict=True)
        return [loads_from(worker.envs, each) for worker, results in by_worker for each in results]

    def _by_worker(self, items: Mapping[int, tuple[Any, ...]]) -> list[Any]:
        return [
            [(index, *items[env]) for index, env in enumerate(worker.envs) if env in items]
            for worker in self._workers
        ]

    def _start(self, operation: int, arguments: list[Any]) -> None:
        group = self._group
        serial = group.serial = group.serial + 1
        self._operation, self._arguments = operation, arguments
        for worker in self._workers:
            worker.send((serial, operation, arguments[worker.index]))
            worker.owed += 1
        group.links.flush()

    def _resend(self, worker: Worker) -> None:
        if (argument := self._arguments[worker.index]) is not None:
            worker.send((self._group.serial, self._operation, argument))
            worker.owed += 1

    def _wait(self, columns: list[Any] | None, timeout: float | None) -> list[Any]:
        """Each worker's rows are copied as they come, while the others are still stepping."""
        group, arguments, deadline = self._group, self._arguments, deadline_after(timeout)
        waiting = len(arguments)
        results: list[Any] = [None] * waiting
        failures = []
        while waiting:
            worker, (_, serial, first, parts, result, failure) = group.receive(
                deadline, self._resend
            )
            if serial == group.serial:
                waiting -= 1
                arguments[worker.index], results[worker.index] = None, result
                if failure is not None:
                    failures.append((first, failure))
                elif columns is not None:
                    native.place(columns, first * group.width, parts)
            del parts
        if failures:
            raise error_in(min(failures)[1])
        return results
