"""Letting the waiters of one process wait one at a time."""

import asyncio
import contextlib
import threading
import weakref
from collections.abc import MutableMapping
from dataclasses import dataclass
from typing import TypeVar

from obswire._shm.waiting import Deadline, Steps, limit_of

T = TypeVar("T")


class WaitQueue:
    """Only the first waiter listens to the arena, so a message costs the same however many wait.

    Threads share one line, and each event loop has its own. If they shared one, a blocking call in
    a loop's thread could wait for ever behind one of that loop's coroutines.
    """

    def __init__(self) -> None:
        self.for_threads = threading.Lock()
        # A loop's lock lasts while some coroutine holds it or waits for it.
        self.for_loops: MutableMapping[int, asyncio.Lock] = weakref.WeakValueDictionary()

    def in_turn(self, work: Steps[T], deadline: Deadline) -> Steps[T]:
        """Do `work` after those who came earlier, or at the deadline for a last attempt."""
        turn = yield _Turn(self, deadline.left())
        try:
            return (yield from work)
        finally:
            if turn is not None:
                turn.release()


@dataclass(slots=True)
class _Turn:
    """Get the line's lock, or None if `seconds` pass first."""

    line: WaitQueue
    seconds: float

    def block(self) -> "threading.Lock | None":
        # The main thread goes ahead: it must answer Ctrl-C, and in a task it must give up the CPU.
        if self.seconds <= 0 or threading.current_thread() is threading.main_thread():
            return None
        lock = self.line.for_threads
        return lock if lock.acquire(timeout=limit_of(self.seconds) or -1) else None

    async def wait_async(self) -> asyncio.Lock | None:
        if self.seconds <= 0:
            return None
        lock = self.line.for_loops.setdefault(id(asyncio.get_running_loop()), asyncio.Lock())
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(limit_of(self.seconds)):
                await lock.acquire()
                return lock
        return None
