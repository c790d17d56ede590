"""Small configs, environments and episodes."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.env.single_agent_episode import SingleAgentEpisode

STEPS = 20  # in an iteration
_MODEL = {"fcnet_hiddens": [8], "head_fcnet_hiddens": [8], "fusionnet_hiddens": [8]}


def quick_forms(cases, quick):
    """The parameters of a test, of which all but `quick` run only with `-m exhaustive`."""
    return [pytest.param(*c, marks=[] if c in quick else pytest.mark.exhaustive) for c in cases]


def dqn(env="CartPole-v1"):
    return _small(DQNConfig().environment(env).training(target_network_update_freq=7))


def sac(env="Pendulum-v1"):
    return _small(SACConfig().environment(env, env_config={"max_episode_steps": 9}))


def _small(config):
    return (
        config.training(train_batch_size_per_learner=8, num_steps_sampled_before_learning_starts=10)
        .training(replay_buffer_config={"capacity": 1000})
        .rl_module(model_config=_MODEL)
        .env_runners(num_cpus_per_env_runner=0)
        .reporting(min_sample_timesteps_per_iteration=STEPS, min_time_s_per_iteration=0)
        .debugging(seed=0)
    )


class Screens(gym.Env):
    """Stacks of four frames, each with a bright row that moves down, or each of noise."""

    action_space = gym.spaces.Discrete(2)
    observation_space = gym.spaces.Box(0, 1, (42, 42, 4), np.float32)

    def __init__(self, config=None):
        self._is_noisy = bool(config and config.get("noisy"))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._time = 0
        self._frames = [self._frame()] * 4
        return np.stack(self._frames, -1), {}

    def step(self, action):
        self._time += 1
        self._frames = [*self._frames[1:], self._frame()]
        return np.stack(self._frames, -1), float(action), self._time == 12, False, {}

    def _frame(self):
        frame = self.np_random.random((42, 42), np.float32)
        if not self._is_noisy:
            frame[np.arange(42) != self._time] = 0
        return frame


class DictCartPole(gym.ObservationWrapper):
    def __init__(self, config=None):
        super().__init__(gym.make("CartPole-v1"))
        self.observation_space = gym.spaces.Dict(
            state=self.env.observation_space, side=gym.spaces.Discrete(2)
        )

    def observation(self, observation):
        return {"state": observation, "side": int(observation[0] > 0)}


def chunks(env, lengths, *, size, to_numpy=True):
    """Episodes of these lengths in interleaved chunks. They end in turn, are cut off, or go on."""
    env.observation_space.seed(0)
    env.action_space.seed(0)
    random, found = np.random.default_rng(0), []
    for number, length in enumerate(lengths):
        episode = SingleAgentEpisode(observations=[env.observation_space.sample()])
        for t in range(1, length + 1):
            episode.add_env_step(
                env.observation_space.sample(),
                env.action_space.sample(),
                random.normal(),
                terminated=t == length and number % 3 == 0,
                truncated=t == length and number % 3 == 1,
            )
            if t % size == 0 or t == length:
                chunk, episode = episode, None if t == length else episode.cut(1)
                found.append(chunk.to_numpy() if to_numpy else chunk)
    return sorted(found, key=lambda chunk: chunk.t_started)


def play(env):
    """One whole episode."""
    episode = SingleAgentEpisode(observations=[env.reset()[0]])
    while not episode.is_done:
        observation, reward, terminated, truncated, _ = env.step(0)
        episode.add_env_step(observation, 0, reward, terminated=terminated, truncated=truncated)
    return episode


def learner_weights(algo):
    module = algo.learner_group._learner.module["default_policy"]
    return {key: tensor.clone() for key, tensor in module.state_dict().items()}


def assert_same_weights(one, other):
    torch.testing.assert_close(learner_weights(one), learner_weights(other), rtol=0, atol=0)
