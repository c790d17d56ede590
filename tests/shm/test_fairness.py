"""Nobody starves, waiting is free, and a slow learner costs no memory."""

import contextlib
import itertools
import os
import time
from collections import Counter

import numpy as np
import psutil
import pytest
import ray
from arenas import (
    CAN_FORK,
    Forks,
    assert_adds_up,
    identify,
    message,
    shared_counters,
)
from support import MiB, eventually

import obswire as ow
from obswire._memory.native import private_buffer
from obswire._shm import native
from obswire._shm.states import OnFull, Outcome, Pattern

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
forking = pytest.mark.skipif(not CAN_FORK, reason="so many processes must be forked")

PATIENCE, LAPSE = 0.001, 2.0  # as in ext/queue/line.c


# ---- The line of blocked senders, one attempt at a time ----


def smallest_arena(on_full="block"):
    """An arena in private memory."""
    memory = np.frombuffer(private_buffer(64 * 1024), np.uint8)
    memory[:] = 0
    native.format_arena(memory, int.from_bytes(os.urandom(7)), Pattern.CHANNEL, OnFull(on_full), 0)
    return native.Arena(memory)


def acquire(lease, size):
    return lease.acquire(size, 0, False, False)


def try_to_queue(arena, size):
    lease = native.Lease(arena)
    return acquire(lease, size) is Outcome.DONE and lease.commit(0) is Outcome.DONE


def take(arena):
    lease = native.Lease(arena)
    assert lease.take(False) is Outcome.DONE
    return lease


def has_rung(wait):
    """A sleep on a bell that has rung ends at once, and any other lasts its full time."""
    start = time.monotonic()
    wait.sleep(20)
    return time.monotonic() - start < 19


def test_room_is_saved_up_for_the_sender_at_the_front():
    arena = smallest_arena()
    while try_to_queue(arena, 1024):
        pass
    large = native.Lease(arena)
    while acquire(large, arena.max_message_size) is not Outcome.DONE:
        time.sleep(2 * PATIENCE)
        take(arena).free()
        assert not try_to_queue(arena, 1024)


def test_only_a_few_small_messages_pass_a_front_that_has_waited():
    arena = smallest_arena()
    while try_to_queue(arena, 2048):
        pass
    large = native.Lease(arena)
    assert acquire(large, arena.max_message_size) is not Outcome.DONE
    time.sleep(2 * PATIENCE)
    passed = 0
    while acquire(large, arena.max_message_size) is not Outcome.DONE:
        take(arena).free()
        while try_to_queue(arena, 64):
            passed += 1
    assert passed < 16  # COLLECT_EVERY in ext/queue/send.c


@pytest.mark.slow
def test_a_sender_that_stopped_in_line_loses_its_turn_and_may_come_back():
    arena = smallest_arena()
    while try_to_queue(arena, 1024):
        pass
    stopped, running, large = native.Lease(arena), native.Lease(arena), arena.max_message_size
    assert acquire(stopped, 1024) is not Outcome.DONE
    time.sleep(LAPSE + 0.1)

    wait = acquire(running, large)
    take(arena).free()
    assert has_rung(wait)
    running.free()
    assert acquire(stopped, 1024) is Outcome.DONE


def test_a_message_put_back_wakes_a_sender_that_can_drop_it():
    arena = smallest_arena("drop_oldest")
    large, sender = arena.max_message_size, native.Lease(arena)
    being_copied = [native.Lease(arena), native.Lease(arena)]
    for lease in being_copied:
        assert try_to_queue(arena, large) and lease.take(True) is Outcome.DONE
    wait = acquire(sender, large)
    assert being_copied[0].put_back() is Outcome.DONE
    assert has_rung(wait)
    assert acquire(sender, large) is Outcome.DONE


def test_senders_and_receivers_together_cannot_keep_every_descriptor():
    arena = smallest_arena()
    slots = []
    while acquire(slot := native.Lease(arena), 64) is Outcome.DONE and slot.lendable:
        slots.append(slot)
    slot.free()
    batches = []
    while try_to_queue(arena, 64) and (batch := take(arena)).lendable:
        batches.append(batch)
    del batch
    assert all(slot.keep() is Outcome.DONE for slot in slots)
    assert try_to_queue(arena, 64)


# ---- Many processes ----


def use_two_cores():
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])


def send_until_closed(channel, sender, nbytes, sent):
    use_two_cores()
    with contextlib.suppress(ow.Closed):
        for number in itertools.count():
            channel.send(message(sender, number, nbytes))
            sent[sender] += 1


def receive_until_closed(channel, counts, sums, seconds_each=0.0):
    use_two_cores()
    last = {}
    for batch in channel:
        sender, number = identify(batch.value)
        assert number > last.get(sender, -1)
        last[sender] = number
        counts[sender] += 1
        sums[sender] += number
        if seconds_each:
            time.sleep(seconds_each)


@forking
@pytest.mark.slow
def test_32_senders_and_4_receivers_deliver_everything_and_none_starves(cluster):
    sent = shared_counters(32)
    counts, sums = shared_counters(2 * 4 * 32).reshape(2, 4, 32)
    with ow.Channel("1MiB") as channel, Forks(channel) as forks:
        processes = [forks.start(send_until_closed, i, 8192, sent) for i in range(32)]
        eventually(lambda: len(channel.stats().processes) == 32, within=60)
        head_start = sent.copy()
        processes += [forks.start(receive_until_closed, counts[i], sums[i]) for i in range(4)]
        eventually(lambda: sent.sum() > 50_000, within=200)
        channel.close()
        assert [forks.end(process, patience=60) for process in processes] == [0] * 36

        assert counts.sum(axis=0).tolist() == sent.tolist()
        assert sums.sum(axis=0).tolist() == (sent * (sent - 1) // 2).tolist()
        shares = sent - head_start
        assert shares.min() > shares.mean() / 10
        assert channel.stats().blocked_seconds > 0


@forking
@pytest.mark.slow
def test_small_messages_do_not_starve_a_large_one(cluster):
    sent, counts, sums = shared_counters(3 * 5).reshape(3, 5)
    with ow.Channel("1MiB") as channel, Forks(channel) as forks:
        forks.start(receive_until_closed, counts, sums, 0.0005)
        for sender in range(4):
            forks.start(send_until_closed, sender, 8192, sent)
        for number in range(5):
            # The small ones have had the time to fill the channel again.
            enough = sent.sum() + channel.capacity // 8192
            eventually(lambda enough=enough: sent.sum() > enough, within=60)
            channel.send(message(4, number, channel.max_message_size - 4096), timeout=30)
        eventually(lambda: counts[4] == 5, within=60)


# ---- In Ray's workers ----


def share_of_a_core_while_waiting(channel):
    """Of this thread alone, since Ray's own threads are never quite idle."""
    with pytest.raises(ow.Empty):
        channel.receive(timeout=0.3)  # joining is not waiting
    start, used = time.monotonic(), time.thread_time()
    with pytest.raises(ow.Empty):
        channel.receive(timeout=3)
    return (time.thread_time() - used) / (time.monotonic() - start)


@pytest.mark.slow
def test_an_idle_receiver_uses_under_a_hundredth_of_a_core(channel):
    in_a_task = ray.remote(share_of_a_core_while_waiting).remote(channel)
    assert share_of_a_core_while_waiting(channel) < 0.01
    assert ray.get(in_a_task) < 0.01


def resident_bytes():
    return psutil.Process().memory_info().rss


@ray.remote
def flood(channel, sender):
    """Send until the channel closes. Returns how many were sent, and how this process grew."""
    channel.send(message(sender, 0, MiB // 4))
    sent, resident = 1, resident_bytes()
    with contextlib.suppress(ow.Closed):
        while True:
            channel.send(message(sender, sent, MiB // 4))
            sent += 1
    return sent, resident_bytes() - resident


@pytest.mark.slow
@pytest.mark.parametrize("on_full", ["block", "drop_oldest"])
def test_four_fast_senders_and_a_slow_learner(cluster, on_full):
    with ow.Channel("4MiB", on_full=on_full) as channel:
        floods = [flood.remote(channel, sender) for sender in range(4)]
        started = set()
        while len(started) < 4:
            started.add(identify(channel.receive(timeout=60).value)[0])
            time.sleep(0.02)

        resident, last, shares = resident_bytes(), {}, Counter()
        for batch in itertools.islice(channel, 300):  # 75 MiB
            sender, number = identify(batch.value)
            assert number > last.get(sender, -1)
            if on_full == "block" and sender in last:
                assert number == last[sender] + 1
            last[sender] = number
            shares[sender] += 1
            time.sleep(0.003)
        batch.release()
        channel.close()
        sent, growth = zip(*ray.get(floods), strict=True)

        stats = channel.stats()
        assert_adds_up(stats)
        assert stats.sent == sum(sent)
        assert max(*growth, resident_bytes() - resident) < channel.capacity + 8 * MiB
        if on_full == "block":
            assert stats.dropped == 0 and stats.blocked_seconds > 0
            assert min(shares[sender] for sender in range(4)) > 300 / 4 / 3
        else:
            assert stats.dropped > 0
            assert len(shares) == 4
