"""Each example runs briefly, on a Ray of its own, and must leave nothing behind."""

import re
import sys
from importlib.util import find_spec
from pathlib import Path
from xml.etree import ElementTree

import pytest
from support import run_program

pytestmark = [pytest.mark.slow, pytest.mark.own_ray]

EXAMPLES = Path(__file__).parent.parent / "examples"
RUN_AND_LOOK_FOR_LEFTOVERS = """
    import runpy, sys
    import ray._private.state
    from obswire import _ray
    from obswire._keepers.pool import live_channels
    from support import eventually

    sys.argv = sys.argv[1:]
    runpy.run_path(sys.argv[0], run_name="__main__")

    def states():
        actors = ray._private.state.actors().values()
        # The driver's keeper stays for its next channel, but must have none now.
        return {actor["State"] for actor in actors if actor["ActorClassName"] != "Keeper"}

    eventually(lambda: states() <= {"DEAD"} and not live_channels(), within=60)
    eventually(lambda: _ray.store_counters()["bytes in use"] == 0, within=60)
"""


def run_example(name, *args, needs):
    """What the example printed. The checks come while its Ray still runs."""
    for module in ("gymnasium", *needs):
        if find_spec(module) is None:  # importing them here as well would take seconds
            pytest.skip(f"needs {module}")
    return run_program(RUN_AND_LOOK_FOR_LEFTOVERS, EXAMPLES / name, *args)


def test_atari():
    printed = run_example("atari.py", needs=["ale_py"])
    assert "step 2000: sampled (32, 210, 160, 3)" in printed
    assert len((EXAMPLES / "atari.py").read_text().splitlines()) < 40


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux reports PSS")
def test_off_policy(tmp_path):
    plot = tmp_path / "memory.svg"
    options = ("--actors", 2, "--replay", 3000, "--steps", 6100, "--plot", plot)
    printed = run_example("off_policy.py", *options, needs=["matplotlib"])
    assert re.search(r"^6,100 steps, [\d,.]+ MiB$", printed, re.M)
    assert printed.count("<ReplayBuffer of 3,000 steps") == 3
    assert "memory grew by at most" in printed
    assert ElementTree.parse(plot).getroot().tag.endswith("svg")


def test_offline(tmp_path):
    for module in ("gymnasium", "torch", "duckdb", "tqdm"):
        if find_spec(module) is None:
            pytest.skip(f"needs {module}")
    program = "import runpy, sys; del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"
    options = ("--folder", tmp_path, "--files", 2, "--updates", 20)
    printed = run_program(program, EXAMPLES / "offline.py", *options)
    assert re.search(
        r"recorded: \d+ episodes.*of 4,096 steps.*trained: \d+ episodes", printed, re.S
    )
    assert len(list(tmp_path.glob("*.parquet"))) == 2
