"""A cluster of two nodes, which the tests of this folder share while no other Ray runs."""

import pytest

from keepers.clusters import Nodes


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
def nodes(shared_nodes):
    shared_nodes.start()
    return shared_nodes


@pytest.fixture
def far_node(nodes):
    return nodes.far


@pytest.fixture
def far(nodes):
    """Runs a function in an actor on the other node, and returns its ref."""
    return nodes.agents(1)[0].do.remote
