"""RayVecEnv. That its results are DummyVecEnv's is in test_same_results.py."""

import contextlib
import threading

import gymnasium as gym
import numpy as np
import pytest

import obswire.envs
from envs.samples import Counter, assert_same, ones

sb3 = pytest.importorskip("stable_baselines3")
pytestmark = pytest.mark.usefixtures("lent")


@pytest.fixture
def envs():
    env_fns = [Counter, lambda: gym.wrappers.ClipReward(Counter(), 0, 1), Counter]
    with contextlib.closing(obswire.envs.RayVecEnv(env_fns, num_workers=2)) as made:
        made.reset()
        yield made


def test_attributes_and_methods_by_index(envs):
    envs.set_attr("gravity", 5, indices=[2, 0])
    envs.set_attr("gravity", [6], indices=1)
    assert envs.get_attr("gravity", [1, -1, 1]) == [[6], 5, [6]]
    assert envs.env_method("run", lambda env: setattr(env, "lock", threading.Lock())) == [None] * 3
    assert envs.has_attr("lock") and not envs.has_attr("nothing")
    assert envs.render().shape == (4, 4, 3)
    with pytest.raises(IndexError):
        envs.get_attr("gravity", 3)


def test_the_terminal_observation_is_kept_apart(envs):
    steps = [envs.step(ones(3)) for _ in range(4)]
    assert [obs[0, 0] for obs, *_ in steps] == [1, 2, 0, 1]
    assert steps[2][3][0]["terminal_observation"] == steps[2][3][0]["count"] == 3


def test_observations_are_cast_as_dummy_vec_env_does_but_never_spread(envs):
    envs.env_method("run", lambda env: setattr(env, "on_step", lambda step: (7, *step[1:])))
    assert envs.step(ones(3))[0].tolist() == [[7]] * 3
    envs.set_attr("on_step", lambda step: ([1, 2], *step[1:]), indices=2)
    with pytest.raises(ValueError, match=r"(?s)shape \(2,\).*environment 2"):
        envs.step(ones(3))


def test_calls_out_of_turn(envs):
    with pytest.raises(RuntimeError, match="step_async"):
        envs.step_wait()
    with pytest.raises(ValueError, match="has 2 rows"):
        envs.step(ones(2))
    assert envs.apply(lambda _, row: row, "abc") == ["a", "b", "c"] and not envs.stats().restarts
    envs.step_async(ones(3))
    with pytest.raises(RuntimeError, match="step_wait"):
        envs.get_attr("gravity")
    assert envs.reset().tolist() == [[0]] * 3
    envs.close()
    with pytest.raises(RuntimeError, match="closed"):
        envs.reset()


def trained(envs, steps, **options):
    import torch

    with contextlib.closing(envs), contextlib.ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)  # more would only spin, on a busy machine for minutes
        return sb3.PPO("MlpPolicy", envs, seed=0, device="cpu", **options).learn(steps)


def test_ppo_learns_the_same_weights_as_on_dummy_vec_env():
    def weights(kind):
        model = trained(kind([lambda: gym.make("CartPole-v1")] * 2), 128, n_steps=32, n_epochs=1)
        return model.policy.parameters_to_vector()

    assert_same(weights(obswire.envs.RayVecEnv), weights(sb3.common.vec_env.DummyVecEnv))


@pytest.mark.exhaustive
def test_ppo_learns_cartpole_through_make_vec_env():
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.monitor import Monitor

    options = {"vec_env_cls": obswire.envs.RayVecEnv, "vec_env_kwargs": {"num_workers": 2}}
    envs = make_vec_env("CartPole-v1", 8, seed=0, **options)
    assert envs.env_is_wrapped(Monitor) == [True] * 8
    assert envs.env_is_wrapped(gym.wrappers.ClipReward, [0]) == [False]
    model = trained(envs, 40_000, n_steps=128, batch_size=256, learning_rate=1e-3)
    assert np.mean([episode["r"] for episode in model.ep_info_buffer]) > 150
