"""Broken connections and dead keepers between nodes."""

import asyncio
import time

import numpy as np
import psutil
import pytest
import ray
from arenas import assert_adds_up
from cluster_soak import Soak
from samples import assert_same
from support import MiB, eventually

import obswire as ow
import obswire.queue
from keepers.clusters import MARKS, message, noise, send_messages, send_until_full
from keepers.internals import (
    has_left,
    kept_responses,
    kill_at_next_open,
    queued_here,
    replica_pid,
    sabotaged,
)
from obswire._errors import Broken
from obswire._keepers.rpc_cache import RpcCache

pytestmark = MARKS


def test_calls_to_a_replica_act_once_whenever_they_fail(keepers, far):
    kinds = "open arena_for_user fetch node_stats raise_flags"
    with sabotaged(keepers[1], 1, kinds), ow.Channel() as channel, ow.Latest() as latest:
        channel.close_after(far(send_messages, channel, 4000))
        for number, batch in zip(range(4000), channel, strict=True):
            assert_same(batch.value, message(number))
        stats = channel.stats()
        assert (stats.sent, stats.received, stats.lost, stats.lost_nodes) == (4000, 4000, 0, ())
        for version in (1, 2, 3):
            latest.publish(noise(MiB, version))
            got = ray.get(far(lambda latest, v: latest.get(newer_than=v - 1), latest, version))
            assert_same(got, (version, noise(MiB, version)))


def test_calls_to_the_owner_act_once_whenever_they_fail(keepers, far):
    def use(channel, queue, latest):
        channel.send("by a replica")
        for number in range(20):
            queue.put(message(number))
        queue.put_nowait_batch([20, 21])
        assert len(queue) == 22
        assert_same([queue.get() for _ in range(20)], [message(number) for number in range(20)])
        assert queue.get_nowait_batch(2) == [20, 21]
        with pytest.raises(obswire.queue.Empty):
            queue.get(timeout=0.5)
        for version in (1, 2, 3):
            assert latest.publish(version) == version
            assert latest.get(newer_than=version - 1) == (version, version)
        channel.close()
        stacks = [channel.receive_stacked(25).tolist() for _ in range(4)]
        return [number for stack in stacks for number in stack], [each.copy() for each in channel]

    kinds = "open arena_on enroll fetch send send_all counts receive receive_all"
    kinds += " close close_after failure"
    with sabotaged(keepers[0], 2, kinds), ow.Channel() as channel, ow.Latest() as latest:
        queue = obswire.queue.Queue()
        for number in range(100):
            channel.send(number)
        using = far(use, channel, queue, latest)
        channel.close_after(using)
        assert ray.get(using) == (list(range(100)), ["by a replica"])
        assert len(queue) == 0
        queue.shutdown()


def test_a_late_delivery_of_an_acknowledged_rpc_does_nothing():
    async def scenario():
        responses, runs = RpcCache(), []

        async def work():
            runs.append(None)
            return len(runs)

        assert await asyncio.gather(responses.once(7, work), responses.once(7, work)) == [1, 1]
        responses.forget([7])
        with pytest.raises(Broken):
            await responses.once(7, work)
        assert await responses.once(8, work) == 2

    asyncio.run(scenario())


def test_a_keeper_forgets_the_responses_that_have_arrived(far):
    with ow.Channel() as channel:
        before = kept_responses(channel)
        channel.send(noise(MiB))
        ray.get(far(lambda channel: channel.receive().release(), channel))
        eventually(lambda: kept_responses(channel) <= before, 30)


def test_the_losses_of_a_killed_replica_are_counted_exactly(far):
    def fill(channel):
        return send_until_full(channel, noise(120_000)), replica_pid(channel)

    def send_unheard_of(channel, pid):
        replica = psutil.Process(pid)
        replica.suspend()
        for _ in range(3):
            channel.send((-2, None), timeout=0)
        replica.kill()

    with ow.Channel(4 * MiB) as channel:
        count, pid = ray.get(far(fill, channel))
        numbers = [channel.receive()[0] for _ in range(count // 2)]
        eventually(lambda: ray.get(far(lambda c: queued_here(c) < 10, channel)), 60)
        time.sleep(0.5)
        ray.get(far(send_unheard_of, channel, pid))
        eventually(lambda: ray.get(far(has_left, channel)), 30)
        ray.get(far(lambda channel: channel.send((-1, noise(1_250_000))), channel))
        channel.close()
        *before, after = numbers + [batch[0] for batch in channel]
        assert (before, after) == (list(range(len(before))), -1)
        eventually(lambda: channel.stats().sent == count + 4, 30)
        assert_adds_up(stats := channel.stats())
        assert (stats.lost, stats.queued) == (count + 3 - len(before), 0)


def test_a_queue_loses_nothing_with_a_far_keeper(far):
    """Its `put` returns only once the item is on the queue's own node."""

    def put_and_kill(queue, channel):
        channel.send("which starts a keeper here")
        queue.put_nowait_batch(range(20))
        for number in range(20, 40):
            queue.put(number)
            if number == 30:
                psutil.Process(replica_pid(channel)).kill()

    queue = obswire.queue.Queue()
    with ow.Channel() as channel:
        ray.get(far(put_and_kill, queue, channel))
    assert queue.get_nowait_batch(len(queue)) == list(range(40))
    assert queue._items.stats().lost == 0
    queue.shutdown()


def test_a_replica_that_is_killed_while_it_starts_is_replaced(keepers, far):
    kill_at_next_open(keepers[1])
    with ow.Channel() as channel:
        ray.get(far(lambda channel: channel.send(np.arange(3)), channel))
        assert channel.receive(timeout=60).value.tolist() == [0, 1, 2]
        assert not ray.get(far(has_left, channel))
        assert channel.stats().lost_nodes == ()


def test_the_error_gives_rays_cause_of_a_death(nodes, monkeypatch):
    monkeypatch.setenv("RAY_memory_usage_threshold", "0.001")
    with nodes.another() as node, pytest.raises(ow.Broken, match=r"(?is)Ray says.*\bmemory"):
        ow.Channel(near=node.node_id).receive(timeout=120)


@pytest.mark.exhaustive
def test_a_short_soak(nodes):
    stats = Soak(faults=10, seed=0, link=None).run()
    assert stats.received > 0 and len(stats.lost_nodes) == 1
