"""Work that may have to wait, written once for both blocking and async callers.

Such work is a generator. It yields a step for each thing that it must wait for, and is then sent
the step's result, or has the step's exception thrown in. `run` and `run_async` do the waiting.
"""

import asyncio
import concurrent.futures
import math
import time
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

import ray

from obswire._prefetching import raise_if_abandoned
from obswire._ray import unpickling
from obswire._shm import native

T = TypeVar("T")

# No sleep lasts longer, since a process may die between queueing a message and ringing the bell.
SLICE = 0.25
# A copy of this size takes long enough to be kept out of the event loop.
LONG_COPY = 2**20

threads = ThreadPoolExecutor(max_workers=1024, thread_name_prefix="obswire")


class Expired(Exception):
    """A deadline passed. Callers turn this into `Full` or `Empty`."""


class Deadline:
    """When a user's timeout runs out."""

    def __init__(self, timeout: float | None, name: str = "timeout") -> None:
        self.timeout = native.seconds_of(timeout, name)
        self._start = time.monotonic()

    def left(self, grace: float = 0.0) -> float:
        """Seconds to go, if the timeout were at least `grace`."""
        return max(self.timeout, grace) - (time.monotonic() - self._start)

    def check(self, grace: float = 0.0) -> None:
        if self.left(grace) <= 0:
            raise Expired


class Step(Protocol):
    """One thing to wait for."""

    def block(self) -> Any: ...

    async def wait_async(self) -> Any: ...


Steps = Generator[Step, Any, T]


def limit_of(seconds: float) -> float | None:
    """`seconds` as Python's and Ray's own calls take a timeout. They refuse very large ones."""
    return None if seconds > 1e6 else max(seconds, 0.0)


@dataclass(slots=True)
class Await(Generic[T]):
    """Get the result of a future, which giving up does not cancel. Raises `Expired`."""

    future: Future[T]
    seconds: float = math.inf

    def block(self) -> T:
        deadline = Deadline(max(self.seconds, 0))
        while not self.future.done():  # in slices, since Ctrl-C ends no wait on Windows
            deadline.check()
            concurrent.futures.wait([self.future], min(deadline.left(), SLICE))
        return self.future.result()

    async def wait_async(self) -> T:
        result = asyncio.wrap_future(self.future)
        # Fetch an error that comes after we have left, or asyncio would log it.
        result.add_done_callback(lambda _: result.cancelled() or result.exception())
        await asyncio.wait([result], timeout=limit_of(self.seconds))
        if not result.done():
            raise Expired
        return result.result()


@dataclass(slots=True)
class Get:
    """Get a Ray object. Raises `Expired` after `seconds`."""

    ref: ray.ObjectRef
    seconds: float = math.inf

    def block(self) -> Any:
        try:
            return unpickling.get(self.ref, timeout=limit_of(max(self.seconds, 0.001)))
        except ray.exceptions.GetTimeoutError:
            raise Expired from None

    async def wait_async(self) -> Any:
        return await Await(self.ref.future(), max(self.seconds, 0.001)).wait_async()


@dataclass(slots=True)
class Pause:
    """Let some time pass."""

    seconds: float

    def block(self) -> None:
        time.sleep(self.seconds)

    async def wait_async(self) -> None:
        await asyncio.sleep(self.seconds)


@dataclass(slots=True)
class Copy:
    """Copy `nbytes` by calling `work`, away from the event loop if that takes a while."""

    work: Callable[[], object]
    nbytes: int

    def block(self) -> Any:
        return self.work()

    async def wait_async(self) -> Any:
        if self.nbytes < LONG_COPY:
            return self.work()
        done = asyncio.get_running_loop().run_in_executor(threads, self.work)
        cancelled = None
        while not done.done():  # its memory must not be given back while the thread is in it
            try:
                await asyncio.wait([done])
            except asyncio.CancelledError as error:
                cancelled = error
        try:
            result = done.result()
            if cancelled:
                raise cancelled
            return result
        finally:
            del cancelled, done  # An error's traceback has this frame, and so the message.


def run(steps: Steps[T]) -> T:
    try:
        step = next(steps)
        while True:
            try:
                raise_if_abandoned()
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
