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

import psutil
import ray
from gymnasium.vector import AutoresetMode

import obswire as ow
from obswire import _ray
from obswire._ray import unpickling
from obswire.envs import native
from obswire.envs._failures import WaitTimeout, WorkerDied, error_in, named
from obswire.envs._layout import Layout
from obswire.envs._links import Links, Send
from obswire.envs._messages import Reply, dumps
from obswire.envs._placement import checked_count, worker_options
from obswire.envs._recipe import EnvFn, Surroundings, pickled_env_fns
from obswire.envs._worker import Assignment, Description, EnvWorker

CHECK_INTERVAL = 0.25  # between looks for dead workers; a channel is slower with a shorter timeout
STEP_GRACE = 5.0  # for a step that nobody waits for any more, before its worker counts as stuck
CLOSE_GRACE = 10.0  # for closing environments that the program did not close

_Actor = ray.remote(EnvWorker)
_open_groups: set["WorkerGroup"] = set()


class Worker:
    """A share of the environments, and the actor that has them now."""

    pid: int
    node_id: str
    send: Send

    def __init__(self, index: int, envs: range, options: dict[str, Any]) -> None:
        self.index, self.envs, self.options = index, envs, options
        self.id = -1  # of the actor, in its replies
        self.actor: Any = None
        self.process: psutil.Process | None = None  # if it is on this machine
        self.serving: Any = None  # the ref of the actor's loop, which is ready once that has ended
        self.owed = 0  # replies
        self.is_on_trial = False  # a replacement that has not yet replied
        self.settings: dict[tuple[int, str], Any] = {}  # the attributes to give a replacement

    def is_alive(self) -> bool:
        return self.serving is not None and not ray.wait([self.serving], timeout=0)[0]

    def kill(self) -> None:
        """End the actor, and what it has started. Ray ends only direct children, only on Linux."""
        descendants = []
        with contextlib.suppress(psutil.Error):
            if self.process is not None and self.process.is_running():
                descendants = self.process.children(recursive=True)
        ray.kill(self.actor)
        for process in descendants:
            with contextlib.suppress(psutil.Error):
                process.kill()

    def __repr__(self) -> str:
        return f"<worker for {named(self.envs)}>"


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
        self._env_fns, self._surroundings = pickled_env_fns(env_fns), Surroundings.here()
        self.size, self.restarts, self.serial = len(env_fns), restart, 0
        _ray.ensure_started()
        most = min(self.size, most_workers or self.size)
        options = worker_options(count, most, actor_options or {})
        bounds = [-(-index * self.size // len(options)) for index in range(len(options) + 1)]
        self.workers = [
            Worker(index, range(*bounds[index : index + 2]), each)
            for index, each in enumerate(options)
        ]
        self.worker_of = [worker for worker in self.workers for _ in worker.envs]
        self._by_id: dict[int, Worker] = {}
        self._ids, self._pid, self._closing = itertools.count(), os.getpid(), threading.RLock()
        self._last_columns: tuple[Any, ...] | None = None
        self.links = Links(len(self.workers))
        _close_all_on_leaving()
        _open_groups.add(self)
        weakref.finalize(owner, self._close_in_background).atexit = False
        with self.closing_on_error():
            self.descriptions = self._start(self.workers)
        self.width = len(self.descriptions[0].observation_spaces[0])  # rows for each environment

    @property
    def is_closed(self) -> bool:
        return self not in _open_groups

    def serve(self, layout: Layout, mode: AutoresetMode) -> None:
        self._layout, self._mode = layout, mode
        for worker in self.workers:
            self._serve(worker)
        if self.restarts:
            self._last_columns = layout.zeros(self.size * self.width)

    def receive(self, deadline: float, resend: Callable[[Worker], None]) -> tuple[Worker, Reply]:
        """The next reply. Meanwhile, `resend` gives any replacement the work that it inherits."""
        while True:
            left = deadline - time.monotonic()
            reply = self.links.receive(CHECK_INTERVAL if left > CHECK_INTERVAL else max(left, 0))
            if reply is None:
                self.check(resend)
                if left <= CHECK_INTERVAL:
                    late = ", ".join(named(each.envs) for each in self.workers if each.owed)
                    raise WaitTimeout(f"The wait has timed out, with no answer from {late}.")
            elif (worker := self._by_id.get(reply[0])) is not None:
                worker.owed -= 1
                worker.is_on_trial = False
                if self._last_columns is not None and reply[3] is not None:
                    native.place(self._last_columns, reply[2] * self.width, reply[3])
                return worker, reply

    def check(self, resend: Callable[[Worker], None]) -> None:
        """Replace the workers that have died, or raise `WorkerDied`."""
        ended = _ready([worker.serving for worker in self.workers], 0)
        dead = [worker for worker in self.workers if worker.serving in ended]
        for worker in dead:
            if not self.restarts or worker.is_on_trial:  # or it might be replaced for ever
                worker.is_on_trial = False
                _result(worker, worker.serving)
                raise WorkerDied(f"The worker for {named(worker.envs)} has lost its channels.")
        for worker in dead:
            self._by_id.pop(worker.id, None)
            self.links.disconnect(worker.id)
            worker.send = lambda command: None  # if it does not start, the next wait tries again
            worker.kill()
        self._start(dead)
        for worker in dead:
            self._serve(worker)
            worker.is_on_trial = True
            resend(worker)
        self.links.flush()

    def _start(self, workers: list[Worker]) -> list[Description]:
        making = {}
        for worker in workers:
            worker.actor = _Actor.options(**worker.options).remote(worker.envs)
            env_fns = self._env_fns[worker.envs.start : worker.envs.stop]
            making[worker.actor.make.remote(self._surroundings, env_fns)] = worker
        descriptions = []
        for ref, worker in making.items():
            worker.pid, born, worker.node_id, description, failure = _result(worker, ref)
            worker.process = _process(worker.pid, born)
            if failure is not None:
                raise error_in(failure)
            descriptions.append(unpickling.loads(description))
        return descriptions

    def _serve(self, worker: Worker) -> None:
        worker.id, worker.owed = next(self._ids), 0
        self._by_id[worker.id] = worker
        worker.send, end = self.links.connect(worker.id, worker.node_id)
        rows = slice(worker.envs.start * self.width, worker.envs.stop * self.width)
        last = self._last_columns and tuple(column[rows] for column in self._last_columns)
        settings = [(index, call) for (index, _), call in worker.settings.items()]
        assignment = Assignment(self._layout, self._mode, self.width, last, settings)
        worker.serving = worker.actor.serve.remote(end, dumps(assignment))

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
            started = [worker for worker in self.workers if worker.actor is not None]
            try:
                stuck = self._stuck(min(deadline, deadline_after(STEP_GRACE)))
                for worker in started if timeout == 0 else stuck:
                    worker.kill()
                self.links.destroy()
                closings = [worker.actor.close.remote() for worker in started]
                closed = _ready(closings, deadline - time.monotonic())
                failures = [_unless_dead(ref) for ref in closings if ref in closed]
            finally:
                for worker in started:
                    worker.kill()
                    worker.actor = worker.serving = None
                _open_groups.discard(self)
        for failure in filter(None, failures):
            raise error_in(failure)

    def _stuck(self, deadline: float) -> list[Worker]:
        """Wait for the replies that are owed, and return the workers that have not given them."""
        while owing := [worker for worker in self.workers if worker.owed > 0 and worker.is_alive()]:
            if time.monotonic() >= deadline:
                break
            try:
                reply = self.links.receive(0.05)
            except ow.Broken:
                break
            if reply is not None and reply[0] in self._by_id:
                self._by_id[reply[0]].owed -= 1
        return owing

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


def _ready(refs: list[Any], seconds: float) -> set[Any]:
    """The calls that have ended, once all have or the time has passed."""
    timeout = None if seconds == math.inf else max(seconds, 0)
    return set(ray.wait(refs, num_returns=len(refs), timeout=timeout)[0]) if refs else set()


def _result(worker: Worker, ref: Any) -> Any:
    try:
        return unpickling.get(ref)
    except ray.exceptions.RayError as error:
        raise WorkerDied(f"The worker for {named(worker.envs)} has died: {error}") from error


def _process(pid: int, born: float) -> psutil.Process | None:
    """The same pid is another process on another machine, or in another container."""
    with contextlib.suppress(psutil.Error):
        if (process := psutil.Process(pid)).create_time() == born:
            return process
    return None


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
