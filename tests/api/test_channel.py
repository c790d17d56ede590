"""Sending, receiving and closing, on one node."""

import _thread
import os
import pickle
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import ray
from arenas import memory_of
from samples import assert_same, frame, step
from support import STORE_SIZE, MiB, eventually

import obswire as ow
from obswire._memory.native import private_buffer
from obswire._shm.states import OnFull, Pattern


@ray.remote
def send_numbers(channel, name, count):
    for number in range(count):
        channel.send((name, number))
    return os.getpid()


def drain(channel):
    return [batch.copy() for batch in channel]


def test_each_senders_messages_arrive_once_and_in_order(channel):
    tasks = [send_numbers.remote(channel, name, 20_000) for name in "ab"]
    channel.close_after(tasks)
    numbers, senders = {"a": [], "b": []}, {}
    for batch in channel:
        name, number = batch.value
        numbers[name].append(number)
        senders[name] = batch.sender
    assert numbers == {name: list(range(20_000)) for name in "ab"}
    node = ray.get_runtime_context().get_node_id()
    assert [senders[name] for name in "ab"] == [(node, pid) for pid in ray.get(tasks)]


def test_received_arrays_lie_inside_the_ray_object(channel):
    channel.send(step(3))
    batch = channel.receive()
    arena = memory_of(channel)
    assert arena.nbytes == channel.stats().capacity and channel.capacity == STORE_SIZE // 8
    assert batch.zero_copy and np.shares_memory(batch["obs"], arena)
    assert channel.capacity / 4 <= channel.max_message_size < channel.capacity


def test_arrays_are_read_only_unless_asked(channel):
    channel.send(np.zeros(4))
    channel.send(np.zeros(4))
    fixed = channel.receive().value
    with pytest.raises(ValueError, match="read-only"):
        fixed[0] = 1
    with pytest.raises(ValueError, match="WRITEABLE"):
        fixed.flags.writeable = True
    batch = channel.receive(writable=True)
    batch.value[0] = 1
    assert batch.zero_copy and batch.copy().tolist() == [1, 0, 0, 0]


@pytest.mark.filterwarnings("error::obswire.RetentionWarning")
def test_threads_share_a_handle(channel):
    def send(name):
        for number in range(300):
            channel.send((name, number, np.full(number * 3000, number % 256, "u1")))

    def receive():
        return [(b[0], b[1], bool((b[2] == b[1] % 256).all())) for b in channel]

    with ThreadPoolExecutor(6) as pool:
        receivers = [pool.submit(receive) for _ in range(3)]
        list(pool.map(send, "abc"))
        channel.close()
        got = [item for receiver in receivers for item in receiver.result()]
    assert sorted(got) == [(name, number, True) for name in "abc" for number in range(300)]


def test_timeouts_and_maxsize(cluster):
    with ow.Channel("1MiB", maxsize=2) as channel:
        for timeout in (0, 0.02, 0.3):
            with pytest.raises(ow.Empty, match=f"within {timeout} s") as empty:
                channel.receive(timeout=timeout)
        channel.send(1, timeout=0)
        channel.send(2, timeout=0)
        for timeout in (0, 0.02, 0.3):
            with pytest.raises(ow.Full, match=r"2 messages .* maxsize is 2") as full:
                channel.send(3, timeout=timeout)
        assert isinstance(empty.value, queue.Empty) and isinstance(empty.value, TimeoutError)
        assert isinstance(full.value, queue.Full) and isinstance(full.value, TimeoutError)

        for bad, error in ((-1, ValueError), (float("nan"), ValueError), ("1", TypeError)):
            with pytest.raises(error, match="timeout="):
                channel.receive(timeout=bad)
            with pytest.raises(error, match="timeout="):
                channel.send(3, timeout=bad)

        threading.Timer(0.1, lambda: channel.receive().release()).start()
        channel.send(3, timeout=float("inf"))
        channel.close()
        assert drain(channel) == [2, 3]
        assert channel.stats().blocked_seconds > 0.3


@pytest.mark.parametrize("limits", [{"maxsize": 5}, {"capacity": "1MiB"}])
def test_drop_oldest_keeps_the_newest_and_counts(cluster, limits):
    with ow.Channel(on_full="drop_oldest", **limits) as channel:
        for number in range(100):
            channel.send(frame(number), timeout=0)
        channel.close()
        kept = drain(channel)
        assert len(kept) == 5 if "maxsize" in limits else 3 < len(kept) < 10
        assert_same(kept, [frame(number) for number in range(100 - len(kept), 100)])
        assert channel.stats().dropped == 100 - len(kept)


def test_the_largest_message_fits_and_a_larger_one_is_refused(cluster):
    channel = ow.Channel(4 * MiB)
    channel.send(np.ones(0, "u1"))
    overhead = channel.receive().nbytes
    room = (channel.max_message_size - overhead) // 64 * 64
    with pytest.raises(ow.TooLarge, match=f"{channel.max_message_size:,} bytes.*capacity"):
        channel.send(np.ones(room + 1, "u1"))
    for _ in range(5):
        channel.send(np.ones(room, "u1"), timeout=5)
        assert channel.receive().value.sum() == room


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ({"capacity": 0}, ValueError, "at least one byte"),
        ({"capacity": 1000}, ValueError, "bytes, not messages"),
        ({"capacity": "lots"}, ValueError, "256MiB"),
        ({"capacity": True}, TypeError, "capacity"),
        ({"capacity": "1 TB"}, ow.CapacityError, "1,000,000,000,000"),
        ({"maxsize": 0}, ValueError, "None sets no limit"),
        ({"maxsize": 1.5}, TypeError, "whole number"),
        ({"on_full": "drop"}, ValueError, "drop_oldest"),
        ({"near": "nowhere"}, ValueError, "living node"),
        ({"near": 3}, TypeError, "actor handle"),
    ],
)
def test_bad_arguments_are_named(cluster, arguments, error, text):
    with pytest.raises(error, match=text):
        ow.Channel(**arguments)


def test_close_wakes_senders_and_lets_receivers_drain(cluster):
    with ow.Channel(MiB, maxsize=1) as channel, ThreadPoolExecutor() as pool:
        channel.send("kept")
        blocked = pool.submit(channel.send, "refused")
        eventually(lambda: channel.stats().blocked_seconds)
        channel.close()
        channel.close()
        assert isinstance(blocked.exception(10), ow.Closed)
        assert "closed" in repr(channel)
        assert drain(channel) == ["kept"]
        with pytest.raises(ow.Closed):
            channel.receive(timeout=0)
        with pytest.raises(ow.Closed):
            channel.send(1)


def test_a_failed_task_breaks_the_channel_after_what_was_sent(channel):
    @ray.remote
    def fail():
        channel.send("last words")
        raise KeyError("the cause")

    with pytest.raises(TypeError, match="remote"):
        channel.close_after([1])
    channel.close_after([fail.remote(), ray.put(None)])
    with pytest.raises(RuntimeError, match="already"):
        channel.close_after([])
    batches = iter(channel)
    assert next(batches).value == "last words"
    with pytest.raises(ow.Broken, match="the cause") as broken:
        next(batches)
    assert isinstance(broken.value.__cause__, KeyError)


def test_close_after_tells_a_bad_argument_from_a_result_that_only_it_cannot_read(cluster):
    class Unreadable:
        def __reduce__(self):
            return int, ("not a number",)

    with ow.Channel(MiB) as channel:
        channel.close_after(ray.remote(lambda: Unreadable()).remote())
        assert drain(channel) == []
    with ow.Channel(MiB) as channel:
        with pytest.raises(TypeError, match="yield"):  # a generator's failure would go unnoticed
            channel.close_after(ray.remote(lambda: (yield)).remote())
        channel.close_after(ray.remote(lambda _: None).remote(Unreadable()))
        with pytest.raises(ow.Broken, match="not a number"):
            drain(channel)


def test_destroy_wakes_everyone_and_spares_views(channel):
    @ray.remote
    def wait(channel):
        channel.receive()

    channel.send(frame(1))
    image = channel.receive().value
    with pickle.loads(pickle.dumps(channel)) as other_handle:
        pass  # only the creator's `with` destroys
    waiting = wait.remote(other_handle)
    with ThreadPoolExecutor() as pool:
        thread = pool.submit(other_handle.receive)
        eventually(lambda: len(channel.stats().processes) == 2, within=60)
        channel.destroy()
        channel.destroy()
        assert isinstance(thread.exception(10), ow.Broken)
    with pytest.raises(ow.Broken):
        ray.get(waiting, timeout=10)
    for handle in (channel, other_handle):
        for use in (handle.receive, handle.stats, lambda handle=handle: handle.send(1)):
            with pytest.raises(ow.Broken, match="destroyed"):
                use()
    assert_same(image, frame(1))


def test_ctrl_c_interrupts_a_wait_and_loses_nothing(cluster):
    with ow.Channel(MiB, maxsize=1) as channel:
        for wait in (channel.receive, lambda: channel.send("second")):
            channel.stats()
            threading.Timer(0.3, _thread.interrupt_main).start()
            with pytest.raises(KeyboardInterrupt):
                wait()
            if wait == channel.receive:
                channel.send("first")
        assert channel.receive().value == "first"
        channel.send("third", timeout=0)
        assert channel.receive().value == "third"


def test_stats_say_who_holds_what(channel):
    for number in range(3):
        channel.send(frame(number))
    batch = channel.receive()
    stats = channel.stats()
    assert (stats.sent, stats.received, stats.queued, stats.held) == (3, 1, 2, 1)
    assert (stats.held_bytes, stats.queued_bytes) == (batch.nbytes, 2 * batch.nbytes)
    (row,) = stats.processes
    assert (row.pid, row.sent, row.received, row.held_bytes) == (os.getpid(), 3, 1, batch.nbytes)
    assert channel.stats().processes[0].held_seconds > row.held_seconds > 0
    *_, headings, line = str(stats).splitlines()
    assert len(headings) == len(line) and str(os.getpid()) in line and "KiB" in line
    with pytest.raises(AttributeError):
        stats.sent = 0


def test_an_arena_of_another_layout_is_refused_by_name():
    from obswire._shm import native

    memory = np.frombuffer(private_buffer(MiB), "u1")
    memory[:] = 0
    native.format_arena(memory, 1, Pattern.CHANNEL, OnFull.BLOCK, 0)
    memory[8] = 99
    with pytest.raises(ow.Broken, match=r"layout version 99.*same obswire release"):
        native.Arena(memory)
