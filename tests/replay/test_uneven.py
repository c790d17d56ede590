"""Steps that are not all alike: with None, with keys that come and go, and with large ids."""

import copy
import pickle
import uuid

import numpy as np
import pytest
import ray

import obswire as ow
from replay.model import row, same

ADDS = {
    "append": lambda replay, steps: replay.extend(iter(steps)),
    "list": lambda replay, steps: replay.extend(steps),
    "columns": lambda replay, steps: replay.extend(ow.stack(steps)),
    "columns of one": lambda replay, steps: [replay.extend(ow.stack([step])) for step in steps],
}
each_add = pytest.mark.parametrize("add", ADDS.values(), ids=ADDS)


def assert_holds(replay, steps):
    """In a loop, in a draw, and in copies."""
    options = replay._options
    resized = ow.ReplayBuffer(steps=len(steps), order=options.order, optional=options.optional)
    resized.extend(replay)
    for each in (replay, pickle.loads(pickle.dumps(replay)), resized):
        assert all(same(got, step) for got, step in zip(each, steps, strict=True))
        drawn = each.draw(100)
        assert all(same(row(drawn.value, at), steps[id_]) for at, id_ in enumerate(drawn.ids))


def observed(t):
    return {"image": np.full(1024, t, np.uint8), "goal": {"x": t}}


def steps_with_none():
    given = [(1, None, False), (1, None, True), (2, 0.5, True), (3, 2, False), (1, None, True)]
    return [
        {"obs": observed(t), "reward": reward, "next_obs": observed(t + 1) if has_next else None}
        for t, reward, has_next in given
    ]


class TestNone:
    @each_add
    @pytest.mark.parametrize("options", [{}, {"next_of": {"next_obs": "obs"}}, {"compress": True}])
    def test_it_is_drawn_as_none(self, add, options):
        replay, steps = ow.ReplayBuffer(steps=8, **options), steps_with_none()
        add(replay, steps[:3])
        add(replay, steps[3:])
        assert_holds(replay, steps)
        assert replay.sample(3)["next_obs"].dtype == object

    @pytest.mark.parametrize("way", ["append", "list", "columns"])
    @pytest.mark.parametrize("order", [1, -1])
    def test_a_step_may_have_it_for_every_leaf(self, way, order):
        full = {"n": 3, "x": 0.5, "done": True}
        replay, steps = ow.ReplayBuffer(steps=8), [full, dict.fromkeys(full)][::order]
        replay.append(full)
        ADDS[way](replay, steps)
        assert_holds(replay, [full, *steps])

    def test_a_part_stays_an_object_array_when_its_none_has_left(self):
        replay = ow.ReplayBuffer(steps=1)
        replay.extend(iter([{"t": 0, "info": None}, {"t": 1, "info": {"x": 3}}]))
        assert replay.sample(2)["info"].tolist() == [{"x": 3}] * 2

    def test_its_data_is_stored_densely(self):
        replay = ow.ReplayBuffer(steps=1000)
        replay.extend([{"obs": np.ones(4, "f4")}, {"obs": None}])
        assert replay.nbytes == 1000 * 17

    @each_add
    def test_a_part_that_never_has_data_stays_none(self, add):
        replay = ow.ReplayBuffer(steps=8)
        add(replay, [{"obs": 1, "state": None}] * 3)
        assert replay.sample(2)["state"] is None


class TestFill:
    @each_add
    @pytest.mark.parametrize("options", [{}, {"next_of": {"next_obs": "obs"}}, {"compress": True}])
    @pytest.mark.parametrize("fill", [9, {"image": 9, "goal": {"x": 9}}])
    def test_it_keeps_draws_plain(self, add, options, fill):
        replay = ow.ReplayBuffer(steps=8, fill={"next_obs": fill, "reward": -1}, **options)
        steps = steps_with_none()
        add(replay, steps[:3])
        add(replay, steps[3:])
        filled = {"next_obs": observed(9), "reward": -1}
        assert_holds(
            replay, [{k: filled[k] if v is None else v for k, v in s.items()} for s in steps]
        )
        value = replay.sample(1)
        assert (value["next_obs"]["image"].dtype, value["reward"].dtype) == (np.uint8, np.float64)

    def test_it_is_drawn_before_any_data_and_widens_what_cannot_hold_it(self):
        replay = ow.ReplayBuffer(steps=8, fill={"x": np.nan})
        replay.append({"t": 0, "x": None})
        np.testing.assert_array_equal(replay.sample(2)["x"], [np.nan] * 2)
        replay.append({"t": 1, "x": 1})
        np.testing.assert_array_equal([step["x"] for step in replay], [np.nan, 1])

    @pytest.mark.parametrize(
        ("fill", "message"),
        [
            ({"y": 0}, "fill names 'y'"),
            ({"x": "none"}, r"fill for step\['x'\]\['a'\] has dtype <U4"),
            ({"x": np.zeros(3)}, r"has shape \(3,\), but steps have \(2,\)"),
            ({"x": {"b": 0}}, "a part that has 'a' too"),
        ],
    )
    def test_it_must_fit_the_first_step(self, fill, message):
        with pytest.raises(ow.ShapeError, match=message):
            ow.ReplayBuffer(steps=8, fill=fill).append({"x": {"a": np.ones(2)}})


class TestOptional:
    STEPS = (
        {"t": 0, "info": {"lives": 3}},
        {"t": 1, "info": {"lives": 2, "episode": {"r": 1.5}}},
        {"t": 2, "info": {"episode": {"r": 2, "l": 7}, "lives": 1}},
        {"t": 3, "info": {"lives": 0, "note": "over"}},
    )

    @pytest.mark.parametrize("give", [list, iter])
    def test_a_key_that_a_step_lacks_is_none(self, give):
        replay = ow.ReplayBuffer(steps=8, optional="info")
        replay.extend(give(self.STEPS))
        assert_holds(replay, self.STEPS)
        assert replay.sample(1)["info"]["lives"].dtype == np.int64

    def test_the_key_itself_may_be_missing_and_may_be_a_path(self):
        steps = [{"a": {"x": 0}}, {"a": {"x": 1, "y": 2}, "b": 3}, {"a": {"x": 2}}]
        replay = ow.ReplayBuffer(steps=8, optional=[("a", "y"), "b"], dtypes={"b": "i1"})
        replay.extend(iter(steps))
        assert_holds(replay, steps)
        with pytest.raises(ow.ShapeError, match=r"lacks the keys \['x'\]"):
            replay.append({"a": {"y": 1}})

    @pytest.mark.parametrize(
        ("step", "option"), [(STEPS[1], "'info'"), (STEPS[0] | {"x": 1}, r"\['x'\]")]
    )
    def test_elsewhere_the_error_names_the_option(self, step, option):
        with pytest.raises(ow.ShapeError, match=f"extra keys.*optional={option}"):
            ow.ReplayBuffer(steps=8).extend([self.STEPS[0], step])

    def test_steps_whose_keys_are_known_take_the_compiled_path(self, monkeypatch):
        replay = ow.ReplayBuffer(steps=8, optional="info")
        replay.extend(list(self.STEPS))
        columns = replay.sample(50)
        monkeypatch.delattr(ow.ReplayBuffer, "_adapt_and_put")
        replay.extend(columns)
        replay.extend(iter(self.STEPS))
        assert all(map(same, list(replay)[4:], self.STEPS))

    def test_agents_may_leave_under_next_of(self):
        def seen(t):
            return {f"agent {i}": np.full(8, t + i / 2) for i in range(3 - t)}

        steps = [{"obs": seen(t), "next_obs": seen(t + 1)} for t in range(3)]
        replay = ow.ReplayBuffer(steps=8, optional=["obs", "next_obs"], next_of={"next_obs": "obs"})
        replay.extend(iter(steps))
        assert_holds(replay, steps)

    @pytest.mark.parametrize("autoreset", [None, "NextStep", "SameStep"])
    def test_the_infos_of_record_episode_statistics(self, autoreset):
        gym = pytest.importorskip("gymnasium", "1.1")
        if autoreset is None:
            env = gym.wrappers.RecordEpisodeStatistics(gym.make("CartPole-v1"))
        else:
            envs = gym.make_vec("CartPole-v1", 3, "sync", {"autoreset_mode": autoreset})
            env = gym.wrappers.vector.RecordEpisodeStatistics(envs)
        env.reset(seed=0)
        replay, steps = ow.ReplayBuffer(steps=200, optional="info"), []
        for _ in range(40):
            obs, reward, ended, _, info = env.step(np.ones(3, int) if autoreset else 1)
            step = copy.deepcopy({"obs": obs, "reward": reward, "info": info})
            if autoreset:
                replay.extend(step)
                steps += [row(step, index) for index in range(3)]
            else:
                replay.append(step)
                steps.append(step)
                if ended:
                    env.reset()
        assert sum("episode" in step["info"] for step in steps) >= 3
        assert_holds(replay, steps)


class TestIds:
    @each_add
    @pytest.mark.parametrize(
        "episodes",
        [
            [uuid.UUID(int=0), uuid.UUID(int=2**128 - 1), uuid.UUID(int=256)],
            [2**128 - 1, -(2**127), 2**64],
            [1.0, 2.0, 1e15],
        ],
    )
    def test_they_come_back_as_they_were(self, add, episodes):
        steps = [{"episode": episode, "t": t} for t in range(2) for episode in episodes]
        replay = ow.ReplayBuffer(steps=8, order=("episode", "t"))
        add(replay, steps)
        assert_holds(replay, steps)
        assert set(replay.draw(100, length=2).value["episode"][:, 1]) == set(episodes)
        assert replay.nbytes <= 8 * (17 + 8 + 12)

    @pytest.mark.parametrize("limit", [{"steps": 8}, {"max_bytes": 1000}])
    def test_an_int_may_outgrow_64_bits(self, limit):
        steps = [{"episode": e, "t": t} for t in range(2) for e in (-1, 2**64 - 1, 2**100)]
        replay = ow.ReplayBuffer(**limit, order=("episode", "t"))
        replay.extend(iter(steps))
        assert_holds(replay, steps)
        assert set(replay.draw(100, length=2).ids) == {0, 1, 2}

    def test_a_repeat_names_all_the_keys(self):
        replay = ow.ReplayBuffer(steps=8, order=(["run", "agent"], "t"))
        step = {"run": uuid.UUID(int=5), "agent": "a", "t": 0}
        replay.extend([step, step | {"agent": "b"}])
        with pytest.raises(ValueError, match=r"episode \[UUID\('0.*5'\), 'a'\] and time 0"):
            replay.extend([step | {"agent": "longer"}, step])
        assert len(replay) == 2

    def test_a_restarted_actor_and_a_resumed_run_join_no_episodes(self, cluster):
        @ray.remote(num_cpus=0)
        class Actor:
            """Each life counts its episodes from 0, and ends in the middle of one."""

            def play(self, channel, first_time):
                life = uuid.uuid4()
                for number in range(first_time, first_time + 25):
                    step = {"life": life, "episode": number // 10, "t": number % 10}
                    channel.send(step | {"obs": life.int % 1000, "next_obs": life.int % 1000})

        def run(replay, first_time):
            actor = Actor.remote()
            with ow.Channel("1MiB") as channel:
                ray.get(actor.play.remote(channel, first_time))
                ray.kill(actor)
                channel.close()
                for steps in channel.stacked(8):
                    replay.extend(steps | {"reward": np.ones(len(steps["t"]))})

        replay = ow.ReplayBuffer(steps=40, order=(["life", "episode"], "t"), seed=0)
        run(replay, 0)
        run(replay, 0)  # The same episodes and times again.
        replay = pickle.loads(pickle.dumps(replay))
        assert len(replay) == 40
        run(replay, 15)  # The same ones, and then those that would go on from the last episode.
        drawn = replay.draw(2000, length=2, n_step=ow.NStep(10, 1.0))
        value = drawn.value
        assert drawn.ids.max() == 73 and len(set(value["life"].flat)) == 2
        assert (value["life"][:, 0] == value["life"][:, 1]).all()
        assert (value["obs"] == value["next_obs"]).all()
        was_cut = (value["episode"] == 2) & (drawn.ids < 50)[:, np.newaxis]
        np.testing.assert_array_equal(value["reward"], np.where(was_cut, 5, 10) - value["t"])


def test_a_draw_becomes_tensors():
    torch = pytest.importorskip("torch")
    replay = ow.ReplayBuffer(steps=8, order=("episode", "t"), alpha=1)
    replay.append({"episode": "a", "t": 0, "reward": 1.0, "next_obs": np.ones(2, "f4")})
    drawn = replay.draw(3, n_step=ow.NStep(2, 0.5)).to_torch()
    assert torch.equal(drawn.value["next_obs"], torch.ones(3, 2))
    assert torch.equal(drawn.weights * drawn.discounts, torch.full((3,), 0.5))
    assert drawn.value["episode"].tolist() == ["a"] * 3
    replay.update_priorities(drawn.ids, drawn.weights)
    plain = replay.draw(3).to_torch("meta")
    assert (plain.weights.device.type, plain.discounts) == ("meta", None)
