"""The steps that users really have: in other libraries' batches, and with pinned dtypes."""

import collections
import copy
import warnings

import numpy as np
import pytest

import obswire as ow

Transition = collections.namedtuple("Transition", "obs reward next_obs")
ADDS = {
    "append": lambda replay, steps: replay.extend(iter(steps)),
    "list": lambda replay, steps: replay.extend(steps),
    "columns": lambda replay, steps: replay.extend(ow.stack(steps)),
    "columns of one": lambda replay, steps: [replay.extend(ow.stack([step])) for step in steps],
}


def in_order(replay):
    """A draw, and the row in it of each step, oldest first."""
    drawn = replay.draw(50 * len(replay))
    return drawn.value, np.unique(drawn.ids, return_index=True)[1]


def column(replay, key):
    value, rows = in_order(replay)
    return value[key][rows]


class TestContainers:
    @pytest.mark.parametrize("next_of", [{"next_obs": "obs"}, {2: 0}, {-1: "obs"}])
    def test_the_fields_of_a_namedtuple_work_by_name_and_by_position(self, next_of):
        frames = np.random.default_rng(0).random((201, 100))
        replay = ow.ReplayBuffer(steps=200, next_of=next_of, dtypes={"reward": "f2"}, seed=0)
        replay.extend(Transition(frames[:-1], np.ones(200), frames[1:]))
        drawn = replay.draw(20)
        assert replay.nbytes < 1.1 * frames.nbytes
        assert drawn.value.reward.dtype == np.float16
        np.testing.assert_array_equal(drawn.value.next_obs, frames[drawn.ids + 1])

    def test_a_sample_batch_is_columns(self):
        batch = pytest.importorskip("ray.rllib.policy.sample_batch").SampleBatch
        replay = ow.ReplayBuffer(steps=8, seed=0)
        for first in (0, 3):
            replay.extend(batch(obs=np.ones((3, 4)), rewards=first + np.arange(3.0)))
        assert column(replay, "rewards").tolist() == [0, 1, 2, 3, 4, 5]
        assert (type(replay.sample(5)), len(replay.sample(5))) == (batch, 5)

    def test_a_tensordict_is_columns(self):
        torch, tensordict = pytest.importorskip("torch"), pytest.importorskip("tensordict")
        names = tensordict.NonTensorStack(*map(tensordict.NonTensorData, ["up", "down", "left"]))
        steps = tensordict.TensorDict(
            {"t": torch.arange(3), "name": names, "next": {"episode": torch.zeros(3).long()}}, [3]
        )
        replay = ow.ReplayBuffer(steps=8, order=(("next", "episode"), "t"), seed=0)
        replay.extend(steps[:2])
        replay.append(steps[2])
        for each in (replay, copy.deepcopy(replay)):
            assert [step.batch_size for step in each] == [()] * 3
            value = each.draw(2, length=3).value
            assert value.batch_size == (2, 3)
            assert value["t"].tolist() == [[0, 1, 2]] * 2
            assert value.get("name").tolist() == [["up", "down", "left"]] * 2

    def test_lazy_frames_are_arrays(self):
        class LazyFrames:
            def __array__(self, dtype=None, copy=None):
                return np.ones((4, 8, 8), np.uint8)

        replay = ow.ReplayBuffer(steps=2, frames={"obs": 0})
        replay.extend([{"obs": LazyFrames()}] * 2)
        assert replay.sample(1)["obs"].sum() == 4 * 8 * 8


class TestDtypes:
    @pytest.mark.parametrize("add", ADDS.values(), ids=ADDS)
    @pytest.mark.parametrize(
        ("dtype", "values"),
        [
            (np.float32, [0.1, 3, np.float64(0.7), True, np.inf]),
            (np.uint8, [255, 2.0, np.int8(3)]),
            (bool, [True, 0, 1.0]),
            ("U5", ["up", "right"]),
        ],
    )
    def test_a_pinned_column_takes_what_it_can_hold(self, add, dtype, values):
        replay = ow.ReplayBuffer(steps=8, dtypes={"x": dtype}, seed=0)
        add(replay, [{"x": value} for value in values])
        np.testing.assert_array_equal(
            column(replay, "x"), np.array(values).astype(dtype), strict=True
        )

    @pytest.mark.parametrize(
        ("dtype", "bad"),
        [("u1", 256), ("u1", -1), ("i8", 0.5), ("i4", np.nan), ("f4", 1e39), ("?", 2), ("f8", "1")],
    )
    def test_a_pinned_column_refuses_the_rest(self, dtype, bad):
        replay = ow.ReplayBuffer(steps=8, dtypes={"x": dtype})
        for held in range(2):
            with pytest.raises(ow.ShapeError, match=r"step\['x'\] has a value .* cannot hold"):
                replay.append({"x": bad})
            assert len(replay) == held
            replay.append({"x": 1})

    def test_the_nearest_key_decides(self):
        replay = ow.ReplayBuffer(steps=1, dtypes={("obs", "id"): "i2", "obs": "f4"})
        replay.append({"obs": {"id": 1, "x": 1}, "reward": 1})
        value = replay.sample(1)
        assert [leaf.dtype for leaf in (*value["obs"].values(), value["reward"])] == [
            "i2",
            "f4",
            "i8",
        ]

    def test_a_missing_key_is_refused(self):
        with pytest.raises(ow.ShapeError, match="dtypes names 'rewards', but"):
            ow.ReplayBuffer(steps=1, dtypes={"rewards": "f4"}).append({"reward": 1})

    @pytest.mark.parametrize("options", [{}, {"frames": {"obs": 0}}, {"compress": True}])
    def test_a_promotion_that_would_drop_many_steps_is_refused(self, options):
        frames = np.random.default_rng(0).integers(256, size=(300, 84, 84), dtype=np.uint8)
        replay = ow.ReplayBuffer(max_bytes="1MiB", **options)
        replay.extend({"obs": frames})
        held = len(replay)
        cost = (
            rf"drop about \d+ of its {held} steps.*\['obs'\] to float64.*dtypes={{'obs': 'uint8'}}"
        )
        with pytest.raises(ow.ShapeError, match=cost):
            replay.append({"obs": np.zeros((84, 84))})
        np.testing.assert_array_equal(ow.stack(replay)["obs"], frames[-held:], strict=True)

    def test_so_is_a_new_part_that_would_drop_most(self):
        replay = ow.ReplayBuffer(max_bytes="64KiB")
        replay.extend({"t": np.arange(9000), "image": None})
        with pytest.raises(ow.ShapeError, match=r"adding step\['image'\].*begin with such a step"):
            replay.append({"t": 0, "image": np.zeros(100)})
        assert len(replay) == 8192

    def test_a_costly_promotion_that_drops_no_step_warns(self):
        replay = ow.ReplayBuffer(max_bytes="8MiB")
        replay.extend({"obs": np.zeros((100, 84, 84), np.uint8)})
        cost = r"step\['obs'\] to float64.*148 steps, not 1,188.*dtypes={'obs': 'uint8'}"
        with pytest.warns(UserWarning, match=cost) as caught:
            replay.append({"obs": np.zeros((84, 84))})
        assert (len(replay), caught[0].filename) == (101, __file__)

    def test_a_cheap_promotion_is_silent(self):
        replay = ow.ReplayBuffer(max_bytes="1MiB")
        with warnings.catch_warnings(action="error"):
            replay.extend({"obs": np.zeros(20), "reward": r} for r in (False, 1, 0.5))
        assert column(replay, "reward").tolist() == [0, 1, 0.5]
