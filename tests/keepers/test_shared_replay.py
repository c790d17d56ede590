"""A `SharedReplay` whose users are on another node, where the keeper is killed."""

import contextlib
import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import ray
from arenas import in_keeper
from shared_replay.checkpoints import steps_in
from support import eventually

import obswire as ow
from keepers.clusters import MARKS, agent_on
from keepers.internals import replica_pid
from obswire._shared_replay import checkpoint, outbox

pytestmark = MARKS


@contextlib.contextmanager
def losing(replay):
    """All that this process sends in the block is lost with this node's keeper."""
    replay.flush()
    steps, calls, _ = replay._parts.shards[0]
    (pid,) = {replica_pid(handle) for handle in (steps, calls, replay._parts.refusals)}
    (keeper := psutil.Process(pid)).suspend()
    try:
        yield
    finally:
        keeper.kill()


def lose(replay, steps):
    with losing(replay):
        for t in steps:
            replay.append({"t": t}, timeout=10)


def stored(replay, folder):
    replay.save(folder / "replay")
    return sorted(step["t"] for step in steps_in(folder / "replay"))


def test_lost_steps_are_stored_by_flush_or_without_any_call(far, tmp_path):
    def write(replay):
        replay.append({"t": 0})
        lose(replay, range(1, 100))
        replay.extend({"t": np.arange(100, 150)})
        replay.flush()
        return replay.stats().added

    with ow.SharedReplay(steps=1000) as replay:
        assert ray.get(far(write, replay), timeout=120) == 150
        replay.close_after(far(lose, replay, range(150, 200)))
        eventually(lambda: len(replay) == 200, within=120)
        assert stored(replay, tmp_path) == list(range(200))
        assert replay.stats().lost == 0


def test_a_far_learner_goes_on_with_its_priorities_and_its_count(far):
    def learn(replay):
        assert len(replay.draw(1).ids) == 1
        with losing(replay):
            replay.update_priorities([0, 1, 2], [1, 0, 0])
            drawing = ThreadPoolExecutor(1).submit(next, replay.draws(5, prefetch=0))
            time.sleep(0.1)
        drawing.result()
        replay.update_priorities([0, 1], [0, 1])
        values = replay.sample(50)["t"]
        replay.close()
        replay.update_priorities([1, 2], [0, 1])
        return set(values), set(replay.sample(50)["t"])

    with ow.SharedReplay(steps=10, alpha=1) as replay:
        replay.extend({"t": np.arange(3)})
        assert ray.get(far(learn, replay), timeout=120) == ({1}, {2})
        assert replay.stats().drawn == 106


@pytest.mark.exhaustive
def test_the_steps_of_a_writer_that_dies_before_it_can_send_them_again_are_counted(far_node):
    def write(replay):
        replay.append({"t": 0})
        replay._writer._own.outboxes[0]._send_again = lambda *_: time.sleep(600)
        lose(replay, range(1, 31))
        steps = replay._parts.shards[0].steps
        eventually(lambda: steps.stats().lost_nodes, within=60)
        replay.append({"t": 31})
        with pytest.raises(ow.Full, match="not flushed"):
            replay.flush(timeout=2)

    with ow.SharedReplay(steps=100) as replay:
        ray.get((writer := agent_on(far_node)).do.remote(write, replay), timeout=120)
        ray.kill(writer)
        eventually(lambda: replay.stats().lost == 30)
        assert replay.stats().added == 2


@pytest.mark.exhaustive
def test_copies_are_bounded_and_a_step_that_is_refused_when_sent_again_is_raised(far):
    def write(replay):
        replay.append({"episode": 0, "t": 0})
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(outbox, "_MOST_KEPT_BYTES", 2**15)
            with losing(replay), pytest.raises(ow.Full):
                for t in range(100):
                    replay.append({"episode": 0, "t": t}, timeout=0.3)
            with pytest.raises(ValueError, match="episode 0 and time 0"):
                replay.flush()
            for later in range(t, 500):
                replay.append({"episode": 0, "t": later})
            replay.flush()

    with ow.SharedReplay(steps=1000, order=("episode", "t")) as replay:
        ray.get(far(write, replay), timeout=120)
        stats = replay.stats()
        assert (stats.added, stats.refused, stats.lost) == (500, 1, 0)


@pytest.mark.exhaustive
def test_a_shard_on_each_node_and_a_far_keeper_that_holds_one(nodes):
    with nodes.another(num_cpus=1) as node, ow.SharedReplay(steps=100, shards=2) as replay:
        assert replay._parts.shards[1].node == node.node_id
        replay.extend({"t": np.arange(10)})
        assert set(replay.sample(500)["t"]) == set(range(10))
        replay.close()
        assert len(replay) == 10
        psutil.Process(in_keeper(replay._parts.shards[1].steps, lambda _: os.getpid())).kill()
        with pytest.raises(ow.Broken):
            eventually(lambda: replay.sample(50) is None, within=60)


@pytest.mark.exhaustive
def test_a_checkpoint_that_loses_blocks_is_begun_again(far_node, tmp_path):
    def lose_a_block(pipe, block):
        if not kills:
            (keeper := psutil.Process(replica_pid(pipe._channel))).suspend()
            send(pipe, block[:10])  # Only this much is sure to find room without the keeper.
            kills.append(keeper.kill())
        else:
            send(pipe, block)

    path, send, kills = tmp_path / "replay", checkpoint._Pipe.send, []
    steps = {"t": np.arange(40), "obs": np.random.default_rng(0).random((40, 2**14))}
    with ow.SharedReplay(steps=40) as replay:
        replay.extend(steps)
        replay.save(path)

    def load(path):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(checkpoint._Pipe, "send", lose_a_block)
            with ow.SharedReplay.load(path, near=head) as loaded:
                loaded.save(path)
        return len(kills)

    head = ray.get_runtime_context().get_node_id()
    loader = agent_on(far_node)
    assert ray.get(loader.do.remote(load, path), timeout=240) == 1
    ray.kill(loader)
    np.testing.assert_equal(ow.stack(steps_in(path)), steps)
