"""Letting a cluster shrink: idle replicas retire, and a draining node needs none."""

import time

import pytest
import ray
import ray._private.state
from arenas import assert_adds_up
from samples import assert_same
from support import eventually

import obswire as ow
from keepers.clusters import MARKS, agent_on, message, on, send_messages
from keepers.internals import has_left, idle_times, link_count, send_as_the_replica_retires
from obswire import _ray
from obswire._keepers import links, pool

pytestmark = MARKS

PREEMPTION = 2  # the reason for a drain that a busy node cannot refuse


def keepers_on(node):
    return [
        actor
        for actor in ray._private.state.actors().values()
        if actor["Address"]["NodeID"] == node.node_id
        and (actor["State"], actor["ActorClassName"]) == ("ALIVE", "Keeper")
    ]


def test_the_usual_times_free_a_node_within_a_minute():
    assert 1.25 * links.IDLE_TIME + pool.LINGER < 60


def test_a_node_is_idle_again_after_its_last_task_and_can_then_drain(nodes):
    def use(channel, latest, number):
        channel.send(number)
        return latest.get()

    def task(work, *args):
        return ray.get(ray.remote(work).options(num_cpus=0, **on(node)).remote(*args))

    with (
        nodes.another() as node,
        ow.Channel() as channel,
        ow.Latest() as latest,
        idle_times(channel, 0.8, 0.5),
    ):
        for number in (1, 2):
            latest.publish(number)
            assert task(use, channel, latest, number) == (number, number)
            assert channel.receive(timeout=60).value == number
            eventually(lambda: not keepers_on(node), 60)
        eventually(lambda: task(_ray.store_counters)["bytes in use"] == 0, 30)
        stats = channel.stats()
        assert (stats.sent, stats.received, stats.lost_nodes) == (2, 2, ())

        # One process has had a replica here, and the other has not.
        agents = [agent_on(node), agent_on(node)]
        ray.get([agents[0].do.remote(send_messages, channel, 1), agents[1].do.remote(int)])
        channel.receive(timeout=60)
        eventually(lambda: not keepers_on(node), 60)
        gcs = ray._private.worker.global_worker.gcs_client
        assert gcs.drain_node(node.node_id, PREEMPTION, "a test", 2**62)[0]
        time.sleep(1)
        for agent in agents:
            assert ray.get(agent.do.remote(use, channel, latest, 3)) == (2, 2)
            assert channel.receive(timeout=60).value == 3
        assert not keepers_on(node)


def test_no_message_is_lost_to_a_replica_that_retires_under_its_sender(far):
    def send_across_a_retirement(channel):
        channel.send(message(0))
        send_as_the_replica_retires(channel, message(1))
        eventually(lambda: has_left(channel), 60)
        channel.send(message(2))

    with ow.Channel() as channel, idle_times(channel, 0.5):
        channel.close_after(far(send_across_a_retirement, channel))
        for number, batch in zip(range(3), channel, strict=True):
            assert_same(batch.value, message(number))
        eventually(lambda: not link_count(channel), 60)
        assert_adds_up(stats := channel.stats())
        assert (stats.sent, stats.received, stats.lost_nodes) == (3, 3, ())
        with pytest.raises(ow.Closed):
            ray.get(far(send_messages, channel, 1))
