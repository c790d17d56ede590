"""The cases under pytest-benchmark, one entry after another: `pytest bench -k streams`.

Its tables give the time for one operation. A machine's speed may drift between two entries, which
alternate.py guards against and this does not.
"""

import time

import clusters
import pytest
from harness import all_cases, warm_up

ROUNDS = 5
# Those that need the same cluster come together, so that each starts once.
ENTRIES = sorted(
    ((case, entry) for case in all_cases() for entry in case.entries),
    key=lambda pair: pair[1].ray or "",
)


@pytest.fixture(scope="module", autouse=True)
def stop_ray():
    yield
    clusters.use(None)


@pytest.mark.parametrize(("case", "entry"), ENTRIES, ids=[c.id(e) for c, e in ENTRIES])
def test(benchmark, pytestconfig, case, entry):
    if entry.missing:
        pytest.skip(f"it needs {', '.join(entry.missing)}")
    quick = pytestconfig.getoption("quick")
    clusters.use(entry.ray)
    with entry.open() as run:
        count = case.fewest if quick else warm_up(case, run)
        benchmark.group = f"{case.table}/{case.name}"
        benchmark.extra_info["operations"] = operations = count * case.operations
        # It has no option for a call that does many operations, so its clock is slowed instead.
        benchmark._timer = lambda: time.perf_counter() / operations
        benchmark.pedantic(run, (count,), rounds=1 if quick else ROUNDS)
