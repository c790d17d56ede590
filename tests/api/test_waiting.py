"""Waiting costs little however many wait, and ends when it should. These tests count work."""

import asyncio
import contextlib
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import ray
from arenas import CAN_FORK, Forks, in_keeper, joined_to, keeper_of
from support import MiB, eventually

import obswire as ow
import obswire.queue
from obswire._client.connection import Connection
from obswire._shm import native, sleeping
from obswire._shm.states import Outcome

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
forking = pytest.mark.skipif(not CAN_FORK, reason="it forks")


@contextlib.contextmanager
def counting(owner, name):
    """Count the calls of a method, in a list of their arguments."""
    calls, original = [], getattr(owner, name)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, lambda *args: (calls.append(args), original(*args))[1])
        yield calls


@contextlib.contextmanager
def paused(process):
    process.suspend()
    try:
        yield
    finally:
        process.resume()


# ---- ow.wait ----


def test_wait_gives_those_with_a_message_or_an_end_and_takes_nothing(cluster):
    with ow.Channel() as first, ow.Channel() as second, ow.Channel() as third:
        channels = [first, second, third]
        assert ow.wait(channels, timeout=0) == ow.wait(channels, timeout=0.05) == ow.wait([]) == []
        threading.Timer(0.1, second.send, [1]).start()
        assert ow.wait(channels) == ow.wait(iter(channels), timeout=0) == [second]
        first.close()
        third.destroy()
        assert ow.wait(channels) == channels
        assert second.receive(timeout=0).value == 1


def test_wait_sleeps_rather_than_polls(channel):
    with ow.Channel() as other, counting(ow.Channel, "_watch") as looks:
        assert ow.wait([channel, other], timeout=1) == []
    assert len(looks) <= 30  # each of the two sleeps ends four times a second


def test_wait_names_a_bad_argument(channel):
    channel.send(1)
    with ow.Latest() as latest:
        for handles, text in [(channel, "list"), ([1], "not a int"), ([latest], "newer_than")]:
            with pytest.raises(TypeError, match=text):
                ow.wait(handles)
    assert channel.stats().queued == 1


def test_a_task_in_wait_gives_up_its_cpu(channel):
    everything = ray.remote(num_cpus=4)
    waiting = everything(lambda c: (c.send(0), c.receive(), len(ow.wait([c])))[2]).remote(channel)
    eventually(lambda: channel.stats().received, within=60)
    everything(lambda c: c.send(1)).remote(channel)
    assert ray.get(waiting, timeout=60) == 1


# ---- Many waiters ----


def test_a_first_receive_that_is_polled_joins_once(channel):
    async def poll():
        while True:
            with contextlib.suppress(TimeoutError):
                return (await asyncio.wait_for(channel.receive_async(), 0.001)).value

    ray.get(ray.remote(lambda channel: channel.send("here")).remote(channel))
    keeper = keeper_of(channel)
    keeper.suspend()
    threading.Timer(0.3, keeper.resume).start()
    with counting(Connection, "_join") as joins:
        assert asyncio.run(poll()) == "here"
    assert len(joins) == 1


@pytest.mark.parametrize(("side", "waiters"), [("send", 6400), ("receive", 1600)])
def test_a_message_costs_the_same_however_many_coroutines_wait(cluster, side, waiters):
    async def scenario(channel):
        if side == "send":
            await channel.send_async(None)
        start = channel.receive_async if side == "receive" else lambda: channel.send_async(None)
        tasks = [asyncio.create_task(start()) for _ in range(waiters)]
        await asyncio.sleep(0.1)
        with counting(sleeping.Sleep, "wait_async") as naps:
            for task in tasks[:20]:  # they are served in the order in which they came
                channel.send(None) if side == "receive" else channel.receive().release()
                await task
        assert sum(task.done() for task in tasks) == 20
        return len(naps)

    with ow.Channel(MiB, maxsize=1) as channel:
        joined_to(channel)
        assert asyncio.run(scenario(channel)) < 200


def test_a_message_wakes_one_receiver_but_every_watcher(cluster):
    with ow.Channel(MiB) as channel, ThreadPoolExecutor(8) as threads:
        arena = joined_to(channel).arena
        receivers = [threads.submit(native.Lease(arena).take(False).sleep, 60) for _ in range(6)]
        time.sleep(1)  # for all of them to fall asleep
        channel.send(1)
        eventually(lambda: any(receiver.done() for receiver in receivers))
        time.sleep(0.2)
        assert sum(receiver.done() for receiver in receivers) == 1

        channel.receive().release()
        watchers = [threads.submit(arena.watch(0).sleep, 60) for _ in range(2)]
        time.sleep(0.2)
        channel.send(2)
        eventually(lambda: all(watcher.done() for watcher in watchers))


# ---- Timeouts ----


def test_a_task_that_polls_sleeps_by_itself_and_calls_the_keeper_seldom(channel):
    @ray.remote
    def poll(channel):
        joined_to(channel)
        start = time.monotonic()
        with counting(sleeping.Get, "block") as calls:
            for _ in range(200):
                with pytest.raises(ow.Empty):
                    channel.receive(timeout=0.001)
        return [get.seconds for (get,) in calls], time.monotonic() - start

    timeouts, seconds = ray.get(poll.remote(channel))
    assert 0 < len(timeouts) <= seconds / 0.05 + 1 and max(timeouts) <= 0.001


def test_get_ends_in_time_when_every_version_is_replaced_as_it_reads(cluster):
    with ow.Latest() as latest:
        latest.publish(1)
        joined = joined_to(latest)
        always_stale = SimpleNamespace(
            is_attached=True,
            queued_bytes=0,
            check=joined.arena.check,
            watch=joined.arena.watch,
            copy_newest=lambda *_: Outcome.STALE,
        )
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Connection, "arena", always_stale)
            with pytest.raises(ow.Empty):
                latest.get(timeout=0.05)


def test_readers_finish_while_a_large_value_is_republished_without_pause(cluster):
    def publish(latest):
        value = np.zeros(3 * MiB, np.uint8)
        with contextlib.suppress(ow.Closed):
            while True:
                value[:] = latest.version % 251
                latest.publish(value)

    def read(latest):
        for _ in range(20):
            version, value = asyncio.run(latest.get_async(timeout=60))
            assert value.min() == value.max() == (version - 1) % 251

    with ow.Latest(10 * MiB) as latest, ThreadPoolExecutor() as threads:
        publisher = threads.submit(publish, latest)
        try:
            list(threads.map(read, [latest] * 3))
        finally:
            latest.close()
        publisher.result()


# ---- Others that stop or leave ----


@forking
def test_what_is_counted_can_be_taken(cluster):
    def send_without_ringing(channel):
        native.die_at("send: queued")
        channel.send("unannounced")

    queue = obswire.queue.Queue(capacity=MiB)
    with pytest.raises(obswire.queue.Empty):
        queue.get_nowait()
    with Forks(queue._items) as forks, paused(keeper_of(queue._items)):  # or it would ring
        assert forks.end(forks.start(send_without_ringing), patience=30) < 0
        assert (queue.qsize(), queue.get_nowait()) == (1, "unannounced")
    queue.shutdown()


@forking
def test_only_a_death_with_the_lock_costs_a_rebuild(cluster):
    def hold_and_die(channel, step):
        _kept = channel.receive()
        native.die_at(step)
        channel.send(None)

    with ow.Channel(4 * MiB) as channel, Forks(channel) as forks:
        for number in range(1000):
            channel.send(number)
        for step, rebuilds in [("never", 0), ("send: written", 0), ("send: locked", 1)]:
            forks.end(forks.start(hold_and_die, step), patience=30)
            eventually(lambda: [row.pid for row in channel.stats().processes] == [os.getpid()])
            assert joined_to(channel).arena.rebuilds == rebuilds
            assert channel.stats().held == channel.stats().busy_bytes == 0


@forking
def test_a_channel_whose_lock_is_stuck_does_not_stall_its_keepers_others(channel):
    def die_with_the_lock(channel):
        native.die_at("send: locked")
        channel.send(None)

    def churn(channel):
        while True:
            channel.send(None)
            channel.receive().release()

    def cannot_pack():
        process.suspend()
        time.sleep(0.01)
        if not (stuck := isinstance(native.stats(arena, False), native.Wait)):
            process.resume()
        return stuck

    with ow.Channel(MiB) as stuck, Forks(stuck) as churners, Forks(channel) as forks:
        arena = joined_to(stuck).arena
        process = psutil.Process(churners.start(churn).pid)
        eventually(cannot_pack, within=120)
        forks.end(forks.start(die_with_the_lock), patience=30)
        channel.send(np.ones(2 * MiB, np.uint8), timeout=30)  # it takes a recovery and a move
        with ow.Channel() as another:
            another.send(1)
        assert channel.stats().queued == 1


# ---- close_after ----


def test_close_after_can_ignore_failures(channel):
    @ray.remote
    def send_last(channel, failed):
        ray.wait(failed)
        time.sleep(0.5)
        channel.send("after the failure")

    failed = ray.remote(lambda: 1 / 0).remote()
    with pytest.raises(ValueError, match="ignore"):
        channel.close_after(failed, on_failure="skip")
    channel.close_after([failed, failed, send_last.remote(channel, [failed])], on_failure="ignore")
    assert [batch.copy() for batch in channel] == ["after the failure"]


@pytest.mark.parametrize("nbytes", [0, MiB])
def test_close_after_unpickles_no_result(channel, nbytes):
    class Importer:
        def __reduce__(self):
            return __import__, ("tabnanny",)

    channel.close_after(ray.remote(lambda: (Importer(), np.ones(nbytes, np.uint8))).remote())
    assert list(channel) == []
    assert not in_keeper(channel, lambda _: "tabnanny" in sys.modules)
