"""What a case is, and what all ways of running one share."""

import contextlib
import importlib
import importlib.util
import itertools
import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil

BENCH = Path(__file__).resolve().parent
CPUS = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
CORES = len(CPUS) or os.cpu_count()
ONE_CPU = "obswire, on one CPU"
_MODULES = (
    "envs collecting forms streams weights inference replay tables shared_replay calls nodes rllib"
)


@dataclass(frozen=True)
class Entry:
    """One peer, at one of its settings, on one case.

    `open()` is a context manager. It checks that the peer gives the right results, and yields
    `run(count)`, which does the work that many times and leaves none of it under way.
    """

    peer: str
    open: Callable
    setting: str = ""
    needs: str = ""  # modules that may not be installed
    ray: str | None = "one node"  # the cluster that it runs in: see clusters.py
    ours: bool = False  # whether it times obswire, so that `--against` runs it

    @property
    def missing(self):
        return [name for name in self.needs.split() if not importlib.util.find_spec(name)]


def ours(open, peer="obswire", **options):
    return Entry(peer, open, ours=True, **options)


@dataclass(frozen=True)
class Case:
    """Entries that do the same work. Each is reported as a multiple of the first."""

    table: str
    name: str
    entries: list[Entry]
    operations: int = 1  # in `run(1)`
    seconds: float = 0.1  # that a round should take
    fewest: int = 8  # in a round, so that even the slowest pipeline is full for most of it

    def id(self, entry):
        return "/".join(filter(None, [self.table, self.name, entry.peer, entry.setting]))


def all_cases():
    names = [*_MODULES.split(), "accelerators"]
    modules = (importlib.import_module(f"cases.{name}") for name in names)
    return [case for module in modules for case in module.cases()]


def seconds_for(run, count):
    start = time.perf_counter()
    run(count)
    return time.perf_counter() - start


def warm_up(case, run):
    """Run ever longer rounds, and return the count that makes one as long as the case asks."""
    count, long_enough = case.fewest, 0
    while long_enough < 2:  # one may be long only because it paid for connections and new pages
        growth = case.seconds / seconds_for(run, count)
        long_enough = long_enough + 1 if growth < 2 else 0
        count = max(case.fewest, math.ceil(count * min(growth, 20)))
    return count


def repeat(call, arguments):
    """A `run` that gives `call` each of the arguments in turn."""
    arguments = itertools.cycle(arguments)

    def run(count):
        for argument in itertools.islice(arguments, count):
            _result = call(argument)  # bound, as in a program

    return run


def run_on(cpus):
    """Confine every thread of this process, and those that they start, to these CPUs."""
    for thread in psutil.Process().threads():
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, cpus)


def on_one_cpu(entry):
    """The entry with this process on one CPU, where obswire's second copying thread cannot help.

    It is a list, which is empty where the system cannot confine a process.
    """

    @contextlib.contextmanager
    def confined():
        with entry.open() as run:
            run_on(CPUS[-1:])
            try:
                yield run
            finally:
                run_on(CPUS)

    return [ours(confined, ONE_CPU, needs=entry.needs, ray=entry.ray)] if CPUS else []
