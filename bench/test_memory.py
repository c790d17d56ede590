"""The most memory that a stream of rollouts adds to an idle Ray."""

import gc
import sys

import pytest
import ray
from harness import memory_in_use, memory_samples, wait_until_idle
from messages import every_byte, rollout
from peers import TRANSPORTS
from senders import Actors

pytestmark = [
    pytest.mark.own_ray,
    pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts shared pages"),
]


@pytest.fixture
def unused_ray(node_options):
    """A store keeps every page that was ever touched, so each peer needs a new one."""
    ray.shutdown()
    ray.init("local", **node_options)
    gc.collect()
    wait_until_idle()
    yield
    ray.shutdown()


@pytest.mark.parametrize("peer", [p.param(p, thorough=p.name != "obswire") for p in TRANSPORTS])
def test_peak_memory(harness, unused_ray, peer):
    depth, read = peer.depths(rollout)[0], every_byte(rollout())
    idle = memory_in_use()
    with peer.stream(Actors(), rollout, depth) as run, memory_samples() as samples:
        harness.time("memory/rollout", peer.name, lambda n: run(n, read))
    harness.record(peak_bytes=max(samples) - idle)
