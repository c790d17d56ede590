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


@with_block("envs", "obs_rms")
def test_state_is_carried_over_a_restart(block):
    import gymnasium as gym
    from envs.test_life_cycle import lose_a_worker

    from obswire.envs import RayVectorEnv

    with run(block, gym=gym, RayVectorEnv=RayVectorEnv)["envs"] as envs:
        lose_a_worker(envs, 0)
        assert envs.get_attr("obs_rms")[0].count > 200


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
