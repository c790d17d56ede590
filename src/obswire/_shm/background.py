"""Work that no caller waits for. Each piece has an owner, which ends it and hears of its errors."""

import asyncio
import logging
import threading
import time
import warnings
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, ParamSpec, Protocol, TypeVar

from obswire._errors import Broken
from obswire._shm.waiting import Steps, run_async, threads

T = TypeVar("T")
P = ParamSpec("P")

log = logging.getLogger("obswire")

_TEND_EVERY = 0.2


class Tended(Protocol):
    def tend(self) -> bool:
        """Look after something briefly, and return whether to be called again."""


class Watcher:
    """The one thread of a process that works on a timer, since a killed process signals nothing."""

    def __init__(self) -> None:
        self._tended: set[Tended] = set()
        self._failing: set[Tended] = set()  # whose last error has been logged
        self._lock = threading.Lock()  # guards `_tended` and `_is_running`
        self._round = threading.RLock()  # held while anything is being tended
        self._is_running = self._is_stopped = False

    def watch(self, item: Tended) -> None:
        """Keep `item`, and tend it five times a second for as long as it asks."""
        with self._lock:
            self._tended.add(item)
            if not self._is_running:
                self._is_running = True
                threading.Thread(target=self._run, name="obswire-watch", daemon=True).start()

    def stop(self) -> None:
        """Once this returns, nothing is being tended, and nothing will be."""
        with self._round, self._lock:
            self._is_stopped = True
            self._tended.clear()

    def _run(self) -> None:
        while self._is_needed():
            time.sleep(_TEND_EVERY)
            with self._round:
                self._tend_all()

    def _is_needed(self) -> bool:
        with self._lock:
            self._is_running = bool(self._tended) and not self._is_stopped
            return self._is_running

    def _tend_all(self) -> None:
        with self._lock:
            items, self._tended = self._tended, set()
        staying = {item for item in items if not self._is_stopped and self._tend(item)}
        with self._lock:
            self._tended |= staying

    def _tend(self, item: Tended) -> bool:
        try:
            is_staying = item.tend()
        except Exception:
            if item not in self._failing:
                log.exception("Could not tend %r. It will be tried again.", item)
            self._failing.add(item)
            return True
        self._failing.discard(item)
        return is_staying


class Tasks:
    """The coroutines that work for one object, and end with it."""

    def __init__(self, on_error: Callable[[Exception], None]) -> None:
        """`on_error` does not hear of `Broken`, which only says that the object is ending."""
        self._on_error = on_error
        self._running: set[asyncio.Task[Any]] = set()
        self._is_cancelled = False

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._report)
        if self._is_cancelled:
            task.cancel()
        return task

    def cancel(self) -> None:
        self._is_cancelled = True
        for task in self._running:
            task.cancel()

    def _report(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        error = None if task.cancelled() else task.exception()
        if isinstance(error, Exception) and not isinstance(error, Broken):
            self._on_error(error)


def report_while_running(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """An exception handler for an actor's loop, which Ray stops at exit with its tasks pending."""
    if loop.is_running():
        loop.default_exception_handler(context)
    else:
        warnings.filterwarnings("ignore", "coroutine .* was never awaited", RuntimeWarning)


async def in_thread(work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """As `asyncio.to_thread`, whose few threads a handful of waiting channels would use up."""
    return await asyncio.wrap_future(threads.submit(work, *args, **kwargs))


def run_in_background(steps: Steps[T]) -> Future[T]:
    """Run work in a thread of its own, which no caller can cancel and which delays no exit."""
    future: Future[T] = Future()

    def work() -> None:
        # An event loop, since Ray logs a warning if any thread of an async actor calls `ray.get`.
        try:
            future.set_result(asyncio.run(run_async(steps)))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, name="obswire-background", daemon=True).start()
    return future
