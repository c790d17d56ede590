"""`Latest.receive`: readers that share one copy, and can hold up nobody."""

import asyncio
import os
import signal
import time

import numpy as np
import psutil
import pytest
import ray
from arenas import CAN_FORK, PIN_STEPS, Forks, in_keeper, shared_counters
from support import MiB, eventually, run_program

import obswire as ow
from obswire._shm import native

needs_fork = pytest.mark.skipif(not CAN_FORK, reason="the readers are forked")


@pytest.fixture
def latest(cluster):
    with ow.Latest(3 * MiB) as opened:
        yield opened


def publish(latest, share=1.0):
    """Publish the next version, which takes this share of the most that one may."""
    size = int((latest.max_message_size - 1024) * share) // 8
    return latest.publish(np.full(size, latest.version + 1))


def is_whole(batch):
    return (batch.value == batch.version).all()


def test_readers_share_bytes_that_none_can_change(latest):
    with pytest.raises(ow.Empty, match="above 0"):
        latest.receive(timeout=0)
    latest.publish({"w": np.arange(5000.0), "ref": ray.put("by reference")})
    first, second = latest.receive(), asyncio.run(latest.receive_async())
    assert first.version == second.version == 1 and first.zero_copy
    assert first["w"].ctypes.data == second["w"].ctypes.data
    with pytest.raises(ValueError, match=r"read-only|WRITEABLE"):
        first["w"].flags.writeable = True
    first.copy()["w"][:] = latest.get()[1]["w"][:] = -1
    latest.publish(None)
    assert second["w"][-1] == 4999 and ray.get(second["ref"]) == "by reference"

    latest.close()
    assert latest.receive(newer_than=1).version == 2
    with pytest.raises(ow.Closed):
        latest.receive(newer_than=2)


def test_tensors_are_each_readers_own(latest):
    pytest.importorskip("torch")
    publish(latest)
    latest.receive().to_torch().zero_()
    assert is_whole(latest.receive())


@pytest.mark.parametrize(("share", "count"), [(1, 8), (0.3, 12), (0.00001, 1000)])
def test_a_reader_that_keeps_every_version_gets_copies(latest, share, count):
    kept = []
    for _ in range(count):
        publish(latest, share)
        kept.append(latest.receive())
    lent = [batch.zero_copy for batch in kept]
    assert lent[0] and not lent[-1] and all(map(is_whole, kept))
    for _ in range(3):
        publish(latest)
    stats = latest.stats()
    assert (stats.capacity, stats.blocked_seconds) == (3 * MiB, 0)
    assert (stats.held, stats.copied) == (sum(lent), count - sum(lent))
    assert all(map(is_whole, kept))
    kept.clear()
    assert latest.receive().zero_copy


def test_a_default_latest_makes_room_for_a_reader_that_keeps_its_last_version(cluster):
    with ow.Latest() as latest:
        kept = None

        def lends_three_in_a_row():
            nonlocal kept
            lent = []
            for _ in range(3):
                latest.publish(np.full(5 * MiB // 8, latest.version + 1))
                before, kept = kept, latest.receive()
                assert is_whole(kept) and (before is None or is_whole(before))
                del before
                lent.append(kept.zero_copy)
            return all(lent)

        eventually(lends_three_in_a_row, within=30)
        kept = None


@needs_fork
@pytest.mark.parametrize("step", [*PIN_STEPS, "release: begun", "release: marked", None])
def test_a_killed_reader_leaves_nothing_behind(latest, step):
    def read(latest):
        native.die_at(step or "never")
        batch = latest.receive()
        if step:
            batch.release()
        os.kill(os.getpid(), signal.SIGKILL if step is None else signal.SIGTERM)

    publish(latest)
    mine = latest.receive()
    with Forks(latest) as forks:
        assert forks.end(forks.start(read), patience=30) == -signal.SIGKILL
    for _ in range(4):
        publish(latest)
    eventually(lambda: [row.held for row in latest.stats().processes] == [1])
    assert is_whole(mine) and mine.release()
    for _ in range(3):  # a pin that was left would keep two of these from being lent
        publish(latest)
        with latest.receive() as batch:
            assert batch.zero_copy and is_whole(batch)


@needs_fork
def test_a_paused_reader_blocks_nobody(latest):
    def read(latest):
        with latest.receive() as batch:
            os.kill(os.getpid(), signal.SIGSTOP)
            assert batch.zero_copy and is_whole(batch)

    publish(latest)
    with Forks(latest) as forks:
        reader = forks.start(read)
        eventually(lambda: psutil.Process(reader.pid).status() == psutil.STATUS_STOPPED)
        for _ in range(5):
            assert publish(latest) == latest.receive().version
        lags = {row.pid: row.lag for row in latest.stats().processes}
        assert lags == {reader.pid: 5, os.getpid(): 0}
        os.kill(reader.pid, signal.SIGCONT)
        assert forks.end(reader, patience=30) == 0


@needs_fork
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_keeps_the_views(latest):
    publish(latest)
    views, signs = [latest.receive().value for _ in range(2)], shared_counters(1)
    if not (child := os.fork()):
        deadline = time.monotonic() + 30
        while not signs[0] and time.monotonic() < deadline:
            time.sleep(0.001)
        os._exit(int(any((view != 1).any() for view in views)))
    views.clear()
    for _ in range(4):
        publish(latest)
    signs[0] = 1
    assert os.waitpid(child, 0)[1] == 0


def test_stats_count_versions_and_reads(latest):
    for _ in range(3):
        publish(latest, 0.1)
    latest.get()
    batch = latest.receive()
    publish(latest, 0.1)
    stats = latest.stats()
    assert (stats.sent, stats.received, stats.copied, stats.held_bytes) == (4, 2, 1, batch.nbytes)
    assert [(row.received, row.version, row.lag) for row in stats.processes] == [(2, 3, 1)]
    assert "published 4" in str(stats) and "read 2" in str(stats) and stats.bottleneck is None


def test_what_it_held_before_does_not_limit_it(cluster):
    """Its share of this store, 60 MiB, has no room for the two arenas at once."""
    with ow.Latest() as latest:
        for size in (12 * MiB, 18 * MiB):
            version = latest.publish(np.ones(size, "u1"))
            assert latest.receive().zero_copy and latest.get()[1].sum() == size
        eventually(lambda: latest.stats().capacity < 56 * MiB)
        assert latest.version == version == 2


def test_a_version_outlasts_a_store_that_refuses_every_arena(cluster):
    def refuse(hosted, is_refusing):
        def make(*_):
            raise ow.CapacityError("no room")

        vars(hosted._arenas).pop("_make", None)
        if is_refusing:
            hosted._arenas._make = make

    @ray.remote(num_cpus=0)
    def read(latest):
        with latest.receive() as batch:
            return batch.version, int(batch.value.sum()), batch.zero_copy

    with ow.Latest() as latest:
        latest.publish(np.ones(MiB, "u1"))
        in_keeper(latest, lambda hosted: refuse(hosted, True))
        with pytest.raises(ow.CapacityError):
            latest.publish(np.ones(4 * MiB, "u1"))
        assert ray.get(read.remote(latest)) == (1, MiB, False)  # by proxy
        in_keeper(latest, lambda hosted: refuse(hosted, False))
        eventually(lambda: in_keeper(latest, lambda it: it._arenas.live.memory is not None))
        assert latest.publish(np.ones(4 * MiB, "u1")) == latest.receive().version == 2


LARGE_MODELS = """
    import numpy as np, pytest, ray
    import obswire as ow
    from support import MiB

    ray.init("local", num_cpus=0, object_store_memory=500 * MiB, include_dashboard=False)
    with ow.Latest() as latest:
        latest.publish(np.ones(38 * MiB, "u1"))
        assert latest.stats().capacity < 117 * MiB
        for size in SIZES:
            version = latest.publish(np.full(int(size * MiB), 2, "u1"))
            with latest.receive() as batch:
                assert batch.zero_copy and batch.version == version
                assert batch.value.size == int(size * MiB) and batch.value[-1] == 2
        MORE
        kept = latest.receive().value
        ray.shutdown()
    assert kept.min() == kept.max() == 2
"""


@pytest.mark.own_ray
@pytest.mark.slow
@pytest.mark.exhaustive
def test_large_models_fit_whatever_came_before_and_views_outlive_ray():
    run_program(LARGE_MODELS.replace("SIZES", "[60, 95]").replace("MORE", ""))


@pytest.mark.own_ray
@pytest.mark.slow
@pytest.mark.exhaustive
def test_versions_that_grow_by_a_tenth_and_one_that_is_refused():
    refused = """with ow.Channel(10 * MiB), pytest.raises(ow.CapacityError):
            latest.publish(np.ones(98 * MiB, "u1"))
        assert latest.receive().zero_copy and latest.version == version"""
    sizes = "[95 / 1.1**n for n in reversed(range(10))]"
    run_program(LARGE_MODELS.replace("SIZES", sizes).replace("MORE", refused))
