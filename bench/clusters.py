"""The Ray that a case runs in, and actors that are kept from case to case."""

import atexit
import contextlib
import functools
import os

import ray
from harness import BENCH
from ray.cluster_utils import Cluster

from obswire._ray.offline import offline_environment

ADDRESS = os.environ.get("BENCH_CLUSTER")
# The smallest store in which a channel gets its full default capacity.
NODE = {"object_store_memory": 2 * 2**30, "include_dashboard": False}
# Ray's documented way to spare each call the cost of reporting itself.
ACTOR = {"num_cpus": 0, "enable_task_events": False}

_running, _kind = contextlib.ExitStack(), None
_hired, _hired_as = [], None


@contextlib.contextmanager
def one_node(**options):
    _stay_local()
    with ray.init("local", **NODE, **options):
        yield


@contextlib.contextmanager
def two_nodes():
    """Both are on this machine, unless BENCH_CLUSTER has the address of a cluster."""
    with contextlib.ExitStack() as stack:
        if ADDRESS:
            stack.enter_context(ray.init(ADDRESS))
        else:
            _stay_local()
            cluster = Cluster()
            stack.callback(cluster.shutdown)
            cluster.add_node(num_cpus=0, **NODE)
            stack.enter_context(ray.init(cluster.address))  # now, so that it joins the first node
            cluster.add_node(num_cpus=0, **NODE)
        yield


@functools.cache
def _stay_local():
    """Keep Ray on this machine, and let its workers import the benchmarks.

    It lasts as long as the process, since Ray saves its token only in the first home folder.
    """
    paths = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys([str(BENCH), *filter(None, paths)]))
    os.environ.pop("RAY_ADDRESS", None)
    offline = contextlib.ExitStack()
    offline.enter_context(offline_environment())
    atexit.register(offline.close)


def use(kind):
    """Have "one node" or "two nodes" running, or with None, no Ray."""
    global _kind
    if kind != _kind:
        dismiss()
        _running.close()
        _kind = None
        if kind:
            _running.enter_context({"one node": one_node, "two nodes": two_nodes}[kind]())
        _kind = kind


def hire(cls, count):
    """Actors of a class. They are slow to start, so they stay until another class is asked for."""
    global _hired_as
    if cls is not _hired_as:
        dismiss()
    _hired_as = cls
    _hired.extend(ray.remote(**ACTOR)(cls).remote() for _ in range(count - len(_hired)))
    return _hired[:count]


def dismiss():
    while _hired:
        ray.kill(_hired.pop())
