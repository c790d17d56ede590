import itertools

import numpy as np
import pyarrow.parquet as pq
import pytest

import obswire as ow
from manual.blocks import fill, run, with_block


@with_block("tables", "iter_batches")
def test_recording_and_training(block, tmp_path):
    def rollout(episode):
        return {"obs": np.ones((5, 2, 2)), "reward": np.ones(5), "episode": np.full(5, episode)}

    fresh, duckdb, learned = ow.ReplayBuffer(steps=9), pytest.importorskip("duckdb"), []
    fresh.extend(rollout(9))
    given = {"rollouts": map(rollout, range(2)), "folder": tmp_path, "learn": learned.append}
    names = run(block, fresh=fresh, duckdb=duckdb, **given)
    assert names["returns"] == [(0, 5), (1, 5)] and len(names["recorded"]) == 10
    assert learned[0]["obs"].shape == (256, 2, 2) and (learned[0]["episode"] == 9).sum() == 128


@with_block("tables", 'ragged="tokens"')
def test_token_sequences(block, channel, tmp_path):
    lengths = [t % 4 for t in range(70)]
    fill(
        channel,
        [
            {"tokens": np.ones(n, "i4"), "prompt": "p" * t, "reward": t % 2 * 1.0}
            for t, n in enumerate(lengths)
        ],
    )
    paths, learned = (tmp_path / f"{n}.parquet" for n in itertools.count()), []
    given = {"paths": paths, "folder": tmp_path, "pq": pq, "pad_id": -1}
    responses = run(block, channel=channel, learn=lambda *a: learned.append(a), **given)[
        "responses"
    ]
    assert responses.seq_lens.tolist() == lengths and responses.state["prompt"][69] == "p" * 69
    tokens, mask, _ = learned[0]
    assert mask.shape == (32, 512) and tokens[:2, -3:].tolist() == [[-1, -1, 1], [1, 1, 1]]


@with_block("tables", "polars.DataFrame")
def test_other_libraries_read_a_batch(block, channel):
    libraries = {name: pytest.importorskip(name) for name in ("duckdb", "polars")}
    channel.send({"reward": np.array([1.0, 2.0, 9.0]), "done": np.array([False, False, True])})
    names = run(block, batch=channel.receive(), **libraries)
    assert names["frame"].shape == (3, 2) and names["rows"] == [(1.5,)]
