"""Options and fixtures of the benchmarks. docs/benchmarks.md explains the method."""

import contextlib
import os
from importlib import metadata
from multiprocessing.connection import Client
from pathlib import Path

import psutil
import pytest
import ray
from harness import DRIVER_VARIABLE, DrivenHarness, Harness, wait_until_idle
from senders import Actors

from obswire._ray.offline import offline_environment

STORE_SIZE = 2 * 2**30  # the smallest in which a channel gets its full default capacity
TIMEOUT = 90  # seconds, after which a stuck case fails and the run goes on
DRIVER = pytest.StashKey()
PACKAGES = ("obswire", "ray", "numpy", "pyarrow", "iceoryx2", "faster-fifo", "cpprb")


def pytest_addoption(parser):
    parser.addoption(
        "--quick", action="store_true", help="only check that the benchmarks run; time nothing well"
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "thorough: repeats another case, so --quick leaves it out")
    config.addinivalue_line("markers", "own_ray: shuts the shared cluster down, so it runs last")
    address = os.environ.pop(DRIVER_VARIABLE, None)
    config.stash[DRIVER] = address and Client(address)
    config.option.benchmark_quiet = True  # its table compares rounds of unequal numbers of messages


def _name(item):
    return f"{item.path.name}::{item.name}"


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if config.stash[DRIVER]:  # it decides the order, and how long a test waits for its turn
        given = {name: position for position, name in enumerate(config.args)}
        items.sort(key=lambda item: given.get(_name(item), 0))
        for item in items:
            item.add_marker(pytest.mark.timeout(0))
        return
    items.sort(key=lambda item: item.get_closest_marker("own_ray") is not None)
    for item in items:
        item.add_marker(pytest.mark.timeout(TIMEOUT))
    if config.getoption("quick"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("thorough")])
        items[:] = [item for item in items if not item.get_closest_marker("thorough")]


def pytest_benchmark_update_machine_info(config, machine_info):
    del machine_info["node"]
    machine_info["memory"] = psutil.virtual_memory().total
    machine_info["quick"] = config.getoption("quick")
    machine_info["packages"] = versions = {}
    for package in PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)


@pytest.fixture(scope="session", autouse=True)
def offline():
    """Keep every Ray on this machine, and let its workers import the benchmarks."""
    with pytest.MonkeyPatch.context() as patch, offline_environment():
        patch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
        patch.delenv("RAY_ADDRESS", raising=False)
        yield
        ray.shutdown()


@pytest.fixture(scope="session")
def node_options():
    """With no CPUs to fill, Ray starts no spare workers, which would blur the memory figures."""
    return {"num_cpus": 0, "object_store_memory": STORE_SIZE, "include_dashboard": False}


@pytest.fixture(scope="session")
def cluster(node_options):
    """The one-node cluster that most benchmarks share."""
    ray.init("local", **node_options)
    wait_until_idle()


@pytest.fixture(scope="module")
def actors(cluster):
    """Senders on the receiver's node."""
    actors = Actors()
    yield actors
    actors.stop()


@pytest.fixture
def harness(request, pytestconfig):
    if driver := pytestconfig.stash[DRIVER]:
        return DrivenHarness(driver, request.session.items.index(request.node), _name(request.node))
    return Harness(request.getfixturevalue("benchmark"), pytestconfig.getoption("quick"))
