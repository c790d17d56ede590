"""What it costs to make a channel, and to wait on an empty one."""

import time

import pytest
import ray

import obswire as ow


@ray.remote(num_cpus=0)
class Idle:
    def ready(self):
        pass


def create_channel():
    with ow.Channel() as channel:
        channel.send(1)  # which joins it
        assert channel.receive().value == 1


def start_actor():
    ray.get(Idle.remote().ready.remote())


@pytest.mark.parametrize(
    ("peer", "create"), [("obswire", create_channel), ("an actor", start_actor)]
)
def test_create(harness, cluster, peer, create):
    create()  # a process's first channel starts its keeper
    harness.time_once_each("create/first use", peer, lambda _: create(), lambda: None)


@ray.remote(num_cpus=0)
def poll(channel, count):
    for _ in range(count):
        if channel is None:
            time.sleep(0.001)
        else:
            with pytest.raises(ow.Empty):
                channel.receive(timeout=0.001)


@pytest.mark.parametrize("peer", ["obswire", "time.sleep"])
def test_short_timeout(harness, cluster, peer):
    with ow.Channel() as channel:
        polled = channel if peer == "obswire" else None
        harness.time("timeout/1 ms", peer, lambda n: ray.get(poll.remote(polled, n)), seconds=0.3)
