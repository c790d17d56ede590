"""A short run of soak.py."""

import pytest
from arenas import CAN_FORK
from soak import soak

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not CAN_FORK, reason="the soak forks its processes"),
    pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning"),
]


@pytest.mark.parametrize("on_full", ["block", "drop_oldest"])
def test_random_kills_break_no_promise(cluster, on_full):
    stats = soak(kills=12, seed=1, on_full=on_full)
    assert stats.received > 0
    assert (stats.dropped > 0) == (on_full == "drop_oldest")
