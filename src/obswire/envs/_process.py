"""One worker as the caller sees it: its actor and its process, and the two ways to end them."""

import contextlib
import math
import time
from typing import Any

import psutil
import ray

from obswire.envs._failures import named
from obswire.envs._links import Send


class Worker:
    """A share of the environments, and the actor that has them now."""

    pid: int
    node_id: str
    send: Send

    def __init__(self, index: int, envs: range, options: dict[str, Any]) -> None:
        self.index, self.envs, self.options = index, envs, options
        self.id = -1  # of the actor, in its replies
        self.actor: Any = None
        self.calls: list[Any] = []  # the refs of the calls to this actor
        self.serving: Any = None  # the ref of the actor's loop, which is ready once that has ended
        self.is_seated = False  # at the step table; any other gets its commands by `send`
        self.owed = 0  # replies to those commands
        self.env_seconds = 0.0  # as its messages have told; the step table has the rest
        self.is_on_trial = False  # a replacement that has not yet replied
        self.has_results = False  # whether its environments have ever been reset
        self.settings: dict[tuple[int, str], Any] = {}  # the attributes to give a replacement
        self._process: psutil.Process | None = None  # if it is on this machine
        self._descendants: list[psutil.Process] = []

    def call(self, method: str, *args: Any, **options: Any) -> Any:
        self.calls.append(ref := getattr(self.actor, method).options(**options).remote(*args))
        return ref

    def find_process(self, pid: int, born: float) -> None:
        """The same pid is another process on another machine, or in another container."""
        self.pid, self._process = pid, None
        with contextlib.suppress(psutil.Error):
            if (process := psutil.Process(pid)).create_time() == born:
                self._process = process

    def is_alive(self) -> bool:
        return self.serving is not None and not ready([self.serving], 0)

    def is_running_here(self) -> bool:
        with contextlib.suppress(psutil.Error):
            process = self._process
            return bool(process and process.is_running() and process.status() != "zombie")
        return False

    def note_descendants(self) -> None:
        """They can be found only while it lives."""
        with contextlib.suppress(psutil.Error):
            if self._process is not None and self._process.is_running():
                self._descendants += self._process.children(recursive=True)

    def kill(self) -> None:
        """End the actor, and what it has started. Ray ends only direct children, only on Linux."""
        self.note_descendants()
        for ref in set(self.calls) - ready(self.calls, 0):
            ray.cancel(ref, recursive=False)  # or Ray prints that it will try the call again
        ray.kill(self.actor)
        for process in self._descendants:
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.calls, self._descendants = [], []

    def __repr__(self) -> str:
        return f"<worker for {named(self.envs)}>"


def exit_normally(workers: list[Worker], deadline: float) -> None:
    """Have workers end as a program does, with its exit handlers run and its files flushed."""
    for worker in workers:
        worker.note_descendants()
    exits = [worker.call("exit", max_task_retries=0) for worker in workers]
    ready(exits, deadline - time.monotonic())
    # Ray learns of an exit before Python has finished with it.
    while any(worker.is_running_here() for worker in workers) and time.monotonic() < deadline:
        time.sleep(0.005)


def ready(refs: list[Any], seconds: float) -> set[Any]:
    """The calls that have ended, once all have or the time has passed."""
    timeout = None if seconds == math.inf else max(seconds, 0)
    return set(ray.wait(refs, num_returns=len(refs), timeout=timeout)[0]) if refs else set()
