"""`ReplayBuffer`: what goes in comes out, and what does not fit changes nothing."""

import collections
import dataclasses
import itertools
import threading
import types

import numpy as np
import pytest

import obswire as ow
from obswire._tree.tree import leaves, map_leaves

Transition = collections.namedtuple("Transition", "obs reward")


@dataclasses.dataclass(frozen=True)
class Goal:
    position: object


def step(i, **changes):
    return {"id": i, "obs": np.full((2, 3), i, np.float32), "reward": i / 2} | changes


def columns(ids):
    ids = np.array(ids, np.int64)
    return {
        "id": ids,
        "obs": np.ones((1, 2, 3), "f4") * ids[:, None, None].astype("f4"),
        "reward": ids / 2,
    }


def contents(replay):
    """Every step once, in the order of their ids."""
    sample = replay.sample(40 * len(replay))
    _, first = np.unique(sample["id"], return_index=True)
    assert len(first) == len(replay)
    return map_leaves(lambda leaf: leaf[first], sample)


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    for (path, got), (same_path, wanted) in zip(leaves(actual), leaves(expected), strict=True):
        assert path == same_path
        np.testing.assert_array_equal(got, wanted, strict=True)


def filled(*steps, **options):
    replay = ow.ReplayBuffer(**({"steps": 8, "seed": 0} | options))
    for one in steps:
        replay.append(one)
    return replay


class TestStoring:
    def test_the_oldest_step_leaves_first(self):
        replay = filled(steps=5)
        for i in range(12):
            replay.append(step(i))
            assert_same(contents(replay), columns(range(max(0, i - 4), i + 1)))

    @pytest.mark.parametrize("sizes", [(3, 4), (5, 5), (2, 13), (0, 1, 0)])
    def test_extend_takes_columns(self, sizes):
        replay, ids = filled(steps=5), itertools.count()
        for size in sizes:
            replay.extend(columns(list(itertools.islice(ids, size))))
        assert_same(contents(replay), columns(range(sum(sizes))[-5:]))

    @pytest.mark.parametrize("kind", [list, iter])
    def test_extend_takes_steps(self, kind):
        replay = filled(steps=5)
        for ids in ([], range(3), range(3, 7)):
            replay.extend(kind([step(i) for i in ids]))
        assert_same(contents(replay), columns(range(2, 7)))

    def test_extend_tells_a_list_of_columns_from_a_list_of_steps(self):
        replay = filled()
        replay.extend([np.zeros((3, 4)), {"a": np.zeros(3)}])
        replay.extend([[np.zeros(4), {"a": 0.0}]] * 2)
        replay.extend([np.zeros((2, 4)), {"a": np.zeros(2)}])
        assert len(replay) == 7
        assert_same(replay.sample(1), [np.zeros((1, 4)), {"a": np.zeros(1)}])

    def test_samples_are_nested_like_steps(self):
        def nested(x):
            inner = collections.OrderedDict({2: x, (1, "b"): [x, None, {}]})
            return Transition(collections.defaultdict(list, z=inner, a=(Goal(x),)), x)

        sample = filled(nested(1.5), nested(1.5)).sample(3)
        assert_same(sample, nested(np.full(3, 1.5)))
        assert type(sample.obs["a"][0]) is Goal
        assert sample.obs.default_factory is list
        assert type(sample.obs["z"]) is collections.OrderedDict
        assert sample.obs["z"][1, "b"][2] == {}

    def test_later_steps_may_use_other_containers_and_key_orders(self):
        later = types.MappingProxyType({"b": [2, 3], "a": 1})
        sample = filled({"a": 0, "b": (0, 0)}, later, steps=1).sample(1)
        assert_same(sample, {"a": np.array([1]), "b": (np.array([2]), np.array([3]))})

    @pytest.mark.parametrize(
        "leaf",
        [
            np.arange(24).reshape(2, 3, 4).transpose(2, 0, 1)[::-1],
            np.broadcast_to(np.float16(2), (3, 2)),
            np.arange(3, dtype=">i4"),
            np.array([(1, 2.5)], "i1,f8"),
            np.array(["ab", "c"]),
            np.zeros((4, 0)),
            np.array(3),
            *(np.float32(0.1), np.uint8(200), np.bool_(True), np.datetime64("2020-01-02")),
            *(True, -7, 2**63, 0.1, 1j, "left"),
        ],
        ids=repr,
    )
    def test_leaves_keep_their_dtype_shape_and_value(self, leaf):
        replay = filled({"x": leaf}, {"x": leaf})
        expected = {"x": np.array([leaf] * 9, np.asarray(leaf).dtype)}
        replay.extend(map_leaves(lambda rows: rows[::2], expected))
        assert_same(replay.sample(9), expected)

    def test_tensors_are_stored_as_arrays(self):
        torch = pytest.importorskip("torch")
        tensor = torch.arange(6.0, requires_grad=True).reshape(2, 3).T
        replay = filled({"x": tensor})
        replay.extend({"x": tensor[None].bfloat16()})
        assert_same(replay.sample(9), {"x": np.stack([tensor.detach().numpy()] * 9)})

    def test_steps_and_samples_share_no_memory_with_the_buffer(self):
        one = step(1)
        replay = filled(one)
        one["obs"][:] = 7
        replay.sample(1)["obs"][:] = 8
        assert_same(contents(replay), columns([1]))

    def test_batches_are_copied_and_not_held(self, cluster):
        replay = filled()
        with ow.Channel("4MiB") as channel:
            for value in (step(0), columns([1, 2]), step(3), step(4), step(5)):
                channel.send(value)
            channel.close()
            for add in (replay.append, replay.extend, lambda batch: replay.extend([batch])):
                batch = channel.receive()
                add(batch)
                assert batch.release()
            replay.extend(channel)
        assert_same(contents(replay), columns(range(6)))

    def test_threads_never_see_half_a_step(self):
        def wide(i):  # enough for each copy to release the GIL
            return {"a": np.full(2**22, i, np.uint8), "b": np.full(2**22, i, np.uint8)}

        replay = filled(wide(0), steps=1)
        writer = threading.Thread(target=replay.extend, args=(map(wide, range(60)),))
        writer.start()
        while writer.is_alive():
            a, b = replay.sample(1).values()
            assert a.min() == a.max() == b.min() == b.max()
        writer.join()
        assert replay.sample(1)["a"].min() == 59


class TestReading:
    def test_a_loop_gives_a_copy_of_each_step_oldest_first(self):
        replay = filled(*map(step, range(700)), steps=6e2)
        for one in replay:
            one["obs"][:] = -1
        np.testing.assert_equal(list(replay), list(map(step, range(100, 700))))
        assert list(filled()) == []

    def test_a_loop_may_add_steps(self):
        replay = filled(*map(step, range(300)), steps=300)
        for one in replay:
            replay.append(step(300 + one["id"]))
        assert [one["id"] for one in replay] == list(range(300, 600))

    @pytest.mark.parametrize("size", [3, 20])
    def test_a_buffer_extends_another_with_other_options(self, size):
        new = filled(steps=size, alpha=0.5, dtypes={"id": "i2"})
        new.extend(filled(*map(step, range(12))))
        new.extend(filled())
        np.testing.assert_equal(list(new), list(map(step, range(4, 12)))[-size:])

    @pytest.mark.parametrize(("given", "weights"), [(None, [1, 1 / 4]), ([2, 1], [1 / 2, 1])])
    def test_its_priorities_come_along(self, given, weights):
        old, new = filled(alpha=0.5), filled(alpha=1)
        old.extend(columns([0, 1]), priorities=[1, 4])
        new.extend(old, priorities=given)
        drawn = new.draw(50)
        np.testing.assert_allclose(drawn.weights, np.take(weights, drawn.ids))


class TestSampling:
    def test_is_uniform_and_with_replacement(self):
        counts = np.bincount(filled(*map(step, range(12))).sample(80_000)["id"])[4:]
        np.testing.assert_allclose(counts, [10_000] * 8, rtol=0.04)

    def test_follows_the_seed(self):
        draws = [filled(*map(step, range(8)), seed=seed).sample(30)["id"] for seed in (1, 1, 2)]
        assert draws[0].tolist() == draws[1].tolist() != draws[2].tolist()

    def test_no_steps_are_a_batch_too(self):
        assert_same(filled(step(1)).sample(0), columns([]))

    def test_an_empty_buffer_says_so(self):
        with pytest.raises(ow.Empty, match="no steps"):
            filled().sample(1)

    @pytest.mark.parametrize(
        ("n", "error"), [(-1, ValueError), (2.5, TypeError), (None, TypeError)]
    )
    def test_n_is_checked(self, n, error):
        with pytest.raises(error, match="n="):
            filled(step(0)).sample(n)


class TestPromotion:
    @pytest.mark.parametrize(
        "rewards",
        [
            (0, 0.5, 1),
            (False, 2, 0.25, True),
            (np.float32(1), 0.1, np.float32(0.1)),
            (np.uint8(200), np.int8(-1), 70_000),
            (np.array([1, 2]), np.array([0.5, np.nan], np.float32)),
            ("up", "right", "up"),
        ],
        ids=repr,
    )
    def test_nothing_is_truncated(self, rewards):
        steps = [step(i, reward=reward) for i, reward in enumerate(rewards)]
        by_list = filled()
        by_list.extend(steps)
        for replay in (filled(*steps), by_list):
            assert_same(contents(replay)["reward"], np.stack(rewards))

    @pytest.mark.parametrize("rewards", [(2**53 + 1, 0.5), (0.5, 2**53 + 1), (-1, 2**63 + 1)])
    def test_a_promotion_that_would_round_is_refused(self, rewards):
        replay = filled(step(0, reward=rewards[0]))
        with pytest.raises(ow.ShapeError, match=r"step\['reward'\] must be stored as float64"):
            replay.append(step(1, reward=rewards[1]))
        assert_same(contents(replay)["reward"], np.array(rewards[:1]))

    def test_a_step_that_has_left_does_not_stand_in_the_way(self):
        replay = filled(*(step(0, reward=r) for r in (2**53 + 1, 1, 0.5)), steps=1)
        assert replay.sample(1)["reward"] == 0.5


class TestRefusals:
    @pytest.mark.parametrize(
        ("bad", "error", "message"),
        [
            (
                step(9, obs=np.zeros((3, 2))),
                ow.ShapeError,
                r"\['obs'\] has shape \(3, 2\).*\(2, 3\)",
            ),
            (step(0.5, obs=np.zeros(3, "f4")), ow.ShapeError, r"\['obs'\] has shape \(3,\)"),
            (step(9, obs=0.0), ow.ShapeError, r"\['obs'\] has shape \(\)"),
            (step(9, reward=np.zeros(1)), ow.ShapeError, r"\['reward'\] has shape \(1,\)"),
            (step(9, reward=[1.0]), ow.ShapeError, r"\['reward'\] is a list of length 1, but"),
            (None, ow.ShapeError, "holds no arrays or numbers"),
            (step(9, reward="1"), ow.ShapeError, r"\['reward'\] has dtype <U1.*float64"),
            (step(9, info=1), ow.ShapeError, r"has the extra keys \['info'\]"),
            ({"id": 9, "ob": 1, "reward": 1}, ow.ShapeError, r"lacks the keys \['obs'\] and has"),
            ((9, 1, 1), ow.ShapeError, "is a tuple of length 3, but the first step has a dict"),
            (step(9, reward=object()), TypeError, r"\['reward'\] is an object that is not plain"),
            (step(2**130), TypeError, r"\['id'\] needs over 128 bits"),
            (step(9, obs=np.ma.zeros((2, 3), "f4")), TypeError, r"\['obs'\] is an array"),
        ],
    )
    def test_a_wrong_step_leaves_the_buffer_as_it_was(self, bad, error, message):
        replay = filled(*map(step, range(4)), steps=4)
        with pytest.raises(error, match=f"step.*{message}"):
            replay.append(bad)
        with pytest.raises(error, match=rf"steps\[1\].*{message}"):
            replay.extend([step(8.5), bad])
        assert_same(contents(replay), columns(range(4)))

    @pytest.mark.parametrize(
        ("bad", "message"),
        [
            (columns([8, 9]) | {"reward": np.zeros(3)}, r"\['reward'\] has 3 rows, but .* has 2"),
            (columns([8, 9]) | {"obs": np.zeros((2, 6))}, r"\['obs'\] has shape \(6,\)"),
            (step(9), "use append for one step"),
        ],
    )
    def test_wrong_columns_leave_the_buffer_as_it_was(self, bad, message):
        replay = filled(*map(step, range(4)), steps=4)
        with pytest.raises(ow.ShapeError, match=message):
            replay.extend(bad)
        assert_same(contents(replay), columns(range(4)))

    def test_a_missing_key_is_not_made_up(self):
        later = collections.defaultdict(int, b=1)
        with pytest.raises(ow.ShapeError, match="lacks"):
            filled({"a": 1}, later)
        assert later == {"b": 1}

    def test_a_wrong_first_step_fixes_nothing(self):
        replay, endless = filled(), []
        endless.append(endless)
        for bad, error in [({}, ow.ShapeError), ([object()], TypeError), (endless, RecursionError)]:
            with pytest.raises(error):
                replay.append(bad)
        replay.append(step(1))
        assert_same(contents(replay), columns([1]))

    def test_extend_needs_several_of_something(self):
        with pytest.raises(TypeError, match="steps is an int"):
            filled().extend(3)

    @pytest.mark.parametrize(
        ("options", "error", "message"),
        [
            ({}, ValueError, "needs a limit"),
            ({"steps": 0}, ValueError, "steps=0 must be at least 1"),
            ({"steps": 2.5}, TypeError, "give an int"),
            ({"steps": True}, TypeError, "give an int"),
            ({"max_bytes": "lots"}, ValueError, "max_bytes='lots' is not a size"),
            ({"steps": 1, "next_of": "obs"}, TypeError, "give a dict"),
            ({"steps": 1, "next_of": {"a": "a"}}, ValueError, "follow itself"),
            ({"steps": 1, "next_of": {"a": "b", "b": "c", "c": "b"}}, ValueError, "follow itself"),
            ({"steps": 1, "alpha": -1}, ValueError, "alpha=-1 must be finite and not negative"),
            ({"steps": 1, "alpha": True}, TypeError, "give a number"),
            ({"steps": 1, "order": "ep"}, TypeError, "keys of the episode and the time"),
            ({"steps": 1, "order": ("t", "t")}, ValueError, "one key twice"),
            ({"steps": 1, "order": (["a", "t"], "t")}, ValueError, "one key twice"),
            ({"steps": 1, "order": ([], "t")}, ValueError, "by 1 to 15 keys"),
            ({"steps": 1, "optional": {"info": True}}, TypeError, "must be a key"),
            ({"steps": 1, "fill": 0}, TypeError, "give a dict"),
            ({"steps": 1, "frames": ["obs"]}, TypeError, "give a dict"),
            ({"steps": 1, "frames": {"obs": None}}, TypeError, r"frames\['obs'\]=None"),
            ({"steps": 1, "compress": "lz4"}, TypeError, "True or False"),
            ({"steps": 1, "dtypes": {"a": object}}, TypeError, "dtype of a fixed size"),
            ({"steps": 1, "dtypes": {"a": "real"}}, TypeError, "dtype of a fixed size"),
        ],
    )
    def test_options_are_checked(self, options, error, message):
        with pytest.raises(error, match=message):
            ow.ReplayBuffer(**options)


def test_repr_shows_the_state():
    assert repr(filled(step(0), step(1))) == "<ReplayBuffer of 2 steps in 320 B>"
