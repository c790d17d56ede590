"""Several Ray nodes on this machine, and what the tests do on them."""

import contextlib
import sys

import numpy as np
import psutil
import pytest
import ray
from ray.cluster_utils import Cluster
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from support import STORE_SIZE, MiB

import obswire as ow

MARKS = [
    pytest.mark.own_ray,
    pytest.mark.skipif(sys.platform != "linux", reason="Ray runs clusters only on Linux"),
]

# At its defaults, Ray takes 20 s to declare a killed node dead.
QUICK_HEALTH_CHECKS = {"health_check_initial_delay_ms": 1000, "health_check_period_ms": 1000}


@ray.remote(num_cpus=0)
class Agent:
    def do(self, work, *args):
        return work(*args)


def on(node):
    return {"scheduling_strategy": NodeAffinitySchedulingStrategy(node.node_id, soft=False)}


def agent_on(node):
    return Agent.options(**on(node)).remote()


class Nodes:
    """A head, which this process is on, and one far node."""

    def __init__(self):
        self.cluster = self.far = None
        self._agents = []

    def start(self):
        if self.far is None:
            self.stop()  # whatever a failed start has left
            ray.shutdown()
            self.cluster = Cluster()
            self.add(include_dashboard=False, _system_config=QUICK_HEALTH_CHECKS)
            ray.init(self.cluster.address)
            self.far = self.add()

    def stop(self):
        if self.cluster is not None:
            self._agents.clear()
            ray.shutdown()
            self.cluster.shutdown()
            self.cluster = self.far = None

    def add(self, **options):
        """Ray gives a node's agents 15 s to start, which a busy machine may not manage at once."""
        options = {"num_cpus": 0, "object_store_memory": STORE_SIZE} | options
        for _ in range(2):
            with contextlib.suppress(Exception):
                return self.cluster.add_node(**options)
        return self.cluster.add_node(**options)

    @contextlib.contextmanager
    def another(self, **options):
        """A further node, for a test to spoil."""
        node = self.add(**options)
        try:
            yield node
        finally:
            if node in self.cluster.worker_nodes:
                self.cluster.remove_node(node)

    def agents(self, count):
        """Actors on the far node, which are kept from test to test."""
        self._agents += [agent_on(self.far) for _ in range(count - len(self._agents))]
        return self._agents[:count]


@contextlib.contextmanager
def paused(node):
    """Stop a node's raylet and workers during the block."""
    raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)
    processes = [raylet, *raylet.children(recursive=True)]
    try:
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.suspend()
        yield
    finally:
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()


def noise(nbytes, seed=0):
    return np.random.default_rng(seed).integers(256, size=nbytes, dtype=np.uint8)


def message(number):
    """Mostly small ones. Of the large ones, some compress and some do not."""
    size = 3 * MiB if number % 500 == 7 else 100_000 if number % 50 == 3 else 10
    return number, noise(size, number) if number % 1000 < 500 else np.full(size, number % 251, "u1")


def send_messages(channel, count):
    for number in range(count):
        channel.send(message(number))


def send_until_full(channel, value):
    for count in range(100_000):
        try:
            channel.send((count, value), timeout=3)
        except ow.Full:
            return count
    raise AssertionError("never full")


def send_until_closed(channel, value):
    with contextlib.suppress(ow.Closed, ow.Broken):
        while True:
            channel.send(value)
