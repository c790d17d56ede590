import pytest

from manual.blocks import run, with_block


@with_block("rllib", "accelerate")
def test_accelerating_sac(block, cluster):
    pytest.importorskip("torch")
    pytest.importorskip("ray.rllib")
    assert run(block)["result"]["num_env_steps_sampled_lifetime"] > 0
