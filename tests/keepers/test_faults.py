"""Broken connections and dead keepers between nodes."""

import asyncio
import contextlib
import random
import time

import numpy as np
import psutil
import pytest
import ray
from arenas import assert_adds_up, in_keeper, joined_to
from cluster_soak import Soak, break_connections
from samples import assert_same
from support import RAY_VERSION, MiB, eventually

import obswire as ow
import obswire.queue
from keepers.clusters import MARKS, has_left, message, noise, send_messages, send_until_full
from obswire._errors import Broken
from obswire._keepers.answers import Answers
from obswire._transport import session

pytestmark = MARKS

WHEN = ("before", "after")


def sabotage(keeper, seed):
    """Have a keeper break its connections before and after each kind of call, and at random."""
    if hasattr(keeper, "faults"):
        return
    keeper.faults, dice = [], random.Random(seed)

    async def failing(kind, work):
        untried = [when for when in WHEN if (kind, when) not in keeper.faults]
        when = untried[0] if untried else dice.choices([*WHEN, None], [1, 1, 25])[0]
        if when is None:
            return await work()
        keeper.faults.append((kind, when))
        try:
            if when == "before":
                raise AssertionError("this reply is lost with the connection")
            return await work()
        finally:
            break_connections()

    deliver, open_site = keeper._deliver, keeper._open
    keeper._deliver = lambda call, *rest: failing(call.method, lambda: deliver(call, *rest))
    keeper._open = lambda make: failing("open", lambda: open_site(make))


def mend(keeper):
    vars(keeper).pop("_deliver", None)
    vars(keeper).pop("_open", None)
    return set(vars(keeper).pop("faults", ()))


@pytest.fixture
def keepers(far, far_node):
    """The actors of this process's keeper, and of the one that it has on the far node."""
    with ow.Latest() as latest:  # while it is read, the far keeper stays
        ray.get(far(lambda latest: latest.version, latest))
        node = far_node.node_id
        yield latest._home.actor, in_keeper(latest, lambda _: session.current().keepers[node])


@contextlib.contextmanager
def sabotaged(actor, seed, kinds):
    ray.get(actor.__ray_call__.remote(sabotage, seed))
    try:
        yield
    finally:
        faults = ray.get(actor.__ray_call__.remote(mend))
    assert faults >= {(kind, when) for kind in kinds.split() for when in WHEN}


def test_calls_to_an_outpost_act_once_whenever_they_fail(keepers, far):
    kinds = "open arena_ref collect census raise_flags mirror"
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


def test_calls_to_the_home_act_once_whenever_they_fail(keepers, far):
    def use(channel, queue, latest):
        channel.send("by an outpost")
        for number in range(20):
            queue.put(message(number))
        queue.put_nowait_batch([20, 21])
        assert len(queue) == 22
        assert_same([queue.get() for _ in range(20)], [message(number) for number in range(20)])
        assert queue.get_nowait_batch(2) == [20, 21]
        with pytest.raises(obswire.queue.Empty):
            queue.get(timeout=0.5)
        assert [latest.publish(number) for number in range(3)] == [1, 2, 3]
        channel.close()
        stacks = [channel.receive_stacked(25).tolist() for _ in range(4)]
        return [number for stack in stacks for number in stack], [each.copy() for each in channel]

    kinds = "open arena_on send send_all counts receive receive_all close close_after failure"
    with sabotaged(keepers[0], 2, kinds), ow.Channel() as channel, ow.Latest() as latest:
        queue = obswire.queue.Queue()
        for number in range(100):
            channel.send(number)
        using = far(use, channel, queue, latest)
        channel.close_after(using)
        assert ray.get(using) == (list(range(100)), ["by an outpost"])
        assert len(queue) == 0


def test_a_late_delivery_of_a_settled_call_does_nothing():
    async def scenario():
        answers, runs = Answers(), []

        async def work():
            runs.append(None)
            return len(runs)

        assert await asyncio.gather(answers.once(7, work), answers.once(7, work)) == [1, 1]
        answers.settle([7])
        with pytest.raises(Broken):
            await answers.once(7, work)
        assert await answers.once(8, work) == 2

    asyncio.run(scenario())


def test_a_keeper_forgets_the_answers_that_have_arrived(far):
    def kept(keeper):
        return len(keeper._answers._answers)

    with ow.Channel() as channel:
        before = ray.get(channel._home.actor.__ray_call__.remote(kept))
        channel.send(noise(MiB))
        ray.get(far(lambda channel: channel.receive().release(), channel))
        eventually(lambda: ray.get(channel._home.actor.__ray_call__.remote(kept)) <= before, 30)


def test_the_losses_of_a_killed_outpost_are_counted_exactly(far):
    def fill(channel):
        return send_until_full(channel, noise(120_000)), joined_to(channel).keeper_process[0]

    def send_unheard_of(channel, pid):
        outpost = psutil.Process(pid)
        outpost.suspend()
        for _ in range(3):
            channel.send((-2, None), timeout=0)
        outpost.kill()

    with ow.Channel(4 * MiB) as channel:
        count, pid = ray.get(far(fill, channel))
        numbers = [channel.receive()[0] for _ in range(count // 2)]
        eventually(lambda: ray.get(far(lambda c: c._connection.arena.queued < 10, channel)), 60)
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


def test_an_outpost_that_is_killed_while_it_starts_is_replaced(keepers, far):
    def doom(keeper):
        keeper._open = lambda _make: psutil.Process().kill()

    ray.get(keepers[1].__ray_call__.remote(doom))
    with ow.Channel() as channel:
        ray.get(far(lambda channel: channel.send(np.arange(3)), channel))
        assert channel.receive(timeout=60).value.tolist() == [0, 1, 2]
        assert not ray.get(far(has_left, channel))
        assert channel.stats().lost_nodes == ()


def test_the_error_gives_rays_cause_of_a_death(nodes, monkeypatch):
    monkeypatch.setenv("RAY_memory_usage_threshold", "0.001")
    with nodes.another() as node, pytest.raises(ow.Broken, match=r"(?is)Ray says.*\bmemory"):
        ow.Channel(near=node.node_id).receive(timeout=120)


@pytest.mark.slow
@pytest.mark.skipif(RAY_VERSION < (2, 51), reason="Ray kills the actors of an owner that is reset")
def test_a_short_soak(nodes):
    stats = Soak(faults=10, seed=0, link=None).run()
    assert stats.received > 0 and len(stats.lost_nodes) == 1
