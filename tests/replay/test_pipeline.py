"""Real environments' steps go from `send` through `stacked` and a replay to tensors, unchanged."""

import copy

import numpy as np
import pytest

import obswire as ow
from replay.model import row, same


def cartpole(count):
    """The steps of one environment, or with a `count`, of a vector of them."""
    gym = pytest.importorskip("gymnasium", "1.1")
    if count is None:
        env = gym.wrappers.RecordEpisodeStatistics(gym.make("CartPole-v1"))
    else:
        env = gym.wrappers.vector.RecordEpisodeStatistics(
            gym.make_vec("CartPole-v1", count, "sync")
        )
    env.reset(seed=0)
    for _ in range(45):
        obs, reward, terminated, _, info = env.step(np.ones(count, int) if count else 1)
        yield copy.deepcopy({"obs": obs, "reward": reward, "terminated": terminated, "info": info})
        if terminated is True:
            env.reset()


def game_that_agents_leave():
    pettingzoo = pytest.importorskip("pettingzoo")

    class Race(pettingzoo.ParallelEnv):
        """Each agent leaves at its own finishing line."""

        possible_agents = ("near", "middle", "far")

        def reset(self, seed=None, options=None):
            self.agents, self.t = list(self.possible_agents), 0

        def step(self, actions):
            self.t += 1
            ended = {a: self.t == 3 + 4 * self.possible_agents.index(a) for a in self.agents}
            obs = {a: np.array([self.t, len(a)], np.float32) for a in self.agents}
            self.agents = [agent for agent in self.agents if not ended[agent]]
            return obs, {a: self.t / len(a) for a in obs}, ended, dict.fromkeys(obs, False), {}

    env = Race()
    for _ in range(3):
        env.reset()
        while env.agents:
            obs, reward, terminated, _, _ = env.step(dict.fromkeys(env.agents, 0))
            yield {"obs": obs, "reward": reward, "terminated": terminated}


@pytest.mark.parametrize(
    ("play", "optional"),
    [
        (lambda: cartpole(None), "info"),
        (lambda: cartpole(3), "info"),
        (game_that_agents_leave, ["obs", "reward", "terminated"]),
    ],
    ids=["single", "vector", "agents"],
)
def test_every_value_arrives(cluster, play, optional):
    torch = pytest.importorskip("torch")
    steps, replay = list(play()), ow.ReplayBuffer(steps=100, optional=optional, seed=0)
    with ow.Channel("1MiB") as channel:
        for step in steps:
            channel.send(step)
        channel.close()
        for columns in channel.stacked(2, optional=optional):
            replay.extend(columns)
    drawn = replay.draw(500).to_torch()
    assert set(drawn.ids) == set(range(len(steps)))
    obs = drawn.value["obs"]
    assert isinstance(obs["far"] if isinstance(obs, dict) else obs, torch.Tensor)
    for id_, at in zip(*np.unique(drawn.ids, return_index=True), strict=True):
        assert same(row(drawn.value, at), steps[id_])
