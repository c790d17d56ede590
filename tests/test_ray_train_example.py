"""The Ray Train example, on a Ray of its own."""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest
from support import run_python

pytestmark = [pytest.mark.slow, pytest.mark.own_ray]


def test_all_workers_take_the_same_number_of_steps_and_miss_no_message():
    for module in ("gymnasium", "torch", "pandas", "fsspec"):
        if find_spec(module) is None:
            pytest.skip(f"needs {module}")
    printed = run_python(Path(__file__).parent.parent / "examples" / "ray_train.py")
    first, second = re.findall(r"^worker \d: (\d+) updates, from (\d+) steps", printed, re.M)
    assert first == second and first[1] == "4020"
