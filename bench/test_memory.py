"""The most memory that a stream of rollouts adds to an idle Ray."""

import gc
import sys

import pytest
import ray
from harness import memory_in_use, memory_samples, wait_until_idle
from messages import every_byte, rollout
from peers import TRANSPORTS
from peers.base import Pushing
from peers.via_obswire import ChannelPipe
from senders import Actors

pytestmark = [
    pytest.mark.own_ray,
    pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts shared pages"),
]


class SmallChannelPipe(ChannelPipe):
    capacity = "32MiB"


PEERS = (*TRANSPORTS, Pushing("obswire, 32 MiB channel", large=(2,), pipe=SmallChannelPipe))


@pytest.fixture
def unused_ray(node_options):
    """A store keeps every page that was ever touched, so each peer needs a new one."""
    ray.shutdown()
    ray.init("local", **node_options)
    gc.collect()
    wait_until_idle()
    yield
    ray.shutdown()


@pytest.mark.parametrize("peer", [p.param(p, thorough=p.name != "obswire") for p in PEERS])
def test_peak_memory(harness, unused_ray, peer):
    depth, read = peer.depths(rollout)[0], every_byte(rollout())
    idle = memory_in_use()
    with peer.stream(Actors(), rollout, depth) as run, memory_samples() as samples:
        harness.time("memory/rollout", peer.name, lambda n: run(n, read))
    harness.record(peak_bytes=max(samples) - idle)
