"""Deaths, memory over time, and the checks that also run on a cluster of several hosts."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
from support import MiB, eventually, run_python

import obswire as ow
from shared_replay import chances


def store_of(replay, shard):
    """The process that receives the shard's steps."""
    stats = replay._parts.shards[shard].steps.stats
    (row,) = eventually(lambda: [row for row in stats().processes if row.received])
    return psutil.Process(row.pid)


@pytest.mark.parametrize(
    ("shards", "dies"),
    [(1, 0), *(pytest.param(2, dies, marks=pytest.mark.exhaustive) for dies in (0, 1))],
)
def test_a_dead_store_is_broken_with_rays_cause(cluster, tmp_path, shards, dies):
    with (
        ThreadPoolExecutor() as pool,
        ow.SharedReplay(steps=9, min_steps=5, shards=shards) as replay,
    ):
        replay.extend({"x": [1, 2]})
        waiting = pool.submit(next, replay.draws(1))
        store_of(replay, dies).kill()
        for call in (
            lambda: waiting.result(30),
            lambda: eventually(lambda: replay.append({"x": 1})),
            lambda: replay.draw(1),
            lambda: replay.save(tmp_path / "replay"),
            replay.flush,
            replay.stats,
        ):
            with pytest.raises(ow.Broken, match=r"shard of this shared replay has died") as raised:
                call()
            assert "Actor" in type(raised.value.__cause__).__name__
    with pytest.raises(ow.Broken, match="is gone"):
        replay.append({"x": 1})


@pytest.mark.exhaustive
def test_memory_is_flat_over_ten_times_the_capacity(cluster):
    step = {"obs": np.zeros(256, np.float32), "t": 0}
    with ow.SharedReplay(
        steps=20_000, alpha=1, samples_per_insert=1, slack=500, shards=2
    ) as replay:
        sizes = []
        for _ in range(11):
            for _ in range(200):
                for _ in range(100):
                    replay.append(step)
                replay.update_priorities(replay.draw(100).ids, np.ones(100))
            processes = psutil.Process(), store_of(replay, 0), store_of(replay, 1)
            sizes.append([process.memory_full_info().uss for process in processes])
        assert (replay.stats().added, len(replay)) == (220_000, 20_000)
    growth = np.subtract(sizes[-1], sizes[1])
    assert (growth < 2 * MiB).all(), growth
    eventually(lambda: not any(process.is_running() for process in processes[1:]), within=30)


@pytest.mark.parametrize("alpha", [0.7, pytest.param(None, marks=pytest.mark.exhaustive)])
def test_unequal_shards_give_the_chances_and_weights_of_one_buffer(cluster, alpha):
    chances.check(alpha, draws=60)


@pytest.mark.exhaustive
@pytest.mark.own_ray
def test_each_flushed_step_is_stored_once_through_kills():
    assert "stored once" in run_python(Path(__file__).with_name("soak.py"), "--kills", 20)
