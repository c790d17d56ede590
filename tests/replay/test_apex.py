"""The Ape-X example runs briefly, on a Ray of its own."""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest
from support import run_python

pytestmark = [pytest.mark.slow, pytest.mark.own_ray]

EXAMPLE = Path(__file__).parents[2] / "examples" / "apex.py"


def run(options, needs=()):
    """What the example printed."""
    for module in ("gymnasium", "torch", *needs):
        if find_spec(module) is None:  # Importing them here as well would take seconds.
            pytest.skip(f"needs {module}")
    return run_python(EXAMPLE, "--actors", 1, *options.split())


def test_it_trains_on_cartpole():
    printed = run("--steps 4000 --warm-up 160 --replay 3000")
    assert re.search(r"4,000 steps, 241 updates, mean return \d+, <ReplayBuffer of 3,000", printed)


def test_it_compresses_atari_frames():
    printed = run("--atari pong --steps 320 --warm-up 272 --replay 200 --batch 8", ["ale_py"])
    size = re.search(r"320 steps, 4 updates, .* 200 steps in ([\d.]+) KiB>", printed)
    assert size, printed
    assert float(size[1]) * 1024 < 200 * 2800
