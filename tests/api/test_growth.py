"""A channel of the default capacity takes what it needs, and gives it back."""

import contextlib
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import ray
from arenas import MOVE_STEPS, assert_adds_up, drain, identify, in_keeper, memory_of, message
from moves import generation, move, soak
from samples import assert_same, frame
from support import STORE_SIZE, MiB, eventually, run_program

import obswire as ow
import obswire.queue
from obswire._cli.demo.store import StoreWatch
from obswire._memory.admission import measure_node
from obswire._memory.sizing import MIN_CAPACITY
from obswire._shm import native
from obswire._shm.states import NoRow

LIMIT = STORE_SIZE // 8


def fill(channel, value):
    """Send until the channel is full, and return how many messages it then holds."""
    with contextlib.suppress(ow.Full):
        while True:
            channel.send(value, timeout=0)
    return channel.stats().queued


@contextlib.contextmanager
def all_room_taken_but(nbytes):
    """This may take several channels, since each needs one free piece of the store."""
    with contextlib.ExitStack() as fillers:
        while (spare := ow.safe_capacity() - nbytes) >= MIN_CAPACITY:
            fillers.enter_context(ow.Channel(spare))
        yield


def in_the_store(channel):
    return sum(a.capacity for a in measure_node().arenas if a.name == channel._settings.id)


def test_what_a_channel_has_held_does_not_limit_its_next_message(channel):
    size = 8 * MiB
    with pytest.raises(ow.TooLarge):
        while True:
            channel.send(np.zeros(size, np.uint8), timeout=20)
            assert len(channel.receive().value) == size
            size += size // 10
    assert size > 0.18 * STORE_SIZE


def test_a_stream_that_is_received_stays_small(channel):
    for number in range(200):
        channel.send(frame(number))
        channel.receive().release()
    assert channel.stats().capacity == in_the_store(channel) < 2 * MiB
    assert channel.capacity == channel.stats().max_capacity == LIMIT


@pytest.mark.parametrize("nbytes", [8, 100_000, 3 * MiB])
def test_it_queues_as_much_as_a_fixed_channel_of_its_limit(channel, nbytes):
    value = np.zeros(nbytes, np.uint8)
    with ow.Channel(LIMIT) as fixed:
        assert fill(channel, value) == fill(fixed, value)
    eventually(lambda: channel.stats().capacity == in_the_store(channel) == LIMIT)


def test_a_blocked_sender_grows_it_and_an_idle_spell_shrinks_it(channel):
    store, free = StoreWatch(), ow.safe_capacity()
    for number in range(70):
        channel.send(message(0, number, 100_000))
    assert drain(channel) == [(0, number) for number in range(70)]
    stats = channel.stats()
    assert stats.capacity >= LIMIT and (stats.sent, stats.received, stats.copied) == (70, 70, 0)
    assert [(row.sent, row.received) for row in stats.processes] == [(70, 70)]
    eventually(lambda: channel.stats().capacity == in_the_store(channel) == MiB, within=30)
    eventually(lambda: ow.safe_capacity() >= free - 2 * MiB)
    channel.send("still works")
    assert channel.receive().value == "still works" and store.overflows() == []


def test_drop_oldest_grows_before_it_drops(cluster):
    with ow.Channel(on_full="drop_oldest") as channel:
        for number in range(70):
            channel.send(frame(number))
        assert channel.stats().dropped == 0
        for number in range(70):
            channel.send(frame(number))
        assert channel.stats().dropped > 0


def test_maxsize_does_not_grow_it(cluster):
    with ow.Channel(maxsize=3) as channel:
        assert (fill(channel, frame()), generation(channel)) == (3, 0)


def test_kept_views_grow_it_and_stay_intact(channel):
    with warnings.catch_warnings():
        warnings.simplefilter("error", ow.RetentionWarning)
        kept = []
        for number in range(70):
            channel.send(frame(number))
            kept.append(channel.receive())
    assert all(batch.zero_copy for batch in kept) and channel.stats().held == 70
    assert_same([batch.value for batch in kept], [frame(number) for number in range(70)])
    eventually(lambda: channel.stats().capacity == in_the_store(channel) > LIMIT)
    del kept
    eventually(lambda: channel.stats().capacity == in_the_store(channel) <= LIMIT)


def test_one_message_may_pass_the_limit_but_not_the_store(channel):
    channel.send("before")
    channel.send(np.ones(10 * MiB, np.uint8))
    with pytest.raises(ow.TooLarge, match="object_store_memory"):
        channel.send(np.ones(30 * MiB, np.uint8))
    assert channel.receive().value == "before"
    assert channel.receive().value.sum() == 10 * MiB


def test_without_room_in_the_store_senders_wait(channel):
    with all_room_taken_but(2 * MiB), ThreadPoolExecutor() as threads:
        assert 0 < fill(channel, frame()) < 10
        with pytest.raises(ow.Full, match="no room for it to grow"):
            channel.send(frame(), timeout=0.05)
        with ow.Latest() as latest, pytest.raises(ow.CapacityError):
            latest.publish(np.ones(2 * MiB, np.uint8))
        waiting = threads.submit(channel.send, frame())
        channel.receive().release()
        waiting.result(30)
    channel.send(np.ones(2 * MiB, np.uint8), timeout=60)


def test_what_is_under_way_survives_a_move(channel):
    channel.send([ray.put("a ref")])
    with ThreadPoolExecutor() as threads, ow.Latest() as latest:
        latest.publish("first")
        reader = threads.submit(latest.get, newer_than=1, timeout=60)
        with channel.reserve(frame()) as slot:
            for handle in (channel, latest):
                move(handle, 2 * MiB)
            eventually(lambda: not channel._connection.arena.is_attached)
            slot.value = frame(7)
        assert latest.get() == (1, "first") and latest.publish(np.ones(MiB)) == latest.version == 2
        assert reader.result()[0] == 2
    channel.close()
    move(channel, MiB)
    assert generation(channel) == 2
    (ref,), image = (batch.copy() for batch in channel)
    assert_same((ray.get(ref), image), ("a ref", frame(7)))
    assert_adds_up(channel.stats())


def test_a_queue_grows_for_a_whole_batch(cluster):
    queue = obswire.queue.Queue()
    queue.put_nowait_batch([frame(number) for number in range(50)])
    assert_same(queue.get_nowait_batch(len(queue)), [frame(number) for number in range(50)])
    queue.shutdown()


def test_more_processes_than_its_arena_has_rows_for_grow_it(channel):
    memory, others = memory_of(channel), []
    with contextlib.suppress(NoRow):
        while True:
            others.append(native.Arena(memory))
    channel.send(1)
    assert len(others) >= 64 and generation(channel) == 1


def test_a_notebook_cell_that_keeps_a_view_runs_twenty_times(cluster):
    kept = []
    for run in range(20):
        channel = ow.Channel()
        channel.send(np.full(3, run))
        kept.append(channel.receive().value)
    assert [view[0] for view in kept] == list(range(20))


@pytest.mark.slow
def test_kills_while_it_grows_and_shrinks(cluster):
    stats, moves = soak(kills=4, seed=0)
    assert stats.received > 0 and moves > 6


@pytest.mark.slow
@pytest.mark.parametrize("capacity", [3 * MiB, MiB], ids=["growing", "shrinking"])
@pytest.mark.parametrize("step", MOVE_STEPS)
def test_the_keeper_dies_at_a_step_of_a_move(cluster, step, capacity):
    free = ow.safe_capacity()
    with ThreadPoolExecutor() as threads, ow.Channel() as channel:
        move(channel, 2 * MiB)
        channel.send(message(0, 0, 1000))
        kept = channel.receive().value
        receiver = threads.submit(channel.receive, timeout=60)
        in_keeper(channel, lambda _: native.die_at(step))
        with pytest.raises(ray.exceptions.RayActorError):
            move(channel, capacity)
        assert isinstance(receiver.exception(), ow.Broken)
        with pytest.raises(ow.Broken, match="keeper"):
            channel.send(1)
    assert identify(kept) == (0, 0)
    del kept, receiver
    eventually(lambda: ow.safe_capacity() >= free)


IN_A_GIBIBYTE = """
    import contextlib, tempfile
    import numpy as np, ray
    import obswire as ow
    from samples import assert_same, frame
    from support import MiB

    def start(cpus):
        ray.init("local", num_cpus=cpus, object_store_memory=1000 * MiB, include_dashboard=False)

    def use_both():
        channel, latest = ow.Channel(), ow.Latest()
        for number in range(20):
            channel.send(frame(number))
        latest.publish(np.ones(MiB, "u1"))
        return channel, latest
"""


@pytest.mark.own_ray
@pytest.mark.slow
def test_many_default_channels_share_a_store_of_a_gibibyte():
    program = """
    start(cpus=0)
    pairs = [use_both() for _ in range(16)]
    for channel, latest in pairs:
        assert_same(channel.receive_stacked(20), ow.stack(map(frame, range(20))))
        assert latest.get()[1].sum() == MiB
    del pairs, channel, latest

    with ow.Latest() as latest:
        latest.publish(np.ones(100_000_000, "u1"))
        assert latest.get()[1].sum() == 100_000_000

    # A notebook cell that leaves its sender running, until that has filled all it may.
    with contextlib.ExitStack() as cells:
        for run in range(20):
            channel = cells.enter_context(ow.Channel())
            with contextlib.suppress(ow.Full):
                while True:
                    channel.send(np.ones(200_000, "u1"), timeout=0)
            assert channel.receive().value.sum() == 200_000
    """
    run_program(IN_A_GIBIBYTE + program)


@pytest.mark.own_ray
@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.timeout(600)
def test_six_tune_trials_each_make_a_channel_and_a_latest():
    pytest.importorskip("pandas", reason="Tune needs it")
    program = """
    from ray import tune

    def trial(config):
        channel, latest = use_both()
        everyone = ow.Latest.named("everyone")
        everyone.publish(None)
        everyone.get(newer_than=5, timeout=400)  # so all six have theirs at once
        return {"frames": len(channel.receive_stacked(20)), "version": latest.version}

    start(cpus=6)
    with ow.Latest(name="everyone"), tempfile.TemporaryDirectory() as folder:
        results = tune.Tuner(
            trial,
            tune_config=tune.TuneConfig(num_samples=6),
            run_config=tune.RunConfig(storage_path=folder, verbose=0),
        ).fit()
        figures = [(each.metrics["frames"], each.metrics["version"]) for each in results]
        assert figures == [(20, 1)] * 6
    """
    run_program(IN_A_GIBIBYTE + program, timeout=550)
