"""Time per message from a sender on another Ray node. Both nodes run on this machine."""

import pytest
import ray
from harness import check_delivery, wait_until_idle
from messages import one_byte, rollout, step
from peers.via_obswire import OBSWIRE
from peers.via_ray import ACTOR_CALLS
from ray.cluster_utils import Cluster
from senders import Actors

pytestmark = pytest.mark.own_ray


@pytest.fixture(scope="module")
def far_actors(node_options):
    ray.shutdown()
    cluster = Cluster()
    try:
        cluster.add_node(**node_options)
        ray.init(cluster.address)  # before the second node starts, so it joins the first
        cluster.add_node(resources={"far": 1}, **node_options)
        wait_until_idle()
        yield Actors(resources={"far": 1})
    finally:
        ray.shutdown()
        cluster.shutdown()


@pytest.mark.parametrize(
    "link",
    [p for m in (step, rollout) for peer in (OBSWIRE, ACTOR_CALLS) for p in peer.at_each_depth(m)],
)
def test_remote_sender(harness, far_actors, link):
    peer, make, depth = link
    read = one_byte()
    with peer.stream(far_actors, make, depth) as run:
        check_delivery(run, make())
        harness.time(f"remote/{make.__name__}", peer.name, lambda n: run(n, read), seconds=0.2)
    harness.record(depth=depth)
