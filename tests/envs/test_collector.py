"""What a collector's rollouts hold, and which policy has made them."""

import functools
import itertools
import random
import sys
import types
from itertools import islice

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from ray import cloudpickle

import obswire as ow
from envs.policies import Sampling, assert_replays, joined, without_ids, zeros
from envs.samples import Counter, Random, assert_same
from envs.test_same_results import GENERATE, cases, examples
from obswire.envs import Collector, Rollout

CARTPOLES = [functools.partial(gym.make, "CartPole-v1")] * 3
LEVEL = 0


def push(obs):
    return (obs[:, 2] > 0).astype(int)


@pytest.fixture
def as_script():
    """This module's classes travel whole, as those of a script do."""
    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    yield
    cloudpickle.unregister_pickle_by_value(sys.modules[__name__])


@examples(10)
@pytest.mark.parametrize("where", ["near", "far"])
def test_plain_environments_give_every_leaf_again(lent, request, where, examples):
    if where == "far":
        request.getfixturevalue("far")

    @settings(max_examples=examples, phases=GENERATE)
    @given(cases(), st.sampled_from([5, 1, 2, 13]), st.integers(0, 2), st.booleans(), st.booleans())
    def check(case, length, lag, as_list, restart):
        env_fns, workers, seed = case
        policy = Sampling(*env_fns[0].args[:2], as_list)
        options = {"lag": lag, "seed": seed, "num_workers": workers, "restart": restart}
        with Collector(env_fns, policy, length, **options) as collector:
            rollouts = list(islice(collector, 4))
        assert [each.version for each in rollouts] == [max(n - lag, 0) for n in range(4)]
        assert all(each.steps["reward"].shape == (length, len(env_fns)) for each in rollouts)
        assert_replays(rollouts, env_fns, seed)

    check()


class Levels:
    """Tells in its columns what it has of the learner's."""

    of_class = 0

    def __init__(self):
        self.plain, self.weights, self.calls = 0, np.zeros(2), 0

    def __call__(self, obs):
        self.calls += 1
        told = [self.plain, self.weights[1], self.of_class, LEVEL, self.calls]
        return {"action": zeros(obs), "told": np.tile(told, (len(obs), 1))}


@pytest.mark.parametrize("lag", [0, 2])
def test_a_rollout_is_by_the_version_that_it_names(lent, as_script, monkeypatch, lag):
    policy, states = Levels(), []
    changes = itertools.cycle(
        [
            lambda n: policy.weights.fill(n),
            lambda n: setattr(policy, "plain", n),
            lambda n: monkeypatch.setattr(Levels, "of_class", n),
            lambda n: monkeypatch.setattr(sys.modules[__name__], "LEVEL", n),
            lambda n: None,
        ]
    )
    with Collector([Counter] * 3, policy, 2, lag=lag, num_workers=2) as collector:
        for request in range(12):
            next(changes)(request + 1)
            states.append([policy.plain, policy.weights[1], Levels.of_class, LEVEL])
            rollout = next(iter(collector))
            assert rollout.version == max(request - lag, 0)
            expected = [[[*states[rollout.version], calls]] * 3 for calls in (1, 2)]
            assert rollout.steps["told"].tolist() == expected
        collector.policy = zeros
        assert "told" not in list(islice(collector, lag + 1))[-1].steps


def test_a_module_gets_tensors_and_its_changes_arrive(lent):
    torch = pytest.importorskip("torch")

    class Agent(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
            self.second.weight = self.first.weight
            self.register_buffer("narrow", torch.zeros(1, dtype=torch.bfloat16))

        def forward(self, obs):
            assert not torch.is_grad_enabled() and self.second.weight is self.first.weight
            value = self.second(self.first(obs))
            self.last = value  # as Stable-Baselines3 keeps its distribution
            return {
                "action": (value[:, :1] > 0).long(),
                "value": value,
                "training": torch.full([len(obs)], self.training),
                "narrow": self.narrow.expand(len(obs)),
            }

    agent = Agent()
    with Collector(CARTPOLES, agent, 5, num_workers=2) as collector:
        for number, rollout in zip(range(3), collector, strict=False):
            steps = rollout.to_torch().steps
            value = agent.second(agent.first(steps["obs"]))
            torch.testing.assert_close(steps["value"], value)
            assert steps["action"].shape == (5, 3) and steps["narrow"].dtype == torch.bfloat16
            assert (steps["narrow"] == number).all() and (steps["training"] == (number < 2)).all()
            agent.last = value
            value.sum().backward()
            torch.optim.SGD(agent.parameters(), 0.1).step()
            agent.narrow += 1
            agent.train(number == 0)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("kind", ["scripted", "parametrized"])
def test_modules_that_pickle_refuses(lent, kind):
    torch = pytest.importorskip("torch")
    wrap = torch.jit.script if kind == "scripted" else torch.nn.utils.parametrizations.weight_norm
    agent = torch.nn.Sequential(wrap(torch.nn.Linear(1, 1)))
    with Collector([Counter] * 2, agent, 3, num_workers=1) as collector, torch.no_grad():
        for rollout in islice(collector, 3):
            steps = rollout.to_torch().steps
            torch.testing.assert_close(steps["action"], agent(steps["obs"]))
            for parameter in agent.parameters():
                parameter += 1


def test_a_scripts_class_is_loaded_again_only_if_it_has_changed(lent):
    class Game(Counter):
        level = 0

    class Settings:
        gain, weights = 1, np.zeros(1)

    class Agent:
        loads = 0

        def __call__(self, obs):
            Agent.loads += obs[0, 0] == 0  # which is once in a rollout
            told = Agent.loads, Game.level, Settings.gain, *Settings.weights, self.epsilon
            return {"action": zeros(obs), "told": np.array([told])}

    agent, told = Agent(), []
    with Collector([Game], agent, 3) as collector:
        collector.apply(lambda env: setattr(type(env), "level", 5))
        for agent.epsilon in range(4):
            Settings.gain, Settings.weights[0] = 1 + agent.epsilon // 2, agent.epsilon
            told.append(next(collector).steps["told"][-1, 0].tolist())
    assert told == [[1 + n, 5, 1 + n // 2, n, n] for n in range(4)]


def test_a_method_of_an_agent_that_holds_its_collector_and_its_replay(lent):
    class Agent:
        def act(self, obs):
            return zeros(obs)

        def recall(self, obs):
            return self.replay.sample(len(obs))["action"]

    agent = Agent()
    agent.replay = ow.ReplayBuffer(steps=9)
    with Collector([Counter], agent.act, 3) as agent.collector:
        for rollout in islice(agent.collector, 2):
            agent.replay.extend(rollout)
        assert len(agent.replay) == 6
        agent.collector.policy = agent.recall
        with pytest.raises(TypeError, match="ReplayBuffer in a worker"):
            next(agent.collector)
        agent.logger = types.SimpleNamespace(lines=(n for n in ()))
        with pytest.raises(TypeError, match=r"Move `logger\.lines` out"):
            next(agent.collector)


@pytest.mark.parametrize("lag", [0, 2])
def test_reset_begins_new_episodes_with_the_newest_policy(lent, lag):
    with Collector(CARTPOLES, push, 20, lag=lag) as collector:
        for seed in (4, 9):
            next(collector)
            collector.policy = lambda obs, seed=seed: np.full(len(obs), seed % 2)
            collector.reset(seed)
            rollouts = list(islice(collector, 2))
            assert_replays(rollouts, CARTPOLES, seed)
            assert (joined(rollouts)["action"] == seed % 2).all()


def test_a_module_that_meets_float64_is_told_why(lent):
    torch = pytest.importorskip("torch")
    space = spaces.Box(0, 1, (2,), np.float64)
    with (
        Collector([functools.partial(Random, space, space)], torch.nn.Linear(2, 2), 3) as collector,
        pytest.raises(RuntimeError, match=r"call `\.float\(\)`"),
    ):
        next(collector)


class Noisy:
    def __init__(self):
        self.space = spaces.Box(0, 1, (), np.float64)
        self.draws = [np.random.default_rng(0).random, np.random.RandomState(0).random]
        self.draws += [random.Random(0).random, np.random.random, self.space.sample]
        if torch := sys.modules.get("torch"):
            self.generator = torch.Generator().manual_seed(0)

    def __call__(self, obs):
        draws = [*self.draws, random.random, lambda: sys.modules["numpy"].random.random()]
        if hasattr(self, "generator"):
            rand = functools.partial(sys.modules["torch"].rand, (), dtype=float)
            draws += [rand, lambda: rand(generator=self.generator)]
        noise = np.array([[float(draw()) for draw in draws] for _ in obs])
        return {"action": (noise[:, 0] > 0.5).astype(int), "noise": noise}


def test_no_noise_repeats_but_a_seeded_run_does(lent):
    def run(seed):
        with Collector(CARTPOLES, Noisy(), 4, seed=seed, num_workers=3) as collector:
            return list(islice(collector, 3))

    first, again, others = run(0), run(0), [*run(1), *run(None), *run(None)]
    assert_same(list(map(without_ids, first)), list(map(without_ids, again)))
    noise = joined(first + others)["noise"]
    assert len(np.unique(noise)) == noise.size
    assert not set(joined(first)["episode"].flat) & set(joined(again)["episode"].flat)


def test_each_step_keeps_its_own_values(lent):
    action = np.zeros((2, 1), np.float32)

    def policy(obs):
        action[:] = obs + 1  # `Counter` then doubles it in place
        obs += 100
        return {"action": action, "seen": obs}

    with Collector([Counter] * 2, policy, 4, num_workers=1) as collector:
        rollout = next(collector)
    steps = {key: column[:, 1].ravel().tolist() for key, column in rollout.steps.items()}
    assert (steps["obs"], steps["seen"]) == ([0, 1, 2, 0], [100, 101, 102, 100])
    assert (steps["action"], steps["reward"]) == ([1, 2, 3, 1], [2, 4, 6, 2])
    assert [info["count"].item() for _, env, info in rollout.infos if env] == [1, 2, 3, 1]


def test_a_column_whose_dtype_varies_is_promoted(lent):
    def policy(obs):
        return {"action": zeros(obs), "mixed": [0.5 if obs[0, 0] == 2 else 1] * len(obs)}

    with Collector([Counter], policy, 3) as collector:
        assert next(collector).steps["mixed"].tolist() == [[1], [1], [0.5]]


def test_a_dict_space_may_have_a_key_called_action(lent):
    space = spaces.Dict(action=spaces.Discrete(2), extra=spaces.Discrete(2))
    env_fns = [functools.partial(Random, spaces.Discrete(2), space)] * 2

    def bare(obs):
        return {"action": obs, "extra": 1 - obs}

    with Collector(env_fns, bare, 3, seed=0) as collector:
        rollouts = [next(collector)]
        collector.policy = lambda obs: {"action": bare(obs), "extra": obs + 7}
        rollouts.append(next(collector))
    assert ["extra" in each.steps for each in rollouts] == [False, True]
    assert_replays(rollouts, env_fns, 0)


@pytest.mark.parametrize("length", [1, 30])
def test_a_recurrent_policy_gives_its_outputs_again_over_the_sequences(lent, length):
    torch = pytest.importorskip("torch")

    class Recurrent(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.cell = torch.nn.LSTMCell(4, 8)

        def forward(self, obs, state):
            h, c = self.cell(obs, state)
            state[0].zero_()
            return {"action": torch.randint(2, [len(obs)]), "out": h, "state": (h, c)}

    agent, initial = Recurrent(), (torch.full([8], 0.5), np.ones(8, np.float32))
    with Collector(CARTPOLES, agent, length, seed=0, initial_state=initial) as collector:
        rollouts = list(islice(collector, 90 // length))
    assert sum(len(each.lengths) for each in rollouts) > 5
    for rollout, following in itertools.pairwise(rollouts):
        assert_same(rollout.last_state, following.first_state)
    for rollout in rollouts:
        assert "state" not in rollout.steps
        for batch in ow.to_torch(rollout.sequences()), rollout.to_torch().sequences():
            assert batch.seq_lens.sum() == 3 * length
            for sequence in batch:
                state, steps = sequence.state, sequence.steps
                assert len(steps["episode"].unique()) == 1 and (steps["t"].diff() == 1).all()
                assert steps["t"][0] or (state[0] == 0.5).all()
                for obs, out in zip(steps["obs"], steps["out"], strict=True):
                    state = agent.cell(obs[None], state)
                    torch.testing.assert_close(state[0][0], out)


def test_a_rollout_is_writable_and_goes_into_channels_replays_and_tables(lent, channel):
    env_fns = [lambda: gym.wrappers.RecordEpisodeStatistics(gym.make("CartPole-v1"))] * 3
    with Collector(env_fns, push, 60, seed=0) as collector:
        rollout, other = islice(collector, 2)
    assert [info["episode"]["r"] for *_, info in other.infos] == other.returns.tolist() != []
    rollout.steps["reward"] *= 2
    rollout.steps["advantage"] = np.ones((60, 3))
    rollout.infos.append((0, 0, {"mine": 1}))
    channel.send(rollout)
    received = channel.receive().copy()
    assert type(received) is Rollout and repr(received) == repr(rollout)
    assert_same(received.infos, rollout.infos)
    assert_same(received.transitions(), flat := rollout.transitions())
    assert_same(ow.from_arrow(ow.to_arrow(rollout))["next_obs"].tolist(), flat["next_obs"].tolist())
    replay = ow.ReplayBuffer(steps=999, order=("episode", "t"), next_of={"next_obs": "obs"})
    replay.extend(rollout)
    assert (replay.draw(9, length=4).value["reward"] == 2).all()


class Frames(Counter):
    """Its observation, or else its info, takes 1 MB."""

    def __init__(self, in_info):
        super().__init__(length=7)
        self._in_info = in_info
        self.observation_space = spaces.Box(0, 255, (1,) if in_info else (10**6,), np.uint8)

    def reset(self, **keywords):
        return self._large(*super().reset(**keywords))

    def step(self, action):
        obs, *outcome, info = super().step(action)
        obs, info = self._large(obs, info)
        return obs, *outcome, info

    def _large(self, obs, info):
        frame = np.full(10**6, obs[0], np.uint8)
        return (frame[:1], {"frame": frame}) if self._in_info else (frame, {})


@pytest.mark.parametrize("large", ["obs", "info", "column"])
def test_a_rollout_larger_than_a_message_comes_in_pieces(lent, large):
    def policy(obs):
        return {
            "action": zeros(obs),
            "wide": obs[:, :1].repeat(10**6 if large == "column" else 1, 1),
        }

    env_fns = [Counter if large == "column" else functools.partial(Frames, large == "info")] * 2
    with Collector(env_fns, policy, 8 if large == "column" else 32, seed=0) as collector:
        rollouts = list(islice(collector, 2))
    assert_replays(rollouts, env_fns, 0)
    assert all((each.steps["wide"][..., -1] == each.steps["t"]).all() for each in rollouts)


@pytest.mark.parametrize("lag", [0, 1])
def test_prefetch_takes_the_policy_only_when_the_loop_asks_and_loses_no_step(lent, lag):
    torch = pytest.importorskip("torch")
    policy, rollouts = Levels(), []
    with Collector([Counter] * 2, policy, 2, lag=lag, seed=0) as collector:
        for rollout in islice(ow.prefetch(collector, "cpu"), 4):
            assert torch.is_tensor(rollout.steps["obs"])
            assert collector.get_attr("length") == (3, 3)
            rollouts.append(rollout)
            policy.plain += 1
        rollouts.append(next(collector).to_torch())
    assert [each.version for each in rollouts] == [max(n - lag, 0) for n in range(5)]
    assert all((each.steps["told"][..., 0] == each.version).all() for each in rollouts)
    assert joined(rollouts)["t"][:, 0].tolist() == [n % 3 for n in range(10)]


def test_calls_run_between_rollouts_and_lose_no_step(lent):
    with Collector(CARTPOLES, push, 9, lag=2, seed=3) as collector:
        rollouts = []
        for number in range(4):
            rollouts.append(next(collector))
            collector.set_attr("label", number)
            assert collector.apply(lambda env: env.get_wrapper_attr("label")) == [number] * 3
        stats = collector.stats()
    assert stats.steps == 6 * 9 * 3 and 0 < stats.env_seconds < stats.seconds * len(stats.workers)
    assert_replays(rollouts, CARTPOLES, 3)


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ({"length": 0}, ValueError, "length=0"),
        ({"lag": -1}, ValueError, "lag=-1"),
        ({"seed": [1]}, ValueError, "1 seeds for 3"),
        ({"env_fns": CARTPOLES[0]}, TypeError, "a function for each"),
        ({"policy": 3}, TypeError, "cannot be called"),
        ({"policy": (n for n in ()).send}, TypeError, "policy cannot be pickled"),
    ],
)
def test_bad_arguments_are_refused_before_ray_starts(arguments, error, text):
    with pytest.raises(error, match=text):
        Collector(**{"env_fns": CARTPOLES, "policy": push, "length": 4} | arguments)
