import numpy as np
import pytest

from manual.blocks import run, with_block


@pytest.fixture(scope="module")
def lender():
    pytest.importorskip("gymnasium")
    from envs.lending import Lender

    return Lender()


@pytest.fixture(autouse=True)
def lent(cluster, lender):
    with lender.lending():
        yield


@with_block("envs", "import RayVectorEnv")
def test_the_swap(block):
    names = run(block)
    assert names["obs"].shape == (64, 4) and names["envs"].closed


@with_block("envs", "def restore")
def test_saving_resuming_and_freezing(block, tmp_path):
    import gymnasium as gym

    from obswire.envs import RayVectorEnv

    counts = []

    def play(envs):
        envs.reset(seed=0)
        for _ in range(9):
            envs.step(envs.action_space.sample())
        counts.append([round(each.count) for each in envs.get_attr("obs_rms")])

    names = {"train": play, "evaluate": play, "checkpoint": tmp_path / "wrappers"}
    run(block, gym=gym, RayVectorEnv=RayVectorEnv, **names)
    assert counts == [[10] * 4, [20] * 4, [10] * 4]


@with_block("envs", "restart=True")
def test_state_is_carried_over_a_restart(block):
    import gymnasium as gym
    from envs.test_life_cycle import lose_a_worker

    from obswire.envs import RayVectorEnv

    with run(block, gym=gym, RayVectorEnv=RayVectorEnv)["envs"] as envs:
        lose_a_worker(envs, 0)
        assert envs.get_attr("obs_rms")[0].count > 200


@with_block("collector", "import Collector")
def test_the_collector_learns(block, capsys):
    pytest.importorskip("torch")
    run(block)
    returns = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert len(returns) == 21 and returns[-1] > 2 * returns[0]


@with_block("envs", "import RayEnvPool")
def test_the_pool(block):
    import gymnasium as gym

    names = run(block, make_env=lambda: gym.make("CartPole-v1"), policy=lambda _: np.zeros(4, int))
    assert names["obs"].shape == (4, 4) and len(set(names["info"]["env_id"])) == 4


@pytest.mark.exhaustive  # each worker imports torch
@with_block("envs", "import RayVecEnv")
def test_stable_baselines3(block):
    pytest.importorskip("stable_baselines3")
    assert run(block, steps=512)["model"].ep_info_buffer
