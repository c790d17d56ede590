"""Taking back the cores on which OpenMP's idle threads spin, while the caller waits for a step.

After each parallel region, as in a torch policy, those threads spin for milliseconds on the very
cores that the workers need. Fewer threads would change the program's results, and shorter spins
would slow its learning. So the caller waits *inside* a parallel region of its own, in which each of
those threads gives way to the workers. When the step is done they are awake for the policy.

That is of no use if the policy leaves them asleep. So it is tried only while other threads of this
process are busy, and kept for a while if it has made the program's loop quicker.
"""

import ctypes
import functools
import itertools
import statistics
import sys
import time
from collections.abc import Generator, Iterator
from typing import Any

import threadpoolctl

# A trial has at least this many waits, and outlasts the spin that follows the threads' last work.
_TRIAL_WAITS, _TRIAL_SECONDS = 8, 0.02
_BUSY_SHARE = 0.25  # of a core, from which other threads count as busy
# How many times as long as its trial a choice stands, if it is for a team and if it is for none.
_KEEP_TEAM, _KEEP_NONE = 200, 20
_NO_TEAM = 0


class IdleThreads:
    """`team()` gives, for each wait, the address of the `GOMP_parallel` to wait in, or 0."""

    def __init__(self) -> None:
        self.team = _choices().__next__


def _choices() -> Iterator[int]:
    while True:
        start, others = time.perf_counter(), _cpu_of_other_threads()
        alone, waits = yield from _trial(_NO_TEAM)
        if _cpu_of_other_threads() - others < _BUSY_SHARE * (time.perf_counter() - start):
            continue
        periods = {_NO_TEAM: alone}
        for team in _teams():
            periods[team], _ = yield from _trial(team)
        best = min(periods, key=periods.__getitem__)
        yield from itertools.repeat(best, waits * (_KEEP_TEAM if best else _KEEP_NONE))


def _trial(team: int) -> Generator[int, None, tuple[float, int]]:
    """Returns the median seconds from one wait to the next, and the number of waits."""
    times = [time.perf_counter()]
    while len(times) <= _TRIAL_WAITS or times[-1] - times[1] < _TRIAL_SECONDS:
        yield team
        times.append(time.perf_counter())
    return statistics.median(b - a for a, b in itertools.pairwise(times)), len(times) - 1


def _cpu_of_other_threads() -> float:
    return time.process_time() - time.thread_time()


@functools.lru_cache(maxsize=1)
def _runtimes(_module_count: int) -> Any:
    """Finding them takes milliseconds, so it is done again only after an import."""
    return threadpoolctl.ThreadpoolController().select(user_api="openmp").lib_controllers


def _teams() -> list[int]:
    """GNU's, LLVM's and Intel's runtimes have this entry point, except on Windows."""
    runtimes = _runtimes(len(sys.modules))
    entries = [
        getattr(each.dynlib, "GOMP_parallel", None) for each in runtimes if each.num_threads > 1
    ]
    return [ctypes.cast(entry, ctypes.c_void_p).value or _NO_TEAM for entry in entries if entry]
