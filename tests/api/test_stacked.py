"""Receiving several messages as columns."""

import _thread
import asyncio
import os
import threading
from itertools import islice

import numpy as np
import psutil
import pytest
import ray
from arenas import assert_adds_up, assert_every_byte_is_free
from samples import assert_same, frame, step
from support import MiB, eventually

import obswire as ow


def send_all(channel, values):
    for value in values:
        channel.send(value)


def test_groups_equal_stack_and_the_last_is_short(channel):
    send_all(channel, map(step, range(10)))
    channel.close()
    expected = [ow.stack(map(step, range(start, min(start + 4, 10)))) for start in (0, 4, 8)]
    assert_same(list(channel.stacked(4)), expected)
    with pytest.raises(ow.Closed):
        channel.receive_stacked(4)
    assert channel.stats().busy_bytes == channel.stats().held == 0


def test_a_group_may_be_larger_than_the_channel(cluster):
    with ow.Channel(MiB) as channel:
        channel.close_after(ray.remote(send_all).remote(channel, [frame(n) for n in range(40)]))
        assert_same(channel.receive_stacked(40), ow.stack(map(frame, range(40))))


@pytest.mark.parametrize(
    "values",
    [
        [{"n": 1}, {"n": 2}, {"n": 2.5}, {"n": 3}],
        [{"name": "a", "x": np.ones(2)}, {"name": "bcd", "x": np.zeros(2)}],
        [{"a": 1, "b": 2}, {"b": 3, "a": 4}],
        [{"reward": 1.0}, {"reward": None}],
    ],
)
def test_messages_that_differ_are_stacked_as_by_stack(channel, values):
    send_all(channel, values)
    np.testing.assert_equal(channel.receive_stacked(len(values)), ow.stack(values))


@pytest.mark.parametrize("is_async", [False, True])
def test_episode_statistics_are_optional(channel, is_async):
    gym = pytest.importorskip("gymnasium")
    env = gym.wrappers.RecordEpisodeStatistics(gym.make("CartPole-v1"))
    env.reset(seed=0)
    sent = []
    for _ in range(64):
        obs, reward, done, _, info = env.step(0)
        sent.append({"obs": obs, "reward": reward, "done": done, "info": info})
        if done:
            env.reset()
    send_all(channel, sent)
    if is_async:
        columns = asyncio.run(channel.receive_stacked_async(64, optional="info"))
    else:
        columns = next(channel.stacked(64, optional="info"))
    assert list(columns["info"]["episode"]) == [step["info"].get("episode") for step in sent]
    assert_same(columns["obs"], np.stack([step["obs"] for step in sent]))
    assert columns["done"].sum() > 1
    send_all(channel, sent)
    with pytest.raises(ow.ShapeError, match="optional='info'"):
        channel.receive_stacked(64)


def test_messages_with_optional_keys_go_back_as_they_were(channel):
    sent = [{"info": info} for info in [{"a": 1}, {}, {"ref": ray.put(1)}, {"a": 2, "b": "x"}]]
    send_all(channel, sent)

    async def cancel():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(channel.receive_stacked_async(9, optional="info"), 0.1)

    asyncio.run(cancel())
    assert [channel.receive(timeout=5).copy() for _ in sent] == sent


def test_ray_handles_survive(channel):
    send_all(channel, [{"ref": ray.put(number)} for number in range(3)])
    assert ray.get(list(channel.receive_stacked(3)["ref"])) == [0, 1, 2]


def test_axis_and_out(channel):
    rollouts = [np.full((5, 3), number) for number in range(6)]
    send_all(channel, rollouts)
    assert_same(channel.receive_stacked(3, axis=1), np.stack(rollouts[:3], axis=1))
    out = np.zeros((3, 5, 3), np.int64)
    assert channel.receive_stacked(3, out=out) is out
    assert_same(out, np.stack(rollouts[3:]))


def test_timeout_is_for_the_first_message_and_wait_for_the_rest(channel):
    with pytest.raises(ow.Empty):
        channel.receive_stacked(4, timeout=0.01)
    send_all(channel, range(3))
    assert channel.receive_stacked(2, wait=0, timeout=0).tolist() == [0, 1]
    assert channel.receive_stacked(4, wait=0.01).tolist() == [2]
    channel.send(3)
    threading.Timer(0.1, channel.send, [4]).start()
    assert channel.receive_stacked(2, timeout=0).tolist() == [3, 4]


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ({"n": 0}, ValueError, "at least 1"),
        ({"n": 2.0}, TypeError, "whole number"),
        ({"n": 2, "wait": -1}, ValueError, "wait="),
        ({"n": 2, "timeout": "1"}, TypeError, "timeout="),
        ({"n": 2, "axis": "x"}, TypeError, "axis"),
        ({"n": 2, "out": "x"}, (TypeError, ow.ShapeError), "out"),
    ],
)
def test_bad_arguments_take_nothing(channel, arguments, error, text):
    channel.send(1)
    with pytest.raises(error, match=text):
        channel.receive_stacked(**arguments)
    assert channel.receive(timeout=0).value == 1


def test_a_shape_error_loses_nothing(channel):
    send_all(channel, [np.full(size, number) for number, size in enumerate([2, 2, 3, 2, 2])])
    with pytest.raises(ow.ShapeError, match="item 2") as raised:
        channel.receive_stacked(100)
    assert [value[0] for value in raised.value.consumed] == [0, 1, 2]
    assert channel.stats().queued == 2
    assert channel.receive_stacked(2).tolist() == [[3, 3], [4, 4]]


def test_a_message_that_cannot_be_read_fails_alone(channel):
    class Unreadable:
        def __reduce__(self):
            return int, ("not a number",)

    send_all(channel, [0, Unreadable(), 2])
    with pytest.raises(ValueError, match="not a number"):
        channel.receive_stacked(3)
    assert channel.receive_stacked(2).tolist() == [0, 2]


@pytest.mark.parametrize("make", [step, lambda number: {"text": str(number)}])
def test_after_an_interrupt_any_process_can_receive_the_messages(channel, make):
    send_all(channel, map(make, range(5)))
    threading.Timer(0.3, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        channel.receive_stacked(8)
    stats = channel.stats()
    assert (stats.queued, stats.received) == (5, 0)

    @ray.remote
    def receive(channel):
        return [(batch.copy(), batch.sender.pid) for batch in islice(channel, 5)]

    assert_same(ray.get(receive.remote(channel)), [(make(n), os.getpid()) for n in range(5)])


def test_a_cancelled_group_that_the_channel_cannot_hold_comes_next_all_the_same(cluster):
    async def scenario(channel):
        receiving = asyncio.create_task(channel.receive_stacked_async(100))
        for number in range(30):
            await channel.send_async(frame(number))
        receiving.cancel()
        await asyncio.wait([receiving])
        assert ow.wait([channel], timeout=0) == [channel]
        first = channel.receive(timeout=0).copy()
        channel.close()
        return [first, *[each async for group in channel.stacked(7) for each in group]]

    with ow.Channel(MiB) as channel:
        assert_same(asyncio.run(scenario(channel)), [frame(number) for number in range(30)])
        assert_adds_up(channel.stats())


def test_a_failed_task_is_reported_after_the_last_group(channel):
    send_all(channel, range(3))
    channel.close_after(ray.remote(lambda: 1 / 0).remote())
    groups = channel.stacked(8)
    assert next(groups).tolist() == [0, 1, 2]
    with pytest.raises(ow.Broken, match="ZeroDivisionError"):
        next(groups)


def test_a_killed_receiver_leaks_nothing(cluster):
    @ray.remote(num_cpus=0)
    class Learner:
        def run(self, channel):
            for _ in channel.stacked(1000):
                pass

    with ow.Channel(4 * MiB) as channel:
        learner = Learner.remote()
        learner.run.remote(channel)
        send_all(channel, map(frame, range(300)))
        (row,) = (row for row in channel.stats().processes if row.pid != os.getpid())
        psutil.Process(row.pid).kill()
        eventually(lambda: len(channel.stats().processes) == 1)
        stats = channel.stats()
        assert_adds_up(stats)
        assert stats.busy_bytes == 0
        for _ in range(stats.queued):
            channel.receive(timeout=0).release()
        assert_every_byte_is_free(channel)
