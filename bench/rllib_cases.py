"""The RLlib configs that the benchmarks share."""

import gymnasium as gym
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.env.wrappers.atari_wrappers import wrap_atari_for_new_api_stack


class Pong(gym.Wrapper):
    """Pong as RLlib's own wrappers give it: stacks of four 64x64 frames, in float32."""

    def __init__(self, config=None):
        game = gym.make("ale_py:ALE/Pong-v5", frameskip=1)
        super().__init__(wrap_atari_for_new_api_stack(game, framestack=4))


def cartpole():
    return DQNConfig().environment("CartPole-v1")


def pendulum():
    return SACConfig().environment("Pendulum-v1")


def pong():
    """The network of the Nature paper on DQN."""
    model = {"conv_filters": [[32, 8, 4], [64, 4, 2], [64, 3, 1]], "head_fcnet_hiddens": [512]}
    return DQNConfig().environment(Pong).rl_module(model_config=model)


def small(config):
    """Layers of 64 units, where RLlib's default is 256."""
    return config.rl_module(model_config={"fcnet_hiddens": [64, 64], "fusionnet_hiddens": [64, 64]})
