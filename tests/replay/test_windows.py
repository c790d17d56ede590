"""`order`, and the n-step returns and sequences that are built on it."""

import collections

import numpy as np
import pytest

import obswire as ow

ORDER = ("episode", "t")


def step(episode, t, reward=1, **changes):
    fixed = {"episode": episode, "t": t, "obs": t, "next_obs": t + 1, "terminated": False}
    return fixed | {"reward": reward} | changes


def ordered(*steps, **options):
    replay = ow.ReplayBuffer(**{"steps": 100, "order": ORDER, "seed": 0} | options)
    for one in steps:
        replay.append(one)
    return replay


def arrivals(text, **options):
    return ordered(*(step(word[0], int(word[1:])) for word in text.split()), **options)


def transitions(replay, n_step):
    """The columns of every step's n-step transition, in the order of arrival."""
    drawn = replay.draw(1000, n_step=n_step)
    _, rows = np.unique(drawn.ids, return_index=True)
    columns = drawn.value | {"discount": drawn.discounts}
    return {key: leaf[rows].tolist() for key, leaf in columns.items()}


def sequences(replay, length):
    value = replay.draw(1000, length=length).value
    names = np.char.add(value["episode"], value["t"].astype(str))
    return {"-".join(row) for row in names}


class TestNStep:
    def test_a_window_ends_with_its_episode(self):
        replay = ordered(step("A", 0, 1), step("A", 1, 2), *(step("B", t, 100) for t in (2, 3, 4)))
        found = transitions(replay, ow.NStep(3, 0.5))
        assert found["reward"] == [2.0, 2.0, 175, 150, 100]
        assert found["discount"][:2] == [0.25, 0.5]
        assert (found["obs"][:2], found["next_obs"][:2]) == ([0, 1], [2, 2])

    def test_a_window_ends_with_what_has_arrived(self):
        found = transitions(arrivals("A0 A1 A2 A3"), ow.NStep(3, 0.5))
        assert found["reward"] == [1.75, 1.75, 1.5, 1]
        assert found["discount"] == [0.125, 0.125, 0.25, 0.5]

    @pytest.mark.parametrize("end", ["terminated", "truncated", "done", "dones", "terminations"])
    @pytest.mark.parametrize(("true", "false"), [(True, False), (1.0, -0.0), (True, None)])
    def test_a_window_ends_where_a_step_says_so(self, end, true, false):
        replay = ordered(*(step("A", t, **{end: true if t == 1 else false}) for t in range(4)))
        found = transitions(replay, ow.NStep(3, 1.0))
        assert (found["reward"], found["next_obs"]) == ([2, 1, 2, 1], [2, 2, 4, 4])
        assert found[end] == [true, true, false, false]
        assert sequences(replay, 2) == {"A0-A1", "A2-A3"}
        assert transitions(replay, ow.NStep(3, 1.0, ends=()))["reward"] == [3, 3, 2, 1]

    def test_the_ends_may_have_other_names(self):
        replay = ordered(*(step("A", t, info={"lost": t == 1}) for t in range(4)))
        n_step = ow.NStep(3, 1.0, ends=[("info", "lost")])
        value = replay.draw(50, n_step=n_step, length=2).value
        assert set(value["t"][:, 0]) == {0, 2}
        np.testing.assert_array_equal(value["info"]["lost"], value["t"] < 2)

    def test_what_tells_of_the_end_or_the_next_state_comes_from_the_last_step(self):
        lasts = ["next_state", "after", "next", "dones"]
        steps = [dict.fromkeys([*lasts, "t", "state", "nexus"], t) for t in range(2)]
        steps = [each | {"episode": 0, "reward": 1} for each in steps]
        found = transitions(ordered(*steps, next_of={"after": "state"}), ow.NStep(2, 1.0))
        assert [key for key in steps[0] if found[key][0] == 1] == lasts

    def test_a_next_state_of_another_name_is_not_guessed(self):
        replay = ordered({"episode": 0, "t": 0, "reward": 1, "obs": 0, "new_obs": 1})
        with pytest.raises(ow.ShapeError, match=r"'obs' or 'new_obs' is the next state.*last="):
            replay.draw(1, n_step=ow.NStep(2, 1.0))
        assert transitions(ordered({"episode": 0, "t": 0, "reward": 1}), ow.NStep(2, 1.0))

    def test_none_is_no_reward_and_a_last_none_stays_none(self):
        replay = ordered(step(0, 0, None))
        assert transitions(replay, ow.NStep(2, 0.5))["reward"] == [0]
        replay.extend([step(0, 1, 4), step(0, 2, None, next_obs=None)])
        found = transitions(replay, ow.NStep(2, 0.5))
        assert (found["reward"], found["next_obs"]) == ([2, 4, 0], [2, None, None])

    def test_a_key_inside_a_part_that_may_be_none_is_refused(self):
        replay = ordered(step(0, 0, info=None), step(0, 1, info={"r": 1}))
        with pytest.raises(ow.ShapeError, match=r"lies in a part that some have None for.*fill="):
            replay.draw(1, n_step=ow.NStep(2, 0.5, reward=("info", "r")))

    @pytest.mark.parametrize("length", [None, 2])
    @pytest.mark.parametrize("shape", [(), (1,), (3,), (1, 1)])
    def test_the_target_has_the_shape_of_the_rewards(self, shape, length):
        ended = [np.full(shape, t == 1) for t in range(2)]
        replay = ordered(*(step(0, t, np.ones(shape), terminated=ended[t]) for t in range(2)))
        drawn = replay.draw(5, n_step=ow.NStep(1, 0.5), length=length)
        value = drawn.value
        target = value["reward"] + drawn.discounts * ~value["terminated"] * 10
        np.testing.assert_array_equal(target, np.where(value["terminated"], 1.0, 6.0), strict=True)

    def test_rewards_may_be_arrays_and_keep_a_float_dtype(self):
        rewards = np.array([[1, np.inf], [2, 0], [4, 1]], np.float32)
        replay = ordered(
            *(step(0, t, reward) for t, reward in zip((9, 0, 1), rewards, strict=True))
        )
        assert transitions(replay, ow.NStep(2, 0.5))["reward"] == [[1, np.inf], [4, 0.5], [4, 1]]
        assert replay.draw(1, n_step=ow.NStep(2, 0.5)).value["reward"].dtype == np.float32

    def test_keys_may_be_fields_positions_and_paths(self):
        Step = collections.namedtuple("Step", "episode t info after")
        steps = [Step(0, t, {"r": 2, "x": t}, {"a": t, "b": (t,)}) for t in range(2)]
        replay = ordered(*steps, order=("episode", 1))
        drawn = replay.draw(50, n_step=ow.NStep(10**9, 1, reward=("info", "r"), last="after"))
        value = drawn.value
        np.testing.assert_array_equal(value.info["r"], 4 - 2 * value.t)
        np.testing.assert_array_equal(value.info["x"], value.t)
        assert value.after["a"].all() and value.after["b"][0].all()

    def test_each_step_of_a_sequence_has_its_own_window(self):
        drawn = arrivals("A0 A1 A2").draw(1, n_step=ow.NStep(2, 0.5), length=3)
        assert drawn.value["reward"].tolist() == [[1.5, 1.5, 1]]
        assert drawn.discounts.tolist() == [[0.25, 0.25, 0.5]]

    def test_no_steps_are_a_draw_too(self):
        drawn = arrivals("A0 A1").draw(0, n_step=ow.NStep(2, 0.5), length=2)
        assert drawn.value["reward"].shape == drawn.discounts.shape == (0, 2)

    @pytest.mark.parametrize(
        ("make", "error", "message"),
        [
            (lambda: ow.NStep(0, 0.5), ValueError, "n=0 must be at least 1"),
            (lambda: ow.NStep(0.99, 3), TypeError, "give an int"),
            (lambda: ow.NStep(3, 1.5), ValueError, "gamma=1.5 must be at most 1"),
            (lambda: ow.NStep(3, np.nan), ValueError, "gamma=nan"),
            (lambda: ow.NStep(3, 0.5, last=["reward"]), ValueError, "cannot be in last"),
            (lambda: ow.NStep(3, 0.5, reward="r"), ow.ShapeError, r"reward=\) names 'r', but"),
            (lambda: ow.NStep(3, 0.5, last=["done"]), ow.ShapeError, r"last=\) names 'done', but"),
            (lambda: ow.NStep(3, 0.5, reward="episode"), ow.ShapeError, "cannot sum"),
            (lambda: ow.NStep(3, 0.5, ends="over"), ow.ShapeError, r"ends=\) names 'over', but"),
            (lambda: ow.NStep(3, 0.5, ends="episode"), ow.ShapeError, "where a window ends"),
            (lambda: 3, TypeError, "must be an NStep"),
        ],
    )
    def test_a_wrong_one_is_refused(self, make, error, message):
        with pytest.raises(error, match=message):
            arrivals("A0").draw(1, n_step=make())


class TestSequences:
    def test_none_crosses_an_episode_or_a_gap(self):
        replay = arrivals("A0 B0 A1 B1 A3 B2 A4")
        assert sequences(replay, 2) == {"A0-A1", "A3-A4", "B0-B1", "B1-B2"}
        replay.append(step("A", 2))
        assert sequences(replay, 4) == {"A0-A1-A2-A3", "A1-A2-A3-A4"}

    def test_none_crosses_a_step_that_has_left(self):
        replay = arrivals("A1 A0 A2 A3 B0", steps=4)
        assert sequences(replay, 2) == {"A2-A3"}
        replay.append(step("A", 1))
        assert sequences(replay, 3) == {"A1-A2-A3"}

    def test_without_any_the_buffer_is_empty(self):
        with pytest.raises(ow.Empty, match="no 3 steps in a row of one episode"):
            arrivals("A0 A1 A3 B2").draw(1, length=3)

    @pytest.mark.parametrize("loners", [0, 20_000], ids=["common", "rare"])
    def test_each_is_drawn_by_the_priority_of_its_first_step(self, loners):
        replay = ordered(steps=30_000, alpha=1)
        replay.extend([step(-1, t) for t in (3, 2, 1, 0)], priorities=[50, 3, 0, 1])
        replay.extend(ow.stack([step(i, 0) for i in range(loners)]) if loners else [])
        drawn = replay.draw(4000, length=2)
        assert set(zip(drawn.ids.tolist(), drawn.value["t"][:, 0].tolist(), strict=True)) == {
            (1, 2),
            (3, 0),
        }
        assert np.mean(drawn.ids == 1) == pytest.approx(0.75, abs=0.03)
        np.testing.assert_allclose(drawn.weights, np.where(drawn.ids == 1, 1 / 3, 1))


class TestOrder:
    @pytest.mark.parametrize("window", [{"n_step": ow.NStep(2, 0.5)}, {"length": 2}])
    def test_windows_need_it(self, window):
        with pytest.raises(ValueError, match=f"{next(iter(window))} needs .* with order="):
            ordered(step(0, 0), order=None).draw(1, **window)

    @pytest.mark.parametrize("start", [np.int8(-2), np.uint8(126), np.int32(-1), 2**62])
    def test_times_may_be_any_integers(self, start):
        replay = ordered(*(step(0, 0) | {"t": start + type(start)(t)} for t in (2, 0, 3, 1)))
        assert replay.draw(1, length=4).value["t"].tolist() == [[int(start) + t for t in range(4)]]

    @pytest.mark.parametrize("give", [list, ow.stack])
    @pytest.mark.parametrize(
        ("bad", "error", "message"),
        [
            (step("A", 1), ValueError, "two steps have episode 'A' and time 1"),
            (step("B", 7), ValueError, "two steps have episode 'B' and time 7"),
            (step("B", 7, reward=0.5), ValueError, "two steps have episode 'B' and time 7"),
            (step("B", 0.5), ow.ShapeError, r"step\['t'\].*float64.*time must be one int"),
            (step(None, 0), ow.ShapeError, r"\['episode'\] .*None, but order needs it"),
        ],
    )
    def test_a_step_that_has_no_place_changes_nothing(self, give, bad, error, message):
        replay = arrivals("A0 A1", steps=2)
        with pytest.raises(error, match=message):
            replay.extend(give([step("B", 7), bad]))
        assert sequences(replay, 2) == {"A0-A1"}
        assert replay.sample(1)["reward"].dtype == np.int64

    @pytest.mark.parametrize(
        ("first", "message"),
        [
            ({"episode": 0, "time": 0}, r"order names 't', but .* \['episode', 'time'\]"),
            (step(0.5, 0), "episode must be one int or string"),
            (step((1, 2), 0), "has 2 leaves"),
            (step(0, np.arange(2)), r"shape \(2,\)"),
        ],
    )
    def test_it_must_fit_the_first_step(self, first, message):
        replay = ordered()
        with pytest.raises(ow.ShapeError, match=message):
            replay.append(first)
        replay.append(step("A", 0))
        assert sequences(replay, 1) == {"A0"}
