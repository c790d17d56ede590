"""Shared views and the verdict, across two nodes."""

import asyncio
from types import SimpleNamespace

import numpy as np
import pytest
import ray
from arenas import in_keeper
from support import MiB, eventually

import obswire as ow
from keepers.clusters import MARKS, send_until_closed

pytestmark = MARKS


def test_a_far_node_shares_its_own_copy_and_is_counted(far):
    def read_twice(latest, newer_than):
        first, second = (latest.receive(newer_than=newer_than) for _ in range(2))
        assert first.zero_copy and first.value.ctypes.data == second.value.ctypes.data
        return first.version, int(first.value.sum())

    with ow.Latest() as latest:
        for version in (1, 2):
            latest.publish(np.full(MiB, version, "u1"))
            assert ray.get(far(read_twice, latest, version - 1)) == (version, version * MiB)
        latest.publish(None)
        stats = latest.stats()
        assert (stats.sent, stats.received, stats.copied) == (3, 4, 0)
        assert [(row.received, row.lag) for row in stats.processes if row.received] == [(4, 1)]


def test_a_far_node_loads_and_publishes_versions_of_its_own(far):
    def load_and_publish(latest):
        sums = []
        version = latest.load_into(SimpleNamespace(load_state_dict=lambda w: sums.append(w.sum())))
        with pytest.raises(ValueError, match="not above the newest, 50"):
            latest.publish(None, version=50)
        return version, sums, latest.publish("far", version=70)

    with ow.Latest() as latest:
        latest.publish(np.ones(1000), version=50)
        assert ray.get(far(load_and_publish, latest)) == (50, [1000], 70)
        assert latest.get() == (70, "far") and latest.stats().sent == 2


@pytest.mark.exhaustive
def test_a_far_receiver_keeps_what_its_prefetch_fetched_ahead(far):
    def receive_all(channel):
        with ow.prefetch(channel, depth=8) as items:
            first = next(items)
            eventually(lambda: channel.stats().received == 5)
        return [first, *(channel.receive(timeout=5).value for _ in range(4))]

    pytest.importorskip("torch")
    with ow.Channel() as channel:
        for number in range(5):
            channel.send(number)
        assert ray.get(far(receive_all, channel)) == list(range(5))


def test_a_slow_link_is_named(far):
    def delay_frames(hosted):
        (link,) = hosted._links.living()
        put = link.relay.policy.put

        async def put_late(frame):
            await asyncio.sleep(0.1)
            await put(frame)

        link.relay.policy.put = put_late

    ray.get(far(lambda: None))  # so that starting the actor is no part of the channel's life
    with ow.Channel(maxsize=8) as channel:
        ray.get(far(lambda channel: channel.send(0), channel))
        in_keeper(channel, delay_frames)
        sending = far(send_until_closed, channel, 1)

        def verdict():
            for _ in range(8):
                channel.receive()
            return channel.stats().bottleneck

        eventually(lambda: verdict() == "link", within=60)
        assert [verdict() for _ in range(3)] == ["link"] * 3
    ray.get(sending)
