"""A cluster of two nodes, which the tests of this folder share while no other Ray runs."""

import pytest
import ray
from arenas import keeper_actor
from support import no_channel_left_alive

import obswire as ow
from keepers.clusters import Nodes
from keepers.internals import far_keeper


@pytest.fixture(scope="package")
def shared_nodes():
    nodes = Nodes()
    yield nodes
    nodes.stop()


@pytest.fixture(autouse=True)
def one_ray_at_a_time(request, shared_nodes):
    if "cluster" in request.fixturenames:
        shared_nodes.stop()


@pytest.fixture
def nodes(shared_nodes, has_failed):
    shared_nodes.start()
    with no_channel_left_alive(has_failed):
        yield shared_nodes
        if has_failed():  # it may have left a fault in a keeper, or an agent at work
            shared_nodes.stop()


@pytest.fixture
def far_node(nodes):
    return nodes.far


@pytest.fixture
def far(nodes):
    """Runs a function in an actor on the other node, and returns its ref."""
    return nodes.agents(1)[0].do.remote


@pytest.fixture
def keepers(far, far_node):
    """The actors of this process's keeper, and of the one that it has on the far node."""
    with ow.Latest() as latest:  # while it is read, the far keeper stays
        ray.get(far(lambda latest: latest.version, latest))
        yield keeper_actor(latest), far_keeper(latest, far_node)
