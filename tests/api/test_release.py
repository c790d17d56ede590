"""Live views are never overwritten, and keeping them never blocks a sender."""

import gc
import os
import random
import warnings

import numpy as np
import psutil
import pytest
import ray
from arenas import joined_to
from samples import assert_same, frame
from support import MiB, eventually

import obswire as ow
from obswire._cli.demo.store import StoreWatch
from obswire._shm import native

ignore_retention = pytest.mark.filterwarnings("ignore::obswire.RetentionWarning")


def test_release_says_whether_the_block_is_free(channel):
    channel.send({"obs": np.arange(10)})
    batch = channel.receive()
    part = batch["obs"][2:]
    assert (batch.release(), batch.release()) == (False, False)
    assert channel.stats().held == 1
    del part
    assert batch.release() is True
    assert channel.stats().held == 0

    assert repr(batch) == "<Batch: released>"
    for name in ("value", "buffer", "nbytes", "sender", "zero_copy"):
        with pytest.raises(ow.Released, match=r"batch\.copy\(\)"):
            getattr(batch, name)
    for use in (batch.copy, batch.to_arrow, batch.to_torch, batch.__enter__, lambda: batch["obs"]):
        with pytest.raises(ow.Released):
            use()


def test_every_way_of_finishing_with_a_batch_frees_it(channel):
    for _ in range(5):
        channel.send(np.arange(10))
    channel.receive()
    with channel.receive() as in_block:
        assert in_block.value.sum() == 45
    channel.close()
    first = next(iter(channel))
    assert first.nbytes and first.release()
    looped = list(channel)
    assert len(looped) == 2 and channel.stats().held == 0


def test_a_kept_slice_outlives_a_hundred_turns_of_the_channel(cluster):
    with ow.Channel(MiB) as channel:
        channel.send(frame(1))
        with channel.receive() as batch:
            kept, buffer = batch.value[100:], batch.buffer
        before = bytes(buffer)
        for number in range(2, 1100):
            channel.send(frame(number))
            channel.receive().release()
        assert_same(kept, frame(1)[100:])
        assert buffer == before


def test_the_sender_may_overwrite_its_array_at_once(channel):
    image = frame()
    for number in range(20):
        image[:] = frame(number)
        channel.send(image)
    for number in range(20):
        assert_same(channel.receive().value, frame(number))


@pytest.mark.slow
def test_a_learner_keeps_ten_thousand_frames_in_a_small_store(channel):
    @ray.remote
    def act(channel):
        for number in range(10_000):
            channel.send({"obs": frame(number), "reward": 0.0})

    store = StoreWatch()
    channel.close_after(act.remote(channel))
    with pytest.warns(ow.RetentionWarning, match=r"batch\.copy\(\)") as caught:
        frames = [batch["obs"] for batch in channel]
    assert [warning.filename for warning in caught] == [__file__]
    assert len(frames) == 10_000
    assert all(np.array_equal(image, frame(number)) for number, image in enumerate(frames))
    stats = channel.stats()
    assert stats.held + stats.copied == 10_000 and stats.held_bytes < channel.capacity
    assert store.overflows() == []


@ignore_retention
def test_keeping_a_small_column_of_large_batches_keeps_little(cluster):
    value = {"obs": np.ones(8_000_000, "u1"), "reward": np.zeros(256)}
    with ow.Channel(40 * MiB) as channel:
        rewards = []
        for number in range(60):
            value["reward"][:] = number
            channel.send(value, timeout=10)
            rewards.append(channel.receive()["reward"])
            if number == 10:
                early = psutil.Process().memory_info().rss
        assert psutil.Process().memory_info().rss - early < 50 * MiB
        assert [column[-1] for column in rewards] == list(range(60))
        assert all(column.ctypes.data % 64 == 0 for column in rewards)
        (row,) = channel.stats().processes
        assert (row.pid, row.held) == (os.getpid(), 3) and row.held_bytes > 24_000_000


@ignore_retention
@pytest.mark.parametrize("on_full", ["block", "drop_oldest"])
def test_no_pattern_of_kept_views_blocks_a_sender(cluster, on_full):
    chance = random.Random(0)
    with ow.Channel(MiB, on_full=on_full) as channel:
        largest = channel.max_message_size - 1024
        kept = {}
        for number in range(20_000):
            size = chance.choice([1, 1, 100, 5000, chance.randrange(largest), largest])
            channel.send(np.full(size, number % 251, "u1"), timeout=0)
            batch = channel.receive(timeout=0)
            if batch.zero_copy and chance.random() < (0.9 if size < 200 else 0.1):
                kept[number] = batch.value
            batch.release()
            while kept and chance.random() < 0.2:
                old = chance.choice(list(kept))
                assert (kept.pop(old) == old % 251).all()
        stats = channel.stats()
        assert stats.dropped == 0 and 0 < stats.copied < 20_000


@ignore_retention
def test_lending_resumes_when_views_are_dropped(cluster):
    with ow.Channel(MiB) as channel:
        kept = []
        for number in range(3000):  # more than there are descriptors
            channel.send(number, timeout=0)
            kept.append(channel.receive())
        assert kept[0].zero_copy and not kept[-1].zero_copy
        assert [batch.value for batch in kept] == list(range(3000))
        kept.clear()
        channel.send(frame())
        assert channel.receive().zero_copy


def test_the_warning_as_an_error_loses_no_message(cluster):
    with ow.Channel(MiB) as channel, warnings.catch_warnings():
        warnings.simplefilter("error", ow.RetentionWarning)
        kept = []
        with pytest.raises(ow.RetentionWarning):
            for number in range(100):
                channel.send(frame(number))
                kept.append(channel.receive())
        assert_same(channel.receive(timeout=0).value, frame(number))


@pytest.mark.slow
@pytest.mark.parametrize("count", [50_000, pytest.param(1_000_000, marks=pytest.mark.exhaustive)])
def test_changing_keys_leave_nothing_behind(channel, count):
    process = psutil.Process()
    descriptors = process.num_handles if os.name == "nt" else process.num_fds
    for number in range(count):
        channel.send({f"agent {number}": number})
        assert channel.receive().value == {f"agent {number}": number}
        if number == count // 10:
            heap, opened = process.memory_info().rss, descriptors()
    assert process.memory_info().rss - heap < 8 * MiB
    assert descriptors() <= opened + 4


def test_a_view_that_only_the_garbage_collector_can_free_is_released(channel):
    channel.send(np.zeros(3))
    cycle = [channel.receive().value, channel.reserve(np.zeros(3))]
    cycle[1].__enter__()
    channel.send(np.zeros(3))
    cycle += [cycle, channel.receive()]
    del cycle
    gc.collect()
    assert channel.stats().held == channel.stats().busy_bytes == 0


def test_an_ended_channel_gives_its_memory_back_while_a_lease_without_a_block_lives(cluster):
    """A receive that failed leaves such a lease in its traceback, which may lie in a cycle."""
    before = ow.safe_capacity()
    with ow.Channel("8MiB") as channel:
        empty = native.Lease(joined_to(channel).arena)
        channel.send(np.arange(3))
        kept = channel.receive().value
    assert kept.tolist() == [0, 1, 2] and ow.safe_capacity() < before
    del kept
    eventually(lambda: ow.safe_capacity() >= before)
    with pytest.raises(ow.Broken):
        empty.take(False)
