"""Taking back the cores on which a library's idle threads spin, while the caller waits for a step.

After their work, as in a policy, the threads of OpenMP and of OpenBLAS spin for milliseconds on the
very cores that the workers need. Fewer threads would change the program's results, and shorter
spins would slow its learning. So the caller hands its wait to that team of threads as a piece of
work, in which each gives way to the workers. When the step is done they are awake for the policy.

That is of no use if the policy leaves them asleep. So it is tried only while other threads of this
process are busy, and kept for a while if it has made the program's loop quicker.
"""

import ctypes
import functools
import itertools
import os
import statistics
import sys
import time
from collections.abc import Generator, Iterator
from typing import Any

import threadpoolctl

# The address of OpenMP's `GOMP_parallel` and 0; or that of OpenBLAS's `gotoblas_pthread`, and the
# number of its threads.
Team = tuple[int, int]
_NO_TEAM: Team = (0, 0)

# A trial has at least this many waits, and outlasts the spin that follows OpenMP's last work.
_TRIAL_WAITS, _TRIAL_SECONDS = 8, 0.02
_BUSY_SHARE = 0.25  # of a core, from which other threads count as busy
_CLEAR_GAIN = 1.1
# For how many trials' worth of waits a team is kept, and how long the pause is if none helps. That
# doubles each time, since a trial sets a sleeping team spinning.
_KEEP, _FIRST_PAUSE, _LONGEST_PAUSE = 200, 4, 2000


def teams_to_wait_in() -> Iterator[Team]:
    """The team for each of the caller's waits."""
    pause = _FIRST_PAUSE
    while True:
        start, others = time.perf_counter(), _cpu_of_other_threads()
        alone, waits = yield from _trial(_NO_TEAM)
        if _cpu_of_other_threads() - others < _BUSY_SHARE * (time.perf_counter() - start):
            continue
        for team in _teams():
            period, _ = yield from _trial(team)
            if period * _CLEAR_GAIN < alone:
                yield from itertools.repeat(team, waits * _KEEP)
                pause = _FIRST_PAUSE
                break
        else:
            yield from itertools.repeat(_NO_TEAM, waits * pause)
            pause = min(2 * pause, _LONGEST_PAUSE)


def move_away_from(cpus: set[int]) -> None:
    """Move this worker to another CPU, and leave its affinity as it was.

    The waiting team makes every CPU look busy, so Linux may wake two workers on one, and keep them
    there while another CPU only waits.
    """
    if sys.platform == "linux" and (others := (allowed := os.sched_getaffinity(0)) - cpus):
        os.sched_setaffinity(0, others)
        os.sched_setaffinity(0, allowed)


def _trial(team: Team) -> Generator[Team, None, tuple[float, int]]:
    """Returns the mean seconds from one wait to the next, and the number of waits.

    The longest is left out, since a phase of learning may lie in it.
    """
    times = [time.perf_counter()]
    while len(times) <= _TRIAL_WAITS or times[-1] - times[1] < _TRIAL_SECONDS:
        yield team
        times.append(time.perf_counter())
    periods = sorted(after - before for before, after in itertools.pairwise(times))
    return statistics.fmean(periods[:-1]), len(periods)


def _cpu_of_other_threads() -> float:
    return time.process_time() - time.thread_time()


@functools.lru_cache(maxsize=1)
def _libraries(_module_count: int) -> Any:
    """Finding them takes milliseconds, so it is done again only after an import."""
    return threadpoolctl.ThreadpoolController().lib_controllers


def _teams() -> list[Team]:
    """Those that have such an entry point. OpenMP's come first."""
    teams = []
    for library in _libraries(len(sys.modules)):
        is_openmp, threads = library.user_api == "openmp", library.num_threads or 1
        has_team = is_openmp or getattr(library, "threading_layer", None) == "pthreads"
        entry = getattr(library.dynlib, "GOMP_parallel" if is_openmp else "gotoblas_pthread", None)
        if entry is not None and has_team and threads > 1:
            address = ctypes.cast(entry, ctypes.c_void_p).value or 0
            teams.append((address, 0 if is_openmp else threads))
    return sorted(teams, key=lambda team: team[1])
