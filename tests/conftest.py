"""Fixtures: one small Ray cluster that the tests share, kept off the network."""

import os
import re
import signal
from pathlib import Path

import pytest
import ray
from hypothesis import HealthCheck, settings
from support import no_channel_left_alive, start_shared_ray

import obswire as ow
from obswire._ray.offline import offline_environment

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# A shell starts a background job with Ctrl-C ignored, and some tests need it.
signal.signal(signal.SIGINT, signal.default_int_handler)


# With `-n`, each of these goes to one process, since its tests share nodes, actors or a slow start.
TOGETHER = ("keepers/test_(faults|overflow|service|shrinking)", "keepers", "envs", "rllib")
# Any other file goes to whichever is free. The slow come first, so that all end at about one time.
IN_ORDER = (*TOGETHER, "test_", "cli", "ext", "api", "shm", "service", "shared_replay", "")


def rank_of(nodeid):
    return next(n for n, start in enumerate(IN_ORDER) if re.match(f"(tests/)?({start})", nodeid))


def pytest_collection_modifyitems(config, items):
    if hasattr(config, "workerinput"):
        items.sort(key=lambda item: rank_of(item.nodeid))


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    from xdist.scheduler import LoadScopeScheduling

    class ByPart(LoadScopeScheduling):
        def _split_scope(self, nodeid):
            rank = rank_of(nodeid)
            return TOGETHER[rank] if rank < len(TOGETHER) else nodeid.partition("::")[0]

    config.option.loadscopereorder = False
    return ByPart(config, log)


def pytest_itemcollected(item):
    """Mark the users of the cluster, so that `-m "not shared_ray and not own_ray"` needs no Ray."""
    if "cluster" in item.fixturenames:
        item.add_marker(pytest.mark.shared_ray)


@pytest.fixture(scope="session", autouse=True)
def offline():
    """Keep every Ray that the tests start on this machine, and let workers import the tests."""
    with pytest.MonkeyPatch.context() as patch, offline_environment():
        patch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
        # OpenBLAS's threads would spin for 0.1 s in each process that starts, and there are many.
        patch.setenv("OPENBLAS_THREAD_TIMEOUT", "4")
        patch.delenv("RAY_ADDRESS", raising=False)
        yield
        ray.shutdown()


HAS_FAILED = pytest.StashKey[bool]()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    item.stash[HAS_FAILED] = item.stash.get(HAS_FAILED, False) or report.failed
    return report


@pytest.fixture
def has_failed(request):
    """Tells a fixture's teardown whether its test has failed."""
    return lambda: request.node.stash[HAS_FAILED]


@pytest.fixture
def cluster(has_failed):
    """The shared one-node cluster: four CPUs and a 100 MiB store. A test must leave it clean."""
    start_shared_ray()
    with no_channel_left_alive(has_failed):
        yield


@pytest.fixture
def channel(cluster):
    """An open channel of the default capacity."""
    with ow.Channel() as opened:
        yield opened
