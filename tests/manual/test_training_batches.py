import contextlib
from itertools import islice

import numpy as np
import pytest

import obswire as ow
from manual.blocks import fill, run, with_block


@with_block("training-batches", "ow.concat")
def test_stack_and_concat(block, channel):
    fill(channel, [np.full(5, t) for t in range(32 + 4 + 8 + 32)])
    names = run(block, channel=channel, islice=islice, buffers=np.zeros((32, 5), int))
    assert names["batch"].shape == (5, 8) and list(names["buffers"][:, 0]) == list(range(44, 76))


@with_block("training-batches", "optional=")
def test_optional_keys(block):
    names = run(block)
    shown = eval(block.splitlines()[-1], names)
    assert shown.tolist() == [None, {"r": 9.0}]


@with_block("training-batches", "suppress")
def test_stacking_to_the_end(block, channel):
    fill(channel, range(40))
    run(block, channel=channel, contextlib=contextlib, islice=islice, learn=(got := []).append)
    assert list(map(len, got)) == [32, 8]


@with_block("training-batches", "ow.Sequences")
def test_recurrent_batches(block, channel):
    torch = pytest.importorskip("torch")
    actor, learner = block.split("\n\n")
    state = np.zeros((4, 512), np.float32)
    run(actor, channel=channel, obs=np.ones((32, 3), np.float32), h=state, c=state + 1)
    channel.close()
    names = run(learner, channel=channel, lstm=torch.nn.LSTM(3, 512, batch_first=True))
    assert names["output"].shape == (4, 8, 512)


@with_block("training-batches", "# rows, if")
def test_the_rule_for_lists(block):
    rows, columns, either = block.splitlines()
    names = {"np": np, "a": np.ones(4), "b": np.ones(4), "c": np.ones(4)}
    assert len(ow.concat([eval(rows, names)] * 2)["obs"]) == 6
    names = {"np": np, "h": np.ones((3, 8)), "c": np.ones((3, 8))}
    assert np.shape(ow.concat([eval(columns, names)] * 2)["state"]) == (2, 6, 8)
    with pytest.raises(ow.ShapeError, match="two readings"):
        ow.concat([eval(either, {"np": np, "h": np.ones((2, 8)), "c": np.ones((2, 8))})] * 2)
