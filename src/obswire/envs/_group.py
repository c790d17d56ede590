"""The caller's group of workers: starting them, hearing from them, replacing and ending them."""

import atexit
import contextlib
import functools
import itertools
import math
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ray
from gymnasium.error import ClosedEnvironmentError
from gymnasium.vector import AutoresetMode

import obswire as ow
from obswire import _ray
from obswire._ray import unpickling
from obswire.envs import native
from obswire.envs._collecting import Job
from obswire.envs._failures import Failure, WaitTimeout, WorkerDied, error_in, loads_from, named
from obswire.envs._layout import REWARDS, ObservationLayout
from obswire.envs._links import WorkerEnd, WorkerLinks, destroy
from obswire.envs._messages import UNFINISHED, Reply, dumps
from obswire.envs._placement import checked_count, starts_here, worker_options
from obswire.envs._process import Worker, exit_normally, ready
from obswire.envs._recipe import EnvFn, pickled_env_fns
from obswire.envs._stats import EnvStats, WorkerStats
from obswire.envs._surroundings import Surroundings
from obswire.envs._table import Seat, StepTable
from obswire.envs._worker import Assignment, Description, EnvWorker

CHECK_INTERVAL = 0.25  # between looks for dead workers; a channel is slower with a shorter timeout
STEP_GRACE = 5.0  # for a step that nobody waits for any more, before its worker counts as stuck
EXIT_GRACE = 5.0  # for a worker's threads and exit handlers, once its environments are closed
CLOSE_GRACE = 10.0  # for closing environments that the program did not close

_Actor = ray.remote(EnvWorker)
_open_groups: set["WorkerGroup"] = set()


class WorkerGroup:
    """Workers that have made their environments, and will obey commands after `serve`.

    It closes when `owner` is collected, and before this process leaves Ray.
    """

    def __init__(
        self,
        owner: object,
        env_fns: Sequence[EnvFn],
        *,
        num_workers: int | None,
        actor_options: dict[str, Any] | None,
        restart: bool,
        most_workers: int | None = None,
    ) -> None:
        if not env_fns:
            raise ValueError("env_fns is empty. Give a function for each environment.")
        count = None if num_workers is None else checked_count("num_workers", num_workers)
        self._env_fns, given = pickled_env_fns(env_fns), actor_options or {}
        self.size, self.restarts, self.serial = len(env_fns), restart, 0
        self.steps = self._replacements = 0
        _ray.ensure_started(lean=True)
        most = min(self.size, most_workers or self.size)
        self._surroundings = Surroundings(given.get("runtime_env") or {})
        options = [
            each | {"runtime_env": self._surroundings.runtime_env(starts_here(each))}
            for each in worker_options(count, most, given)
        ]
        bounds = [-(-index * self.size // len(options)) for index in range(len(options) + 1)]
        self.workers = [
            Worker(index, range(*bounds[index : index + 2]), each)
            for index, each in enumerate(options)
        ]
        self.worker_of = [worker for worker in self.workers for _ in worker.envs]
        self._by_id: dict[int, Worker] = {}
        self._ids, self._pid, self._closing = itertools.count(), os.getpid(), threading.RLock()
        self.turns = native.Turns()  # of the threads that call the owner
        self.table: StepTable | None = None
        self.latests: list[ow.Latest] = []  # that workers read as they work, and that end with them
        self.unseated = self.workers  # those that are not at the table
        self.is_closed = False  # true from the moment that closing begins
        self._began = self._ended = time.monotonic()
        self._last_columns: tuple[Any, ...] | None = None
        making = self._launch(self.workers)  # first, so that they start beside the channels' keeper
        self.links = WorkerLinks(len(self.workers))
        _close_all_on_leaving()
        _open_groups.add(self)
        weakref.finalize(owner, self._close_in_background).atexit = False
        with self.closing_on_error():
            self.descriptions = self._descriptions(making)
        self.width = len(self.descriptions[0].observation_spaces[0])  # rows for each environment
        self.has_agents = self.descriptions[0].is_parallel

    def serve(
        self,
        layout: ObservationLayout,
        mode: AutoresetMode,
        *,
        in_lockstep: bool,
        job: Job | None = None,
    ) -> None:
        """In lockstep, the workers on this node share a step table, if the store has room."""
        self._layout, self._mode, self._has_objects = layout, mode, layout.has_objects
        self._job = job
        near = sum(self.links.is_near(worker.node_id) for worker in self.workers)
        if in_lockstep and near:
            with contextlib.suppress(ow.CapacityError):
                self.table = StepTable(layout, len(self.workers), self.size * self.width, near)
        self._serve(self.workers)
        if self.restarts:
            self._last_columns = layout.zeros(self.size * self.width)
        self._began = time.monotonic()

    def rows_of(self, worker: Worker) -> slice:
        return slice(worker.envs.start * self.width, worker.envs.stop * self.width)

    def stats(self) -> EnvStats:
        table = self.table
        times = [
            worker.env_seconds + (table.barrier.seconds(worker.index) if table else 0)
            for worker in self.workers
        ]
        workers = tuple(
            WorkerStats(worker.envs, worker.node_id, seconds, seconds / (sum(times) or 1))
            for worker, seconds in zip(self.workers, times, strict=True)
        )
        seconds = (self._ended if self.is_closed else time.monotonic()) - self._began
        return EnvStats(
            self.steps, seconds, sum(times), self.turns.seconds, self._replacements, workers
        )

    # ---- Waiting for results ----

    def waits(
        self, deadline: float, late: Callable[[], list[Worker]], resend: Callable[[Worker], None]
    ) -> Iterator[float]:
        """The times to wait until. Between them, the workers that are `late` get a `check`."""
        until = min(deadline_after(CHECK_INTERVAL), deadline)
        while True:
            yield until
            self.turns.allow_interrupt()
            if time.monotonic() >= until:
                self.check(late(), resend)
                if until == deadline:
                    names = ", ".join(named(worker.envs) for worker in late())
                    raise WaitTimeout(f"The wait has timed out, with no answer from {names}.")
                until = min(deadline_after(CHECK_INTERVAL), deadline)

    def receive(self, until: float) -> tuple[Worker, Reply] | None:
        """The next reply that is a message, if one comes by then."""
        while (reply := self.links.receive(max(until - time.monotonic(), 0))) is not None:
            if (worker := self._by_id.get(reply[0])) is not None:
                worker.owed -= reply[2] != UNFINISHED
                worker.env_seconds += reply[6]
                worker.is_on_trial = False
                if self._has_objects and reply[3] is not None:
                    reply = self._with_objects(reply)
                if self._last_columns is not None and reply[3] is not None:
                    worker.has_results = True
                    native.place(self._last_columns, reply[2] * self.width, reply[3])
                return worker, reply
        return None

    def copy_table_rows(self, table: StepTable, columns: list[Any]) -> None:
        """Once the workers at the table have finished a step or a reset: take their rows."""
        for start, stop in self._seated_rows:
            native.copy_arrays(columns, table.columns, start, stop)
            if self._last_columns is not None:
                native.copy_arrays(self._last_columns, table.columns, start, stop)
        while self._unproven:
            worker = self._unproven.pop()
            worker.has_results, worker.is_on_trial = True, False

    def _with_objects(self, reply: Reply) -> Reply:
        """A reply with its columns of objects unpickled, or else with that failure."""
        worker, serial, first, columns, infos, failure, seconds = reply
        try:
            columns = tuple(unpickling.loads(c) if type(c) is bytes else c for c in columns)
        except Exception as error:
            envs = range(first, first + len(columns[REWARDS]) // self.width)
            columns, failure = None, failure or Failure.pickled(envs, error)
        return worker, serial, first, columns, infos, failure, seconds

    # ---- Starting and replacing ----

    def check(self, workers: list[Worker], resend: Callable[[Worker], None]) -> None:
        """Ask again for lost replies, and replace those that are dead or raise `WorkerDied`.

        `resend` gives a replacement the work that it inherits.
        """
        if self.is_closed:
            raise ClosedEnvironmentError("The environments were closed during this call.")
        ended = ready([worker.serving for worker in workers], 0)
        dead = [worker for worker in workers if worker.serving in ended]
        for worker in dead:
            if not self.restarts or worker.is_on_trial:  # or it might be replaced for ever
                worker.is_on_trial = False
                _result(worker, worker.serving)
                raise WorkerDied(f"The worker for {named(worker.envs)} has lost its channels.")
        for worker in dead:
            self.disconnect(worker)  # if no other starts, the next wait tries again
            worker.kill()
        if dead:
            self._descriptions(self._launch(dead))
            self._serve(dead)
        for worker in dead:
            self._replacements += 1
            worker.is_on_trial = True
            resend(worker)
        self.links.remind(worker.id for worker in self.unseated if worker.owed > 0)

    def disconnect(self, worker: Worker) -> None:
        self._by_id.pop(worker.id, None)
        self.links.disconnect(worker.id)
        worker.send = lambda command: None
        if self.table is not None:
            self.table.barrier.dismiss(worker.index)

    def _launch(self, workers: list[Worker]) -> dict[Any, Worker]:
        """Have them all start and make their environments, side by side."""
        making = {}
        for worker in workers:
            worker.actor = _Actor.options(**worker.options).remote(worker.envs)
            env_fns = self._env_fns[worker.envs.start : worker.envs.stop]
            making[worker.call("make", self._surroundings, env_fns)] = worker
        return making

    def _descriptions(self, making: dict[Any, Worker]) -> list[Description]:
        descriptions = []
        for ref, worker in making.items():
            pid, born, worker.node_id, description, failure = _result(worker, ref)
            worker.find_process(pid, born)
            if failure is not None:
                raise error_in(failure)
            descriptions.append(loads_from(worker.envs, description))
        return descriptions

    def _serve(self, workers: list[Worker]) -> None:
        for worker in workers:
            rows = self.rows_of(worker)
            last = self._last_columns and tuple(column[rows] for column in self._last_columns)
            settings = [(index, call) for (index, _), call in worker.settings.items()]
            assignment = Assignment(
                self._layout, self._mode, self.width, last, worker.has_results, settings
            )
            worker.serving = worker.call(
                "serve", self._connect(worker), dumps(assignment), self._job
            )
        self.unseated = [worker for worker in self.workers if not worker.is_seated]
        # The workers at the table whose rows have not been taken yet, and the runs of all its rows.
        self._unproven = [worker for worker in self.workers if worker.is_seated]
        self._seated_rows = [
            (self.rows_of(run[0]).start, self.rows_of(run[-1]).stop)
            for is_seated, neighbours in itertools.groupby(self.workers, lambda w: w.is_seated)
            if is_seated and (run := list(neighbours))
        ]

    def _connect(self, worker: Worker) -> Seat | WorkerEnd:
        """A replacement at the table begins with the newest command, which is the one it owes."""
        worker.id, worker.owed = next(self._ids), 0
        self._by_id[worker.id] = worker
        table = self.table
        worker.is_seated = table is not None and self.links.is_near(worker.node_id)
        if table is not None and worker.is_seated:
            finished = max(self.serial - 1, 0)
            return table.seat(worker.index, worker.id, worker.envs, self.links.replies, finished)
        if table is not None:
            table.barrier.vacate(worker.index)
        worker.send, end = self.links.connect(worker.id, worker.node_id)
        return end

    # ---- Ending ----

    def close(self, timeout: float | None = None) -> None:
        """Close the environments and end the workers, by force once `timeout` has passed.

        Raises the first exception of an environment's `close`, when all has been done.
        """
        deadline = deadline_after(timeout)
        if self._pid != os.getpid():  # a forked child has no say
            return
        with self._closing:
            if self.is_closed:
                return
            self.is_closed, self._ended = True, time.monotonic()
            started = [worker for worker in self.workers if worker.actor is not None]
            try:
                # A thread that is waiting for a step sees that at its next check, and leaves.
                if self.turns.lock.acquire(timeout=4 * CHECK_INTERVAL):
                    self.turns.lock.release()
                destroy(self.latests)  # which cuts a rollout short
                stuck = self._stuck(min(deadline, deadline_after(STEP_GRACE)))
                killed = started if timeout == 0 else stuck
                for worker in killed:
                    worker.kill()
                self._leave_table()
                self.links.destroy()
                closings = {each.call("close"): each for each in started if each not in killed}
                closed = ready(list(closings), deadline - time.monotonic())
                failures = [_unless_dead(ref) for ref in closings if ref in closed]
                exit_deadline = min(deadline, deadline_after(EXIT_GRACE))
                exit_normally([closings[ref] for ref in closed], exit_deadline)
            finally:
                for worker in started:
                    worker.kill()
                    worker.actor = worker.serving = None
                _open_groups.discard(self)
        for failure in filter(None, failures):
            raise error_in(failure)

    def _stuck(self, deadline: float) -> list[Worker]:
        """Wait for the replies that are owed, and return the workers that have not given them."""
        while owing := [each for each in self.workers if self._is_busy(each) and each.is_alive()]:
            if time.monotonic() >= deadline:
                break
            try:
                if (reply := self.links.receive(0.02)) is None:
                    self.links.remind(worker.id for worker in owing)
            except ow.Broken:
                break
            if reply is not None and reply[0] in self._by_id:
                self._by_id[reply[0]].owed -= reply[2] != UNFINISHED
        return owing

    def _is_busy(self, worker: Worker) -> bool:
        if self.table is not None and worker.is_seated:
            return self.table.barrier.finished(worker.index) < self.serial
        return worker.owed > 0

    def _leave_table(self) -> None:
        if (table := self.table) is not None:
            for worker in self.workers:
                worker.env_seconds += table.barrier.seconds(worker.index)
            self.table = None
            table.destroy()

    def close_quietly(self, timeout: float = CLOSE_GRACE) -> None:
        with contextlib.suppress(Exception):
            self.close(timeout)

    @contextlib.contextmanager
    def closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close_quietly(STEP_GRACE)
            raise

    def _close_in_background(self) -> None:
        """A collection can happen anywhere, even under a lock that closing needs."""
        if not self.is_closed and self._pid == os.getpid():
            threading.Thread(target=self.close_quietly, name="obswire-envs", daemon=True).start()


def deadline_after(timeout: float | None) -> float:
    return math.inf if timeout is None else time.monotonic() + timeout


def _result(worker: Worker, ref: Any) -> Any:
    try:
        return unpickling.get(ref)
    except ray.exceptions.RayError as error:
        raise WorkerDied(f"The worker for {named(worker.envs)} has died: {error}") from error


def _unless_dead(ref: Any) -> Any:
    with contextlib.suppress(ray.exceptions.RayError):
        return unpickling.get(ref)


@functools.cache
def _close_all_on_leaving() -> None:
    """Called after a channel was made, so this runs before Ray and the channels shut down."""

    def close_all() -> None:
        for group in list(_open_groups):
            group.close_quietly()

    atexit.register(close_all)
    _ray.before_disconnect(close_all)
