"""Arrays and containers from other libraries, through every helper."""

import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

import obswire as ow
from obswire._batch.tensors import to_tensors


class LazyFrames:
    def __init__(self, array):
        self._frames = list(array)

    def __array__(self, dtype=None, copy=None):
        return np.stack(self._frames)


class OnlyDLPack:
    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


foreign = pytest.mark.parametrize("wrap", [LazyFrames, OnlyDLPack])
FRAMES = np.arange(6, dtype=np.uint8).reshape(3, 2)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def rllib():
    return pytest.importorskip("ray.rllib.policy.sample_batch")


@foreign
def test_an_object_that_offers_an_array_is_one(wrap):
    items = [wrap(FRAMES), FRAMES, wrap(FRAMES)]
    for join, model in (ow.stack, np.stack), (ow.concat, np.concatenate):
        expected = model([FRAMES] * 3)
        assert_array_equal(join(items), expected, strict=True)
        assert_array_equal(join(items[1:] + items[:1]), expected, strict=True)
        assert_array_equal(join(items, out=np.empty_like(expected)), expected)
    assert ow.to_arrow(wrap(FRAMES))["value"].to_pylist() == FRAMES.tolist()
    sequences = ow.Sequences(wrap(FRAMES), None, wrap(np.array([2, 1])))
    assert_array_equal(sequences.padded()[0][0], FRAMES[:2])
    assert_array_equal(sequences.split(2)[1].steps, FRAMES[2:])


@foreign
def test_it_becomes_a_tensor(torch, wrap):
    assert to_tensors({"obs": wrap(FRAMES)})["obs"].tolist() == FRAMES.tolist()


@pytest.mark.parametrize("leaf", [pa.table({"x": [1]}), pa.array([1, None])])
def test_column_names_and_nulls_are_not_lost_to_an_array(leaf):
    assert ow.stack([leaf])[0].equals(leaf)


@pytest.mark.parametrize("reward", [0.5, np.ones(2)])
def test_an_episode_of_dm_env_stacks(reward):
    dm_env = pytest.importorskip("dm_env")
    obs = {"joints": np.ones(3)}
    steps = [dm_env.restart(obs), dm_env.transition(reward, obs), dm_env.termination(reward, obs)]
    episode = ow.stack(steps)
    assert type(episode) is dm_env.TimeStep
    assert episode.first().tolist() == [True, False, False]
    assert episode.observation["joints"].shape == (3, 3)
    assert episode.discount.tolist() == [None, 1, 0]
    assert_array_equal(ow.stack(steps[1:]).reward, np.stack([reward] * 2), strict=True)
    assert ow.to_arrow(ow.concat([episode] * 2))["discount"].to_pylist() == [None, 1, 0] * 2


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", ["jagged", "strided"])
def test_jagged_tensors_are_concatenated_or_named(torch, layout):
    def ids(*rows, dtype=torch.int64):
        rows = [torch.tensor(row, dtype=dtype) for row in rows]
        return {"ids": torch.nested.nested_tensor(rows, layout=getattr(torch, layout))}

    def rows(value):
        return [row.tolist() for row in value["ids"].unbind()]

    first, second = ids([1, 2], [3]), ids([4, 5, 6])
    joined = ow.concat([first, second])
    assert rows(joined) == ow.to_arrow(joined)["ids"].to_pylist() == [[1, 2], [3], [4, 5, 6]]
    assert rows(ow.Sequences(joined, None, [2, 1]).split(2)[1].steps) == rows(second)
    dense = {"ids": torch.ones(1, 2)}
    for call in [
        lambda: ow.stack([first, first]),
        lambda: ow.concat([first, dense]),
        lambda: ow.concat([dense, first]),
        lambda: ow.concat([first], out=dense),
        lambda: ow.concat([first, ids([1], dtype=torch.int8)]),
        lambda: ow.Sequences(first, None, [2]).padded(),
    ]:
        with pytest.raises(ow.ShapeError, match=r"\['ids'\] is .*jagged"):
            call()


def test_sparse_tensors_are_joined_or_named(torch):
    sparse = torch.eye(2).to_sparse()
    assert torch.equal(ow.stack([sparse] * 2).to_dense(), torch.eye(2).expand(2, 2, 2))
    assert ow.to_arrow(sparse)["value"].to_pylist() == [[1, 0], [0, 1]]
    with pytest.raises(ow.ShapeError, match=r"value\['x'\] has tensors that torch cannot join"):
        ow.concat([{"x": sparse}, {"x": torch.eye(2)}])


def recurrent(rllib, seq_lens, **settings):
    rows = sum(seq_lens)
    columns = {"obs": np.ones((rows, 2)), "infos": [{"mask": np.ones(2)}] * rows}
    state = {"state_in_0": np.ones((len(seq_lens), 4)), "seq_lens": seq_lens}
    return rllib.SampleBatch(columns | state, **settings)


def test_sample_batches_join_as_rllib_joins_them(rllib):
    items = [
        recurrent(rllib, [2], _num_grad_updates=1),
        recurrent(rllib, [3, 3], _num_grad_updates=5),
    ]
    joined, expected = ow.concat(items), rllib.concat_samples(items)
    np.testing.assert_equal(dict(joined), dict(expected))
    for name in "count", "max_seq_len", "num_grad_updates":
        assert getattr(joined, name) == getattr(expected, name)
    with pytest.raises(ow.ShapeError, match="differs from item 0 in time_major") as caught:
        ow.concat([items[0], recurrent(rllib, [2], _time_major=True)])
    assert [item.time_major for item in caught.value.consumed] == [None, True]


def test_a_sample_batch_stacks_and_converts(rllib, torch):
    batch = rllib.SampleBatch({"obs": FRAMES, "rewards": np.ones(3)}, _is_training=True)
    assert ow.stack([batch] * 2, axis=1)["obs"].shape == (3, 2, 2)
    tensors = to_tensors(batch)
    assert (type(tensors), len(tensors), tensors.is_training) == (rllib.SampleBatch, 3, True)
    assert torch.is_tensor(tensors["obs"])
    assert ow.to_arrow(batch).shape == (3, 2)


def test_multi_agent_batches_add_up_their_steps(rllib, torch):
    def batch(**rows):
        policies = {key: rllib.SampleBatch(obs=np.ones(count)) for key, count in rows.items()}
        return rllib.MultiAgentBatch(policies, env_steps=sum(rows.values()))

    joined = ow.concat([batch(a=1, b=2), batch(b=4, a=3)])
    for each in joined, to_tensors(joined):
        assert (each.env_steps(), len(each["a"]), len(each["b"])) == (10, 4, 6)
    assert torch.is_tensor(to_tensors(joined)["a"]["obs"])
