"""A `SharedReplay` does what a `ReplayBuffer` does, and what it promises besides."""

import asyncio
import dataclasses
import gc
import itertools
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import ray
from support import eventually

import obswire as ow
from obswire._keepers.pool import live_channels

pytestmark = pytest.mark.usefixtures("cluster")

ORDER = ("episode", "t")
LIMITED = {"steps": 100, "alpha": 1, "min_steps": 5, "samples_per_insert": 2, "slack": 10}


def step(episode, t, **more):
    obs = np.full((2, 8, 8), [[[t]], [[t + 1]]], np.uint8)
    return {"episode": episode, "t": t, "obs": obs, "next_obs": obs + 1, "reward": 1.0} | more


def columns(episode, count):
    return ow.stack([step(episode, t) for t in range(count)])


def fields(drawn):
    return drawn.value, drawn.ids, drawn.weights, drawn.discounts


class Unreadable(float):
    def __reduce__(self):
        return divmod, (1, 0)


@ray.remote(num_cpus=0)
def call(replay, method, *args):
    getattr(replay, method)(*args)
    replay.flush()


def test_with_a_seed_it_draws_what_a_buffer_does():
    options = {"steps": 90, "alpha": 0.6, "order": ORDER, "seed": 3, "compress": True}
    options |= {"frames": {"obs": 0, "next_obs": 0}, "dtypes": {"reward": np.float16}}
    options |= {"optional": ["info", "mask"], "fill": {"mask": 7}}
    other = ow.ReplayBuffer(**options)
    other.extend([step(9, t, mask=1) for t in range(5)], priorities=[1, 2, 3, 4, 5])
    plain = ow.ReplayBuffer(**options)
    with ow.SharedReplay(**options) as shared:
        results = []
        for replay in (plain, shared):
            replay.append(step(0, 0, mask=1), priority=3)
            replay.extend(columns(1, 40) | {"reward": [0.5] * 40})
            replay.extend([step(2, t, info={"x": t}) for t in range(30)], priorities=range(30))
            replay.extend(step(3, t, mask=None) for t in range(30))
            replay.extend([])
            replay.extend(other)
            drawn = replay.draw(16, beta=0.4, n_step=ow.NStep(3, gamma=0.9))
            replay.update_priorities(drawn.ids, np.arange(16))
            sequences = replay.draw(4, length=5)
            results.append((len(replay), fields(drawn), fields(sequences), replay.sample(8)))
        np.testing.assert_equal(*results)
        assert sequences.value["obs"].flags.writeable
        stats = shared.stats()
        assert (stats.added, stats.held, stats.drawn, stats.refused) == (106, 90, 44, 0)
        assert stats.nbytes == plain.nbytes


@pytest.mark.parametrize("shards", [pytest.param(1, marks=pytest.mark.exhaustive), 2])
def test_a_bad_step_fails_its_own_writer_alone(shards):
    with ow.SharedReplay(steps=100, alpha=1, order=ORDER, shards=shards) as replay:
        with pytest.raises(TypeError, match="not plain data"):
            replay.append(step(0, 0, reward=object()))
        ray.get(call.remote(replay, "extend", columns(1, 3)))
        with pytest.raises(ow.ShapeError, match="obs"):  # Although it is this writer's first.
            replay.append(step(0, 0, obs=np.zeros(3)))
        with pytest.raises(ow.ShapeError, match="extra"):
            replay.extend([step(0, 0), step(0, 1, extra=1)])
        with pytest.raises(ow.ShapeError, match="2 priorities for 3 steps"):
            replay.extend(columns(0, 3), priorities=[1, 2])
        with pytest.raises(ValueError, match="finite"):
            replay.append(step(0, 0), priority=-1)

        replay.append(step(1, 2))
        assert replay.stats().refused == 1
        ray.get(call.remote(replay, "append", step(2, 0)))
        with pytest.raises(ValueError, match="episode 1 and time 2"):
            replay.append(step(0, 0))
        replay.append(step(0, 0))
        replay.update_priorities([10**9], [1])
        with pytest.raises(ValueError, match="give the ids of one of its draws"):
            replay.flush()
        replay.flush()
        replay.append(step(0, 1, reward=Unreadable(1)))
        with pytest.raises(ZeroDivisionError):
            replay.flush()
        assert len(replay) == 5


def test_bad_arguments():
    for error, words, options in [
        (TypeError, "no option 'size'", {"size": 3}),
        (ValueError, "needs a limit", {}),
        (ValueError, "at least shards", {"steps": 1, "shards": 2}),
        (ValueError, "above 0", {"steps": 9, "samples_per_insert": 0}),
        (ValueError, "without samples_per_insert", {"steps": 9, "slack": 5}),
    ]:
        with pytest.raises(error, match=words):
            ow.SharedReplay(**options)


@pytest.mark.exhaustive
def test_a_store_that_cannot_start_says_why():
    with pytest.raises(ow.CapacityError, match="lower max_bytes"):
        ow.SharedReplay(max_bytes=2**50)


@dataclasses.dataclass
class Step:
    life: uuid.UUID
    t: int
    obs: np.ndarray


@pytest.mark.exhaustive
def test_an_episode_stays_in_one_shard_however_it_is_written():
    lives = [uuid.UUID(int=number) for number in range(12)]
    obs = np.zeros(2**17, np.uint8)  # So that an `extend` goes in several pieces.
    with ow.SharedReplay(steps=200, order=(["life"], "t"), shards=2, seed=0) as replay:
        for life in lives:
            replay.append(Step(life, 0, obs))
        replay.extend([Step(life, t, obs) for t in (1, 2, 3) for life in lives])
        replay.extend(ow.stack([Step(life, t, obs) for t in (4, 5, 6) for life in lives]))
        seen = set()
        for drawn in (replay.draw(4, length=7) for _ in range(20)):
            assert (drawn.value.t == np.arange(7)).all()
            seen |= set(zip(drawn.value.life[:, 0], drawn.ids % 2, strict=True))
        assert len(seen) == 12 and {shard for _, shard in seen} == {0, 1}


@pytest.mark.exhaustive
def test_shards_that_hold_unlike_steps_draw_as_one_buffer():
    steps = [step(0, t, next_obs=None) for t in range(2)]
    steps += [step(episode, t, info={"x": 1}) for episode in (1, 2, 3, 4) for t in range(2)]
    with ow.SharedReplay(steps=20, order=ORDER, optional="info", shards=5, seed=0) as replay:
        replay.extend(steps)
        for value in (replay.sample(60), replay.draw(60, length=2).value):
            is_first = value["episode"] == 0
            assert is_first.any() and not is_first.all()
            assert all(x is None for x in [*value["next_obs"][is_first], *value["info"][is_first]])
            assert all(x == {"x": 1} for x in value["info"][~is_first])


def test_each_side_waits_for_the_other_and_closing_wakes_a_learner():
    with ow.SharedReplay(**LIMITED) as replay, ThreadPoolExecutor() as pool:
        replay.extend({"x": np.arange(4)})
        with pytest.raises(ow.Empty, match="4 have come, and min_steps is 5"):
            replay.draw(1, timeout=0)
        for x in range(4, 10):
            replay.append({"x": x}, timeout=0)
        with pytest.raises(ow.Full, match="writers are as far ahead"):
            replay.append({"x": 10}, timeout=0.05)
        replay.flush(timeout=5)  # It needs no learner.
        replay.draw(20, timeout=0)
        for _ in range(5):  # These do not count later.
            with pytest.raises(ow.Empty, match="learners are as far ahead"):
                replay.draw(1, timeout=0.01)
        waiting = pool.submit(replay.draw, 2)
        replay.append({"x": 10})
        assert len(waiting.result(10).ids) == 2
        stats = replay.stats()
        assert (stats.added, stats.drawn) == (11, 22)
        assert min(stats.writers_waited_seconds, stats.learners_waited_seconds) >= 0.04
        waiting = pool.submit(replay.draw, 2)
        replay.close()
        assert isinstance(waiting.exception(10), ow.Closed)


@pytest.mark.exhaustive
def test_closing_wakes_a_writer_and_leaves_the_learners_their_share():
    with ow.SharedReplay(**LIMITED) as replay, ThreadPoolExecutor() as pool:
        replay.extend({"x": np.arange(10)})
        waiting = pool.submit(replay.append, {"x": 10})
        eventually(lambda: replay.stats().writers_waited_seconds)
        replay.close()
        assert isinstance(waiting.exception(10), ow.Closed)
        drawn = list(replay.draws(4))
        assert len(drawn) == 5
        replay.update_priorities(drawn[0].ids, np.ones(4))
        replay.flush()


@pytest.mark.exhaustive
def test_writers_go_on_until_a_sequence_can_be_drawn():
    with ow.SharedReplay(steps=100, order=ORDER, samples_per_insert=1, slack=2) as replay:
        writer = threading.Thread(target=lambda: [replay.append(step(0, t)) for t in range(10)])
        writer.start()
        assert replay.draw(1, length=10, timeout=20).value["t"].tolist() == [list(range(10))]
        writer.join()


def test_async_draws_survive_cancellation_and_end_at_close():
    async def main(replay):
        draws = replay.draws(3)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(draws), 0.02)
        replay.append({"x": 1})
        count = 0
        async for drawn in draws:
            assert drawn.value["x"].tolist() == [1, 1, 1]
            if (count := count + 1) == 5:
                replay.close()
        return count

    with ow.SharedReplay(steps=10) as replay:
        assert 3 * asyncio.run(main(replay)) == replay.stats().drawn >= 15
        assert len(replay.draw(2).ids) == 2
        with pytest.raises(ow.Closed, match="no more steps"):
            replay.append({"x": 2})


def test_close_after_a_task_that_fails():
    with ow.SharedReplay(steps=10, samples_per_insert=1, slack=4) as replay:
        replay.extend({"x": np.arange(3)})
        replay.close_after(failed := call.remote(replay, "append", {"y": 1}))
        draws = replay.draws(2)
        assert len(list(itertools.islice(draws, 3))) == 3
        with pytest.raises(ow.Broken, match=r"(?s)close_after.*ShapeError"):
            next(draws)
        assert len(replay) == 3
        with pytest.raises(ow.ShapeError):
            ray.get(failed)


@pytest.mark.exhaustive
def test_it_is_found_by_name_and_ends_with_its_last_handle():
    before = set(live_channels())
    replay = ow.SharedReplay(steps=10, name="steps")
    with pytest.raises(ValueError, match="is taken"):
        ow.SharedReplay(steps=10, name="steps")
    with ow.SharedReplay.named("steps") as found:
        found.append({"x": 1})
        found.export_metrics("steps", interval=0.01)
    assert len(replay) == 1
    del replay, found
    gc.collect()
    eventually(lambda: set(live_channels()) <= before, within=30)
    with pytest.raises(ValueError, match="Nothing is named"):
        ow.SharedReplay.named("steps")


@pytest.mark.parametrize("shards", [1, pytest.param(2, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("slow", ["learner", pytest.param("writers", marks=pytest.mark.exhaustive)])
def test_the_ratio_holds_with_one_side_ten_times_too_fast(slow, shards):
    """Each side pauses after its share of 64 steps: for 1 ms, or 10 if it is the slow one."""

    def write():
        for x in range(5000):
            replay.append({"x": x})
            if x % 32 == 0:
                time.sleep(0.01 if slow == "writers" else 0.001)

    def write_and_close():
        for writer in [pool.submit(write) for _ in range(2)]:
            writer.exception()
        replay.close()

    options = {"steps": 1000, "min_steps": 100, "samples_per_insert": 4, "shards": shards}
    with ThreadPoolExecutor() as pool, ow.SharedReplay(**options) as replay:
        pool.submit(write_and_close)
        drawn = 0
        for each in replay.draws(256):
            drawn += len(each.ids)
            stats = replay.stats()
            assert abs(stats.drawn - 4 * (stats.added - 100)) <= 64 * 4 + 256
            time.sleep(0.01 if slow == "learner" else 0.001)
        assert (replay.stats().added, replay.stats().drawn) == (10_000, drawn)
        assert drawn / 9900 == pytest.approx(4, rel=0.02)


def take_turns(replay, rounds, steps, draw, timeout=None):
    for _ in range(rounds):
        for x in range(steps):
            replay.append({"x": x}, timeout=timeout)
        for _ in range(steps // draw):
            replay.draw(draw, timeout=timeout)


@pytest.mark.parametrize("min_steps", [pytest.param(1, marks=pytest.mark.exhaustive), 256])
def test_a_process_that_keeps_the_ratio_never_waits_for_itself(min_steps):
    with ow.SharedReplay(steps=100, samples_per_insert=1, min_steps=min_steps) as replay:
        take_turns(replay, 3, 256, 32, timeout=30)
        take_turns(replay, 2, 256, 256)
        take_turns(replay, 2, 2000, 50, timeout=30)
        stats = replay.stats()
        assert stats.added == stats.drawn == 5280
        assert stats.writers_waited_seconds == stats.learners_waited_seconds == 0
        for call, error in [
            (lambda: replay.draw(50, timeout=0), ow.Empty),
            (lambda: replay.append({"x": 0}, timeout=0), ow.Full),
        ]:
            with pytest.raises(error):  # A short timeout still asks whose turn it is.
                for _ in range(1000):
                    call()


@pytest.mark.exhaustive
@pytest.mark.parametrize("count", [1, 3])
def test_nor_do_several_that_each_keep_it(count):
    task = ray.remote(num_cpus=0)(take_turns)
    with ow.SharedReplay(steps=100, samples_per_insert=1) as replay:
        ray.get([task.remote(replay, 4, 500, 100) for _ in range(count)], timeout=120)
        eventually(lambda: replay.stats().added == replay.stats().drawn == 2000 * count)


@pytest.mark.exhaustive
def test_a_writer_still_waits_for_a_learner_that_pauses():
    with ow.SharedReplay(steps=100, samples_per_insert=1) as replay, ThreadPoolExecutor() as pool:
        replay.append({"x": 0})
        pool.submit(replay.draw, 8).result()
        with pytest.raises(ow.Full):
            for x in range(100):
                replay.append({"x": x}, timeout=2.5)


def test_shards_agree_on_the_default_priority_and_on_what_is_too_large_to_draw():
    with ow.SharedReplay(steps=1000, alpha=1, shards=2, seed=0) as replay:
        replay.extend({"x": np.zeros(2, int), "obs": np.zeros((2, 2**14), np.uint8)})
        for highest in range(2, 12):
            replay.update_priorities([highest % 2], [highest])
            for _ in range(2):
                replay.append({"x": highest, "obs": np.zeros(2**14, np.uint8)})
            replay.flush()  # Or a shard that lags could hear of the next priority first.
        drawn = replay.draw(400)
        is_new = (x := drawn.value["x"]) > 0
        np.testing.assert_allclose(drawn.weights[is_new], 2 / x[is_new], rtol=1e-6)
        with pytest.raises(ow.TooLarge):
            replay.draw(8000)
        assert replay.stats().drawn == 400


def test_a_draw_that_is_too_large_does_not_count():
    with ow.SharedReplay(steps=10, samples_per_insert=1) as replay:
        replay.extend({"obs": np.zeros((2, 2**14), np.uint8)})
        for draw in (lambda: replay.draw(4000), lambda: next(replay.draws(4000))):
            with pytest.raises(ow.TooLarge):
                draw()
            assert replay.stats().drawn == 0
        with pytest.raises(ow.Full):  # Nor has it widened the slack.
            for _ in range(100):
                replay.append({"obs": np.zeros(2**14, np.uint8)}, timeout=0)


@pytest.mark.parametrize("n", [2, 4, 9])
def test_shards_join_their_draws_of_steps_that_are_lists(n):
    with ow.SharedReplay(steps=100, shards=2, seed=0) as replay:
        for t in range(20):
            replay.append([np.full(2, t), t])
        for _ in range(5):
            obs, t = replay.draw(n).value
            assert obs.tolist() == np.stack([t, t], 1).tolist() and len(t) == n
