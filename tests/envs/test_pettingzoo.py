"""PettingZoo's parallel environments, with a row for each possible agent."""

import contextlib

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
        assert truncated.tolist() == info["worker_restarted"].tolist() == [F, F, T, F]  # Bob is out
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


class Untidy(Relay):
    """Ann is truncated at step 2, and again at each step until Bob ends. Both stay in `agents`."""

    render_mode = None

    def reset(self, seed=None, options=None):
        self.time, self.agents = 0, ["ann", "bob"]
        return dict.fromkeys(self.agents, 10), {"ann": {}, "bob": {}, "common": {"time": 0}}

    def step(self, actions):
        assert list(actions) == self.agents and self.time < 6
        self.time += 1
        return (
            dict.fromkeys(self.agents, 10 + self.time),
            {"ann": float(self.time <= 2), "bob": 2.0},
            {"ann": False, "bob": self.time == 6},
            {"ann": self.time >= 2, "bob": False},
            {"ann": {}, "bob": {}, "common": {"time": self.time}},
        )


def test_a_game_that_keeps_ended_agents_is_reset_and_its_common_info_is_kept():
    with RayVectorEnv([Untidy]) as envs:
        assert envs.reset()[1]["common"]["_time"].all()
        steps = [envs.step(np.zeros(2, int)) for _ in range(8)]
    assert [obs.tolist() for obs, *_ in steps[4:]] == [[0, 15], [0, 16], [10, 10], [11, 11]]
    assert [truncated[0] for *_, truncated, _ in steps] == [F, T, F, F, F, F, F, F]
    assert [info["alive"][0] for *_, info in steps] == [T, T, F, F, F, F, T, T]
    assert [info["common"]["time"][1] for *_, info in steps] == [1, 2, 3, 4, 5, 6, 0, 1]


def test_a_death_after_a_games_end_adds_no_episode_and_calls_work():
    with RayVectorEnv([Relay], restart=True) as envs:
        envs.reset()
        for _ in range(3):
            envs.step(np.zeros(2, int))
        lose_a_worker(envs, 0)
        assert envs.get_attr("agents") == (["ann"],)
        obs, _, _, truncated, info = envs.step(np.zeros(2, int))
        assert obs.tolist() == [10, 0] and not truncated.any() and info["worker_restarted"][0]


def test_stable_baselines3_sees_the_episode_of_an_agent_that_ends_early(tmp_path):
    vec_env = pytest.importorskip("stable_baselines3.common.vec_env")
    from stable_baselines3.common.monitor import load_results

    from obswire.envs import RayVecEnv

    with contextlib.closing(vec_env.VecMonitor(RayVecEnv([Untidy]), str(tmp_path))) as envs:
        envs.reset()
        steps = [envs.step(np.zeros(2, int)) for _ in range(12)]
    assert [obs[0] for obs, *_ in steps] == [11, 0, 0, 0, 0, 10] * 2
    anns = [infos[0] for _, _, dones, infos in steps if dones[0]]
    assert [(i["terminal_observation"], i["TimeLimit.truncated"]) for i in anns] == [(12, T)] * 2
    assert [(info["episode"]["r"], info["episode"]["l"]) for info in anns] == [(2, 2)] * 2
    assert (
        sorted(load_results(tmp_path)[["r", "l"]].values.tolist()) == [[2, 2]] * 2 + [[12, 6]] * 2
    )
