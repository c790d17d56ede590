"""The Ape-X example, on a Ray of its own."""

import contextlib
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest
from support import run_python

pytestmark = [pytest.mark.exhaustive, pytest.mark.slow, pytest.mark.own_ray]

EXAMPLE = Path(__file__).parents[2] / "examples" / "apex.py"
REPORT = re.compile(r"([\d,]+) steps, ([\d,]+) updates, mean return (\S+), replay of ([\d,]+) b")


def need(*modules):
    for module in ("gymnasium", "torch", *modules):
        if find_spec(module) is None:  # Importing them here as well would take seconds.
            pytest.skip(f"needs {module}")


def reports(printed):
    """The steps, updates, mean return and bytes of each report."""
    return [[float(x.replace(",", "")) for x in found] for found in REPORT.findall(printed)]


def test_it_trains_on_cartpole_is_killed_and_goes_on(tmp_path):
    need()
    options = [EXAMPLE, "--actors", 1, "--period", 0.5, "--checkpoint", tmp_path]
    command = [sys.executable, *map(str, options), "--learners", "2", "--shards", "2"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as first:
        try:
            steps, updates, *_ = next(r for x in first.stdout for r in reports(x) if r[0] > 4000)
        finally:
            for process in (first, *psutil.Process(first.pid).children(recursive=True)):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
    resumed = reports(run_python(*options, "--resume", "--steps", int(steps) + 3000))
    assert resumed[0][0] >= steps and resumed[0][1] >= updates
    assert resumed[-1][0] >= steps + 3000
    assert resumed[-1][1] == pytest.approx((resumed[-1][0] - 1000) * 8 / 128, abs=6)


def test_it_compresses_atari_frames():
    need("ale_py")
    options = "--atari pong --actors 1 --steps 400 --warm-up 272 --replay 200 --batch 8"
    _, updates, _, nbytes = reports(run_python(EXAMPLE, *options.split()))[-1]
    assert updates > 0 and nbytes < 200 * 2800
