"""Compare benchmarks in short alternating rounds, so that a drifting machine affects all alike.

    python bench/alternate.py [-k WORDS] [--json FILE]    the comparisons of comparisons.py
    python bench/alternate.py --against SRC [TEST...]     the same tests on another obswire

Each side is a pytest process with a Ray of its own. While one has its round, the processes of the
others are suspended, so that one which spins when idle costs the rest nothing.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from multiprocessing.connection import Listener
from pathlib import Path

import psutil
from comparisons import COMPARISONS
from harness import DRIVER_VARIABLE

BENCH = Path(__file__).resolve().parent
ROUNDS = 9
_SETTLING = 0.02  # seconds for the timers that came due while a side was suspended


class Side:
    """A pytest process that stops at each timed case, and then does as it is told."""

    def __init__(self, tests, source=None):
        environment = dict(os.environ)
        if source is not None:
            environment["PYTHONPATH"] = str(source)
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self._listener = Listener()
        environment[DRIVER_VARIABLE] = self._listener.address
        command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *tests]
        self._process = psutil.Popen(
            command, cwd=BENCH, env=environment, stdout=self._log, stderr=subprocess.STDOUT
        )
        self._connection = self._waiting = None
        self._suspended = []

    def waiting_at(self):
        """The position and the name of the test that it has reached; None after its last."""
        self._connection = self._connection or self._listener.accept()
        if self._waiting is None:
            with contextlib.suppress(EOFError):
                self._waiting = self._connection.recv()
        return self._waiting

    def round(self):
        """The seconds for an operation in one round. The first round also warms up."""
        self.resume()
        time.sleep(_SETTLING)
        self._connection.send("round")
        seconds = self._connection.recv()
        self.suspend()
        return seconds

    def move_on(self):
        self._connection.send("move on")
        self._waiting = None

    def suspend(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            self._suspended = [self._process, *self._process.children(recursive=True)]
        for process in self._suspended:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.suspend()

    def resume(self):
        while self._suspended:
            with contextlib.suppress(psutil.NoSuchProcess):
                self._suspended.pop().resume()

    def close(self):
        self.resume()
        while self.waiting_at():
            self.move_on()
        if self._process.wait():
            self._log.seek(0)
            print(self._log.read()[-3000:], file=sys.stderr)


def alternate(playing, sides):
    """The times of each playing side's rounds. All other sides sit still meanwhile."""
    for side in sides:
        side.waiting_at()
    for side in sides:
        side.suspend()
    try:
        for side in playing:
            side.round()
        rounds = [[side.round() for side in playing] for _ in range(ROUNDS)]
    finally:
        for side in sides:
            side.resume()
    for side in playing:
        side.move_on()
    return list(zip(*rounds, strict=True))


def summary(what, against, goal, ours, theirs):
    ratios = [their / our for our, their in zip(ours, theirs, strict=True)]
    row = {
        "what": what,
        "against": against,
        "goal": goal,
        "seconds": statistics.median(ours),
        "median": statistics.median(ratios),
        "least": min(ratios),
        "most": max(ratios),
        "over_best": min(theirs) / statistics.median(ours),
    }
    print(
        f"{what}, over {against}: {row['median']:.3g}x ({row['least']:.3g} to {row['most']:.3g}),"
        f" {row['seconds'] * 1e6:.3g} us" + (f"; goal {goal:.3g}x" if goal else ""),
        flush=True,
    )
    return row


def run_comparisons(comparisons):
    """The n-th test of every comparison runs in the n-th process, which saves starting Rays."""
    count = max(len(each.tests) for each in comparisons)
    lists = [[c.tests[n] for c in comparisons if n < len(c.tests)] for n in range(count)]
    with contextlib.ExitStack() as stack:
        sides = [stack.enter_context(contextlib.closing(Side(tests))) for tests in lists]
        for comparison in comparisons:
            # A test that was skipped, for want of a package, is one that its side has passed.
            playing = {
                test: side
                for test, side in zip(comparison.tests, sides, strict=False)
                if (at := side.waiting_at()) and at[1] == test
            }
            times = dict(zip(playing, alternate(list(playing.values()), sides), strict=True))
            for against, (goal, rivals) in comparison.against.items():
                ran = [times[test] for test in rivals if test in times]
                if ran and comparison.ours in times:
                    best = min(ran, key=statistics.median)
                    yield summary(comparison.what, against, goal, times[comparison.ours], best)


def run_against(source, tests):
    with contextlib.closing(Side(tests)) as ours, contextlib.closing(Side(tests, source)) as theirs:
        while (here := ours.waiting_at()) and (there := theirs.waiting_at()):
            if here == there:
                yield summary(
                    here[1], str(source), None, *alternate([ours, theirs], [ours, theirs])
                )
            else:  # one of them cannot run this test
                (ours if here < there else theirs).move_on()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("-k", default="", metavar="WORDS", help="only comparisons with these words")
    parser.add_argument("--against", type=Path, metavar="SRC", help="a built checkout's src folder")
    parser.add_argument("--json", type=Path, help="where to save the results, for report.py")
    parser.add_argument("tests", nargs="*", help="with --against: pytest's arguments, after --")
    args = parser.parse_args()
    if args.against:
        rows = list(run_against(args.against.resolve(), args.tests))
    elif chosen := [each for each in COMPARISONS if args.k in each.what]:
        rows = list(run_comparisons(chosen))
    else:
        parser.error(f"no comparison has {args.k!r} in its name")
    if args.json:
        args.json.write_text(json.dumps(rows, indent=1), encoding="utf-8")


if __name__ == "__main__":
    main()
