"""PettingZoo's parallel environments, with a row for each possible agent."""

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

from envs.test_life_cycle import lose_a_worker
from obswire.envs import RayEnvPool, RayVectorEnv

pettingzoo = pytest.importorskip("pettingzoo")
pytestmark = pytest.mark.usefixtures("lent")
T, F = True, False


class Relay(pettingzoo.ParallelEnv):
    """Ann plays steps 1 and 2, and Bob, who joins after the first, plays 2 and 3."""

    metadata = {"name": "relay"}  # noqa: RUF012
    possible_agents = ("ann", "bob")
    base = 10

    def observation_space(self, agent):
        return spaces.Discrete(99)

    action_space = observation_space

    def reset(self, seed=None, options=None):
        self.time, self.agents = 0, ["ann"]
        return {"ann": self.base}, {"ann": {"seed": -1 if seed is None else seed}}

    def step(self, actions):
        assert list(actions) == self.agents
        self.time += 1
        self.agents = {1: ["ann", "bob"], 2: ["bob"], 3: []}[self.time]
        present = [*actions, *self.agents]
        return (
            dict.fromkeys(present, self.base + self.time),
            {agent: actions.get(agent, 0) for agent in present},
            {agent: agent not in self.agents for agent in present},
            dict.fromkeys(present, False),
            {agent: {} for agent in present},
        )


def second_game(step):
    *columns, info = step
    return [column[2:].tolist() for column in (*columns[:3], info["alive"])]


@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_agents_come_and_go(mode):
    with RayVectorEnv([Relay] * 2, autoreset_mode=mode, num_workers=2) as envs:
        obs, info = envs.reset(seed=5)
        assert envs.num_envs == 4 and obs.tolist() == [10, 0, 10, 0]
        assert info["alive"].tolist() == [T, F, T, F] and info["seed"].tolist() == [5, 0, 6, 0]
        actions = np.array([1, 2, 3, 4])
        assert second_game(envs.step(actions)) == [[11, 11], [3, 0], [F, F], [T, T]]
        step = envs.step(actions)
        assert second_game(step) == [[12, 12], [3, 4], [T, F], [T, T]]
        obs, info = envs.reset(options={"reset_mask": step[2]})  # Bob is still playing
        assert obs.tolist() == [12] * 4 and info["alive"].tolist() == [F, T, F, T]
        step = envs.step(actions)
        if mode is AutoresetMode.SAME_STEP:
            assert second_game(step) == [[10, 0], [0, 4], [F, T], [T, T]]
            assert step[4]["final_obs"].tolist() == [None, 13, None, 13]
            return
        assert second_game(step) == [[0, 13], [0, 4], [F, T], [F, T]]
        if mode is AutoresetMode.NEXT_STEP:
            assert second_game(envs.step(actions)) == [[10, 0], [0, 0], [F, F], [T, F]]
        else:
            assert envs.reset(options={"reset_mask": step[2]})[0].tolist() == [10, 0, 10, 0]


def test_attributes_and_restarts_go_by_environment():
    wrapped = [lambda: pettingzoo.utils.BaseParallelWrapper(Relay())] * 2
    with RayVectorEnv(wrapped, num_workers=2, restart=True) as envs:
        envs.set_attr("base", [20, 30])
        assert envs.get_attr("base") == (20, 30)
        with pytest.raises(ValueError, match="4 values for 2"):
            envs.set_attr("base", [1, 2, 3, 4])
        envs.reset()
        lose_a_worker(envs, 1)
        *_, truncated, info = envs.step(np.zeros(4, int))
        assert truncated.tolist() == info["worker_restarted"].tolist() == [F, F, T, T]
        assert envs.step(np.zeros(4, int))[0].tolist() == [22, 22, 30, 0]


def test_a_pool_gives_all_the_rows_of_a_game():
    with RayEnvPool([Relay] * 2, 1, num_workers=1) as pool:
        pool.async_reset()
        assert [pool.recv()[4]["env_id"].tolist() for _ in range(2)] == [[0, 0], [1, 1]]
        with pytest.raises(ValueError, match="2 times in a row"):
            pool.send(np.array([7, 8]), [0, 1])
        obs, reward, *_, info = pool.step(np.array([7, 8]), [1, 1])
        assert (obs.tolist(), reward.tolist(), info["alive"].tolist()) == ([11, 11], [7, 0], [T, T])


def test_one_of_pettingzoos_own_gives_what_it_does_alone():
    rps = pytest.importorskip("pettingzoo.classic.rps_v2", exc_type=ImportError)
    alone, moves = rps.parallel_env(), np.random.default_rng(0).integers(3, size=(15, 2))
    with pytest.raises(TypeError, match="parallel_env"):
        RayVectorEnv([rps.env])
    with RayVectorEnv([rps.parallel_env]) as envs:
        envs.reset(seed=1), alone.reset(seed=1)
        for pair in moves:
            theirs = alone.step(dict(zip(alone.agents, pair, strict=True)))
            for column, by_agent in zip(envs.step(pair)[:4], theirs, strict=False):
                assert column.tolist() == list(by_agent.values())
        assert not alone.agents


def test_games_of_different_sizes_are_refused():
    class Solo(Relay):
        possible_agents = ("ann",)

    with pytest.raises(RuntimeError, match="Environment 1 has 1 possible agents"):
        RayVectorEnv([Relay, Solo], num_workers=1)
