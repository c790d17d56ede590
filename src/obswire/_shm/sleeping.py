"""Sleeping on an arena's bells: in a thread, in an event loop, or in a Ray task.

A Ray task that sleeps keeps its CPU, and may so keep the very task that it waits for from
starting. So after a while it has the keeper sleep for it, and waits for that RPC in `ray.get`,
which gives the CPU up.
"""

import concurrent.futures
import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TypeVar

import ray

from obswire import _ray
from obswire._shm import native
from obswire._shm.waiting import SLICE, Await, Deadline, Expired, Get, Steps, threads

T = TypeVar("T")

# Even a timeout of 0 waits this long for the lock, whose holder may only have lost its CPU.
LOCK_GRACE = 0.25
LONGEST_REMOTE_SLEEP = 1.5  # more than a slice, since a Ray call costs far more to repeat

# Has the keeper sleep on a Wait for at most so many seconds, and returns the ref of that call.
RemoteSleep = Callable[[native.Wait, float], ray.ObjectRef]


class LockExpired(Expired):
    """The deadline passed while another process had the lock."""


class _CpuAllowance:
    """The seconds that this process's task may still sleep before it sleeps remotely.

    They are counted across calls, so a task that polls with short timeouts gives up its CPU too.
    """

    FULL = 0.05
    left = FULL

    @contextlib.contextmanager
    def spending(self) -> Iterator[None]:
        start = time.monotonic()
        yield
        self.left -= time.monotonic() - start

    def is_spent(self) -> bool:
        """Whether it is time to sleep remotely. If so, the allowance starts anew."""
        spent = self.left <= 0
        if spent:
            self.left = self.FULL
        return spent


_allowance = _CpuAllowance()
_sleeps: dict[object, Future[None]] = {}


@dataclass(slots=True)
class Sleep:
    """Sleep until a bell rings, for no longer than `seconds`. It may end sooner."""

    wait: native.Wait
    seconds: float
    remote_sleep: RemoteSleep | None = None

    def block(self) -> None:
        if self.remote_sleep is None or self.wait.is_short or not _ray.holds_task_cpu():
            self.wait.sleep(min(self.seconds, SLICE))
        elif not _allowance.is_spent():
            with _allowance.spending():
                self.wait.sleep(min(self.seconds, _allowance.left))
        else:
            seconds = min(self.seconds, LONGEST_REMOTE_SLEEP)
            try:
                Get(self.remote_sleep(self.wait, seconds), seconds).block()
            except Expired:
                pass
            except ray.exceptions.RayError:  # the next attempt will soon find out why
                self.wait.sleep(min(self.seconds, SLICE))

    async def wait_async(self) -> None:
        sleep = self.in_thread()
        try:
            await Await(sleep, min(self.seconds, SLICE)).wait_async()
        except BaseException as error:
            # The thread sleeps on. A message may wake it rather than a receiver that still waits.
            wait = self.wait
            sleep.add_done_callback(lambda _: wait.pass_on())
            if not isinstance(error, Expired):
                raise

    def in_thread(self) -> Future[None]:
        """One slice of this sleep, in a thread that all who wait for the same thing share."""
        key = self.wait.key
        if (sleep := _sleeps.get(key)) is None or sleep.done():
            sleep = _sleeps[key] = threads.submit(self.wait.sleep, SLICE)
            sleep.add_done_callback(lambda _: _sleeps.pop(key, None))
        return sleep


def retry(
    attempt: Callable[[], T | native.Wait],
    deadline: Deadline,
    remote_sleep: RemoteSleep | None = None,
) -> Steps[T]:
    """Repeat an attempt until it has an answer."""
    while isinstance(outcome := attempt(), native.Wait):
        left = deadline.left(LOCK_GRACE if outcome.for_lock else 0)
        if left <= 0:
            raise LockExpired if outcome.for_lock else Expired
        with _counting([outcome]):
            yield Sleep(outcome, left, remote_sleep)
    return outcome


@contextlib.contextmanager
def _counting(waits: Sequence[native.Wait]) -> Iterator[None]:
    start = time.monotonic()
    try:
        yield
    finally:
        for wait in waits:
            wait.count(time.monotonic() - start)


def sleep_until_any(signs: Sequence[Sleep | Get], seconds: float) -> None:
    """Sleep until one of the bells rings or one of the objects is ready. It may end sooner."""
    with _counting([sign.wait for sign in signs if isinstance(sign, Sleep)]):
        _sleep_until_any(signs, seconds)


def _sleep_until_any(signs: Sequence[Sleep | Get], seconds: float) -> None:
    if not _ray.holds_task_cpu():
        _sleep_in_threads(signs, min(seconds, SLICE))
    elif not _allowance.is_spent():
        with _allowance.spending():
            _sleep_in_threads(signs, min(seconds, _allowance.left))
    else:
        seconds = min(seconds, LONGEST_REMOTE_SLEEP)
        refs = {sign.ref for sign in signs if isinstance(sign, Get)}
        refs |= {
            s.remote_sleep(s.wait, seconds)
            for s in signs
            if isinstance(s, Sleep) and s.remote_sleep
        }
        ray.wait(list(refs), timeout=max(seconds, 0.001))


def _sleep_in_threads(signs: Sequence[Sleep | Get], seconds: float) -> None:
    futures = [s.in_thread() if isinstance(s, Sleep) else s.ref.future() for s in signs]
    concurrent.futures.wait(futures, seconds, concurrent.futures.FIRST_COMPLETED)
