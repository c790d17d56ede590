"""A checkpoint is whole, whatever happens while it is written, and a damaged one is refused."""

import errno
import itertools
import os
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest
import ray
from support import eventually, needs_numpy_2

import obswire as ow
from obswire._shared_replay import checkpoint
from shared_replay.checkpoints import read, steps_in

SAMPLE = Path(__file__).parents[1] / "data" / "shared-replay-v1.checkpoint"


def write_sample(path):
    """How the sample was made."""
    options = {"steps": 40, "alpha": 0.5, "order": ("episode", "t"), "seed": 0, "shards": 2}
    with ow.SharedReplay(**options, min_steps=4, samples_per_insert=2, slack=20) as replay:
        for episode, t in itertools.product(range(4), range(3)):
            step = {"episode": episode, "t": t, "obs": np.full(2, 10 * episode + t, np.float32)}
            replay.append(step, priority=(1 + t) ** 2)
        replay.draw(6)
        replay.save(path)


@needs_numpy_2
def test_the_sample_goes_on_where_it_was_and_saves_again(cluster, tmp_path, monkeypatch):
    with ow.SharedReplay.load(SAMPLE) as replay:
        stats = replay.stats()
        assert (stats.added, stats.held, stats.drawn) == (12, 12, 6)
        with pytest.raises(ow.ShapeError, match="obs"):
            replay.append({"episode": 0, "t": 3, "obs": np.zeros(3)})
        with pytest.raises(ow.Full):  # 10 are due to be drawn, and this would make it 22.
            replay.extend(
                {"episode": [5] * 6, "t": np.arange(6), "obs": np.ones((6, 2))}, timeout=0
            )
        drawn = replay.draw(20)
        value = drawn.value
        np.testing.assert_equal(value["obs"][:, 0], 10 * value["episode"] + value["t"])
        np.testing.assert_allclose(drawn.weights, 1 / (1 + value["t"]), rtol=1e-6)
        replay.extend([{"episode": each, "t": 3, "obs": np.ones(2, "f4")} for each in range(4)])
        assert (replay.draw(2, length=4).value["t"] == np.arange(4)).all()

        replay.save(path := tmp_path / "new" / "replay")
        whole, write = path.read_bytes(), checkpoint._BlockWriter.write
        assert len(steps_in(path)) == 16 and read(path)[1][0]["coordinator"]["drawn"] == 34

        def fill_the_disk(self, block):
            if self._file.tell() > 1000:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            write(self, block)

        monkeypatch.setattr(checkpoint._BlockWriter, "write", fill_the_disk)
        with pytest.raises(OSError, match="space"):
            replay.save(path)
        assert path.read_bytes() == whole and list(path.parent.iterdir()) == [path]
        assert len(replay) == 16
        monkeypatch.undo()

        def lose_a_block(pipe, timeout):
            if next(losses, False):
                pipe._channel.receive()
            return receive(pipe, timeout)

        receive, losses = checkpoint._Pipe.receive, itertools.repeat(True)
        monkeypatch.setattr(checkpoint._Pipe, "receive", lose_a_block)
        with pytest.raises(ow.Broken, match="lost a part of the checkpoint"):
            replay.save(path)
        assert path.read_bytes() == whole
        losses = iter([True])
        replay.save(path)
        assert len(steps_in(path)) == 16 and list(path.parent.iterdir()) == [path]


def test_any_changed_or_missing_byte_is_noticed(tmp_path):
    class Nowhere:
        def send(self, block):
            pass

        def close(self):
            pass

    whole, path = SAMPLE.read_bytes(), tmp_path / "replay"
    for at in range(0, len(whole), 13):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 16]) + whole[at + 1 :]):
            path.write_bytes(damaged)
            with path.open("rb") as file, pytest.raises(ValueError, match=r"damaged|not a check"):
                reader = checkpoint.CheckpointReader(file)
                reader.send_shard(Nowhere())
                reader.send_shard(Nowhere())


def test_what_load_refuses_at_once(monkeypatch):
    with pytest.raises(ValueError, match="saved with shards=2"):
        ow.SharedReplay.load(SAMPLE, shards=3)
    with pytest.raises(ValueError, match="not a checkpoint"):
        ow.SharedReplay.load(SAMPLE.with_name("replay-v2.pickle"))
    monkeypatch.setattr(checkpoint, "FORMAT", 0)
    with pytest.raises(ValueError, match="upgrade obswire"):
        ow.SharedReplay.load(SAMPLE)


@pytest.mark.exhaustive
def test_a_file_that_is_cut_short_leaves_nothing_running(cluster, tmp_path):
    (path := tmp_path / "replay").write_bytes(SAMPLE.read_bytes()[:-100])
    with pytest.raises(ValueError, match="is damaged"):
        ow.SharedReplay.load(path)


@pytest.mark.exhaustive
def test_at_another_rate_neither_side_begins_ahead(cluster):
    with ow.SharedReplay.load(SAMPLE, samples_per_insert=1000, slack=5) as replay:
        replay.draw(5, timeout=0)
        with pytest.raises(ow.Empty):
            replay.draw(1, timeout=0)


@pytest.mark.exhaustive
def test_saves_are_consistent_and_whole_under_writes_and_kills(cluster, tmp_path):
    @ray.remote(num_cpus=0)
    class Saver:
        def pid(self):
            return os.getpid()

        def keep_saving(self, replay):
            while True:
                replay.save(path)

    def write():
        for t in itertools.takewhile(lambda _: not done.wait(0.001), itertools.count()):
            replay.append({"t": t, "obs": np.full(2000, t)})

    path, done, random = tmp_path / "replay", threading.Event(), np.random.default_rng(0)
    with ow.SharedReplay(steps=1000, shards=2) as replay:
        (writer := threading.Thread(target=write)).start()
        try:
            eventually(lambda: len(replay) == 1000)
            replay.save(path)
            for _ in range(8):
                saver = Saver.remote()
                process = psutil.Process(ray.get(saver.pid.remote()))
                saver.keep_saving.remote(replay)
                eventually(lambda p=process: list(tmp_path.glob(f"replay.{p.pid}-*")), within=60)
                done.wait(random.uniform(0, 0.3) + 2 * (random.random() < 0.7))
                process.kill()
                process.wait()
                for state in read(path)[1]:
                    steps = ow.stack(list(state["buffer"]))
                    assert len(steps["t"]) == 500 and (np.diff(steps["t"]) == 2).all()
                    assert (steps["obs"] == steps["t"][:, None]).all()
                    assert state["added"] == steps["t"][-1] // 2 + 1
                before = replay.stats().added
                eventually(lambda before=before: replay.stats().added > before + 10)
        finally:
            done.set()
            writer.join()
        replay.save(path)
        assert list(tmp_path.iterdir()) == [path]
    with ow.SharedReplay.load(path) as loaded:
        assert len(loaded) == 1000
