"""The actor that holds some of the environments."""

import contextlib
import gc
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import gymnasium
import psutil
import ray
from gymnasium.vector import AutoresetMode

import obswire as ow
from obswire._ray import unpickling
from obswire.envs import _actions, native
from obswire.envs._collecting import Job, RolloutWorker
from obswire.envs._failures import Failure
from obswire.envs._layout import ObservationLayout
from obswire.envs._links import WorkerEnd
from obswire.envs._messages import (
    CALL,
    COLLECT,
    NO_ROWS,
    RESET,
    SET,
    STEP,
    STEP_EACH,
    dumps,
    packed_infos,
)
from obswire.envs._steppers import ParallelStepper, Stepper, is_parallel_env
from obswire.envs._surroundings import Surroundings
from obswire.envs._table import Seat

# A worker's pid, start time and node, and its pickled Description or Failure.
Made = tuple[int, float, str, bytes | None, bytes | None]


@dataclass
class Description:
    """What a worker tells of its environments. Neighbours whose spaces are equal share them."""

    observation_spaces: list[list[Any]]  # for each row of each environment
    action_spaces: list[list[Any]]
    metadata: dict[str, Any]
    render_mode: str | None
    is_parallel: bool


@dataclass
class Assignment:
    """How a worker is to step. One that replaces another also gets what that left behind."""

    layout: ObservationLayout
    mode: AutoresetMode
    width: int  # rows for each environment
    last_columns: tuple[Any, ...] | None
    has_results: bool  # whether those columns are from a reset or a step
    settings: list[tuple[int, Any]]  # as the argument of a CALL


class EnvWorker:
    """Ray repeats a call whose connection broke, so each method acts only once."""

    def __init__(self, envs: range) -> None:
        self._range = envs
        self._envs: list[Any] = []
        self._failure: bytes | None = None  # the first since the last reply
        self._made: Made | None = None
        self._has_served = False

    def make(self, surroundings: Surroundings, env_fns: list[bytes]) -> Made:
        """Make the environments."""
        if self._made is None:
            surroundings.adopt()
            description = None
            try:
                for env_fn in env_fns:
                    self._envs.append(self._checked(unpickling.loads(env_fn)()))
                description = dumps(_describe(self._envs))
            except Exception as error:
                self._fail(min(len(self._envs), len(env_fns) - 1), error)
            process, node = psutil.Process(), ray.get_runtime_context().get_node_id()
            self._made = process.pid, process.create_time(), node, description, self._failure
        return self._made

    def serve(self, end: WorkerEnd | Seat, pickled_assignment: bytes, job: Job | None) -> None:
        """Obey commands until they end. Only a collector's workers have a `job`."""
        if self._has_served:
            return
        self._has_served, self._id, self._send = True, end.id, end.send
        self._take_up(end, assignment := unpickling.loads(pickled_assignment))
        if job is not None and isinstance(end, WorkerEnd):
            rollouts = RolloutWorker(job, assignment.layout, self._envs, self._range, end)
        with contextlib.suppress(ow.Broken, ow.Closed):
            for serial, operation, argument in end:
                self._began = time.perf_counter()
                if operation == STEP:
                    self._step_all(serial, argument)
                elif operation == STEP_EACH:
                    self._step_each(serial, *argument)
                elif operation == COLLECT:
                    rollouts.collect(serial, _loaded(argument))
                elif operation in (CALL, SET):
                    call = self._call_when_reset if operation == CALL else self._call
                    results = [self._guarded(call, *each) for each in _loaded(argument)]
                    self._reply(serial, None, None, results, self._seconds())
                else:
                    self._reset(serial, _loaded(argument), together=operation == RESET)
        del self._send, self._table, self._stepper  # they pin the step table
        self.close()  # a caller that was killed cannot ask for it

    def close(self) -> bytes | None:
        """Close each environment. Returns the first Failure."""
        if self._envs:
            envs, self._envs, self._failure = self._envs, [], None
            for index, env in enumerate(envs):
                self._guarded(lambda _, env: env.close(), index, env)
            sys.stdout.flush()
        return self._failure

    def exit(self) -> None:
        """End the process. Environments are freed first, while what they started is running."""
        vars(self).clear()
        gc.collect()
        ray.actor.exit_actor()

    def _checked(self, env: Any) -> Any:
        if hasattr(env, "agent_iter") and not isinstance(env, gymnasium.Env):
            raise TypeError("This is an AEC environment. Use PettingZoo's `parallel_env()`.")
        if not (hasattr(env, "step") and hasattr(env, "observation_space")):
            raise TypeError(f"Its function returned a {type(env).__name__}, not an environment.")
        inner = getattr(env, "unwrapped", env)
        if any(getattr(other, "unwrapped", other) is inner for other in self._envs):
            raise ValueError(
                "Its function returned the same object as an earlier one. Make a new environment "
                "each time, or give each a process with `num_workers=len(env_fns)`."
            )
        return env

    def _take_up(self, end: WorkerEnd | Seat, assignment: Assignment) -> None:
        width = self._width = assignment.width
        self._has_objects = assignment.layout.has_objects
        rows = slice(self._range.start * width, self._range.stop * width)
        columns = end.columns(assignment.layout, rows)
        table = native.StepResults(assignment.layout, rows.start, columns)
        kind = ParallelStepper if is_parallel_env(self._envs[0]) else Stepper
        self._table, self._stepper = (
            table,
            kind(self._envs, table, assignment.layout, assignment.mode),
        )
        if assignment.last_columns is not None:
            native.place(table.columns, 0, assignment.last_columns)
            self._stepper.resume(assignment.has_results)
        for setting in assignment.settings:
            self._guarded(self._call, *setting)

    def _step_all(self, serial: int, batch: Any) -> None:
        try:
            actions = _actions.singles(_loaded(batch))
        except Exception as error:
            self._fail(0, error)
        else:
            self._stepper.step_all(actions, self._fail)
        self._reply_with_rows(serial, self._range, self._table.columns)

    def _step_each(self, serial: int, indices: Any, batch: Any) -> None:
        actions: Iterator[Any] | None = None

        def step(index: int) -> None:
            nonlocal actions  # they are loaded here, so that a failure is each environment's
            actions = actions or iter(_actions.singles(_loaded(batch)))
            self._stepper.step(index, [next(actions) for _ in range(self._width)])

        for index in indices.tolist():
            self._guarded(step, index)
            self._reply_for_one(serial, index)

    def _reset(self, serial: int, resets: list[tuple[int, Any, bool]], *, together: bool) -> None:
        def reset(index: int, keywords: Any, only_if_over: bool) -> None:
            self._stepper.reset(index, unpickling.loads(keywords), only_if_over)

        for each in resets:
            self._guarded(reset, *each)
            if not together:
                self._reply_for_one(serial, each[0])
        if together:
            self._reply_with_rows(serial, self._range, self._table.columns)

    def _call_when_reset(self, index: int, pickled_call: Any) -> bytes:
        self._stepper.prepare_for_call(index)
        return self._call(index, pickled_call)

    def _call(self, index: int, pickled_call: Any) -> bytes:
        function, args = unpickling.loads(pickled_call)
        return dumps(function(self._envs[index], *args))

    def _guarded(self, work: Callable[..., Any], index: int, *args: Any) -> Any:
        try:
            return work(index, *args)
        except Exception as error:
            return self._fail(index, error)

    def _fail(self, index: int, error: Exception) -> None:
        self._failure = self._failure or Failure.pickled(self._range[index : index + 1], error)

    def _reply_for_one(self, serial: int, index: int) -> None:
        rows = slice(index * self._width, (index + 1) * self._width)
        columns = tuple([column[rows] for column in self._table.columns])
        self._reply_with_rows(serial, self._range[index : index + 1], columns)

    def _reply_with_rows(self, serial: int, envs: range, columns: tuple[Any, ...]) -> None:
        seconds, pickled_infos = self._seconds(), None
        if infos := self._table.infos:
            self._table.infos = []
            try:
                pickled_infos = packed_infos(infos)
            except Exception:  # find out whose it is
                for info in infos:
                    index = info[0] // self._width - self._range[0]
                    self._guarded(lambda _, info: dumps(info), index, info)
        self._reply(serial, envs, columns, pickled_infos, seconds)

    def _seconds(self) -> float:
        return time.perf_counter() - self._began

    def _reply(
        self, serial: int, envs: range | None, columns: Any, results: Any, seconds: float
    ) -> None:
        """`envs` are those that `columns` has the rows of."""
        failure, self._failure = self._failure, None
        first = NO_ROWS if envs is None else envs.start
        try:
            if self._has_objects and columns is not None:
                columns = tuple([dumps(each) if type(each) is list else each for each in columns])
            self._send((self._id, serial, first, columns, results, failure, seconds))
        except (ow.Broken, ow.Closed):
            raise
        except Exception as error:
            failure = Failure.pickled(envs or self._range, error)
            self._send((self._id, serial, first, None, None, failure, seconds))
        self._began = time.perf_counter()


def _loaded(argument: Any) -> Any:
    return unpickling.loads(argument) if type(argument) is bytes else argument


def _describe(envs: list[Any]) -> Description:
    def spaces(kind: str) -> list[list[Any]]:
        listed: list[list[Any]] = []
        for env in envs:
            found = getattr(env, kind)
            rows = list(map(found, env.possible_agents)) if is_parallel_env(env) else [found]
            listed.append(listed[-1] if listed and listed[-1] == rows else rows)
        return listed

    return Description(
        spaces("observation_space"),
        spaces("action_space"),
        dict(getattr(envs[0], "metadata", {})),
        getattr(envs[0], "render_mode", None),
        is_parallel_env(envs[0]),
    )
