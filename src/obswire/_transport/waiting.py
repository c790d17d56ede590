"""Work that may have to wait, written once for both blocking and async callers.

Such work is a generator. It yields each thing that it must wait for, and is sent the result, or
has the exception thrown in. `run` and `run_async` do the waiting.
"""

import asyncio
import math
import time
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import ray

from obswire import _ray
from obswire._transport import native

T = TypeVar("T")

SLICE = 0.25  # the longest sleep: a process may die between queueing a message and saying so
DOZE = 1.5  # the longest in a call to the keeper, which costs far more to repeat
_GIVE_UP_CPU_AFTER = 0.05


class Expired(Exception):
    """A deadline passed. Callers turn this into `Full` or `Empty`."""


class Deadline:
    """When a user's timeout runs out."""

    def __init__(self, timeout: float | None) -> None:
        self.timeout = native.seconds_of(timeout)
        self._start = time.monotonic()

    def elapsed(self) -> float:
        return time.monotonic() - self._start

    def left(self, grace: float = 0.0) -> float:
        """Seconds to go, if the timeout were at least `grace`."""
        return max(self.timeout, grace) - self.elapsed()

    def keep_cpu_for(self) -> float:
        """Seconds before a task gives up its CPU. One that polls must give it up too."""
        return min(_GIVE_UP_CPU_AFTER, self.timeout / 2) - self.elapsed()


@dataclass(slots=True)
class Nap:
    """Sleep on an arena, for one slice at most of the `seconds` that are left."""

    wait: native.Wait
    seconds: float
    # Starts a Ray call that ends when the sleep would, for a task that should give up its CPU.
    in_ray: Callable[[], ray.ObjectRef] | None = None
    keep_cpu_for: float = 0.0
    slice: float = SLICE

    def block(self) -> None:
        if self.in_ray is None or self.wait.is_short or not _ray.holds_task_cpu():
            self.wait.sleep(min(self.seconds, self.slice))
        elif self.keep_cpu_for > 0:
            self.wait.sleep(min(self.seconds, self.keep_cpu_for))
        else:
            try:
                ray.get(self.in_ray(), timeout=min(self.seconds, DOZE) + 0.01)
            except ray.exceptions.GetTimeoutError:
                pass
            except ray.exceptions.RayError:  # the next attempt will soon find out why
                self.wait.sleep(min(self.seconds, self.slice))

    async def wait_async(self) -> None:
        # Coroutines that wait for the same thing share one sleeping thread.
        key = self.wait.key
        if (nap := _naps.get(key)) is None or nap.done():
            nap = _naps[key] = _threads.submit(self.wait.sleep, self.slice)
            nap.add_done_callback(lambda _: _naps.pop(key, None))
        await asyncio.wait([asyncio.wrap_future(nap)], timeout=min(self.seconds, self.slice))


@dataclass(slots=True)
class Call:
    """Get a Ray object. Raises `Expired` after `seconds`."""

    ref: ray.ObjectRef
    seconds: float = math.inf

    def block(self) -> Any:
        try:
            return ray.get(self.ref, timeout=self._timeout())
        except ray.exceptions.GetTimeoutError:
            raise Expired from None

    async def wait_async(self) -> Any:
        answer = asyncio.wrap_future(self.ref.future())
        answer.add_done_callback(lambda _: answer.cancelled() or answer.exception())
        await asyncio.wait([answer], timeout=self._timeout())
        if not answer.done():
            raise Expired
        return answer.result()

    def _timeout(self) -> float | None:
        return None if self.seconds > 1e9 else max(self.seconds, 0.001)


@dataclass(slots=True)
class Copy:
    """Copy `nbytes` by calling `work`, away from the event loop if that takes a while."""

    work: Callable[[], object]
    nbytes: int

    def block(self) -> Any:
        return self.work()

    async def wait_async(self) -> Any:
        if self.nbytes < 2**20:
            return self.work()
        done = asyncio.get_running_loop().run_in_executor(_threads, self.work)
        cancelled = None
        while not done.done():  # its memory must not be given back while the thread is in it
            try:
                await asyncio.wait([done])
            except asyncio.CancelledError as error:
                cancelled = error
        result = done.result()
        if cancelled:
            raise cancelled
        return result


Steps = Generator[Nap | Call | Copy, Any, T]

_threads = ThreadPoolExecutor(max_workers=1024, thread_name_prefix="obswire")
_naps: dict[object, Future[None]] = {}


def run(steps: Steps[T]) -> T:
    try:
        step = next(steps)
        while True:
            try:
                result = step.block()
            except BaseException as error:
                step = steps.throw(error)
            else:
                step = steps.send(result)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]


async def run_async(steps: Steps[T]) -> T:
    try:
        step = next(steps)
        while True:
            try:
                result = await step.wait_async()
            except BaseException as error:
                step = steps.throw(error)
            else:
                step = steps.send(result)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
