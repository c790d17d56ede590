"""How a case is checked, warmed up, timed and recorded.

Every result has in its `extra_info` the `case` (as "table/column"), the `peer` and the number of
`operations` in a timed round. `results.py` reads them back.
"""

import contextlib
import copy
import functools
import math
import threading
import time

import numpy as np
import psutil

ROUNDS = 5
ROUND_SECONDS = 0.1
DRIVER_VARIABLE = "BENCH_DRIVER"  # the address of alternate.py, if that has started this process
FEWEST = 8  # per round, so that even the slowest pipeline is full for most of it


class Harness:
    """Times one peer on one case."""

    def __init__(self, benchmark, quick):
        self._benchmark = benchmark
        self._quick = quick
        self.rounds = 1 if quick else ROUNDS

    def record(self, **figures):
        """Keep `figures` with the result."""
        self._benchmark.extra_info.update(figures)

    def time(self, case, peer, run, *, senders=1, seconds=ROUND_SECONDS):
        """Time rounds of `run(count)`, which does `count` whole operations for each sender."""
        count = 4 if self._quick else _warm_up(run, seconds)
        operations = count * senders
        self.record(case=case, peer=peer, operations=operations)
        cpu_used = _cpu_meter()
        self._benchmark.pedantic(run, (count,), rounds=self.rounds)
        self.record(cpu_seconds=cpu_used() / (self.rounds * operations))

    def time_once_each(self, case, peer, run, make):
        """Time `run(make())` with a new argument each round, made off the clock."""
        self.record(case=case, peer=peer, operations=1)
        self._benchmark.pedantic(run, setup=lambda: ((make(),), {}), rounds=self.rounds)


class DrivenHarness:
    """A `Harness` that times one round whenever alternate.py asks, in turn with other processes."""

    rounds = 0

    def __init__(self, driver, position, name):
        self._driver, self._place = driver, (position, name)

    def record(self, **figures):
        pass

    def time(self, case, peer, run, *, senders=1, seconds=ROUND_SECONDS):
        count = functools.cache(lambda: _warm_up(run, seconds))
        self._serve(lambda: _seconds_for(run, count()) / (count() * senders))

    def time_once_each(self, case, peer, run, make):
        self._serve(lambda: _seconds_for(run, make()))

    def _serve(self, timed_round):
        self._driver.send(self._place)
        while self._driver.recv() == "round":
            self._driver.send(timed_round())


def _seconds_for(run, argument):
    start = time.perf_counter()
    run(argument)
    return time.perf_counter() - start


def check_delivery(run, expected, senders=1):
    """Fail unless `run(count, read)` hands `read` as many messages as it should, all intact."""
    received = []
    run(2, lambda value: received.append(copy.deepcopy(value)))
    np.testing.assert_equal(received, [expected] * 2 * senders)


def _warm_up(run, seconds):
    """Run ever longer rounds, and return the count that makes one take about `seconds`."""
    count, long_enough = FEWEST, 0
    while long_enough < 2:  # one may be long only because it paid for connections and new pages
        growth = seconds / _seconds_for(run, count)
        long_enough = long_enough + 1 if growth < 2 else 0
        count = max(FEWEST, math.ceil(count * min(growth, 20)))
    return count


def _of_each_process(measure):
    """Measure the receiver and all that it started: senders, helper actors and Ray's servers."""
    figures = {}
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            figures[process.pid] = measure(process)
    return figures


def _cpu_meter():
    """Return a function that gives the CPU seconds that all processes have used since now."""

    def read():
        return _of_each_process(lambda process: sum(process.cpu_times()[:2]))

    before = read()
    return lambda: sum(seconds - before.get(pid, 0) for pid, seconds in read().items())


def wait_until_idle():
    """Wait, for ten seconds at most, for the helpers that Ray starts in the background."""
    for _ in range(40):
        cpu_used = _cpu_meter()
        time.sleep(0.25)
        if cpu_used() < 0.04:
            return


def memory_in_use():
    """The proportional set size of all processes together, which counts a shared page once."""
    return sum(_of_each_process(lambda process: process.memory_full_info().pss).values())


@contextlib.contextmanager
def memory_samples():
    """Yield a list that fills with `memory_in_use()` while the block runs."""
    samples = []
    done = threading.Event()

    def sample():
        while not done.wait(0.01):
            samples.append(memory_in_use())

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield samples
        samples.append(memory_in_use())
    finally:
        done.set()
        thread.join()
