"""Seconds for an environment step of RLlib's DQN and SAC, stock and accelerated.

Both get the same config: each runner takes one step, and then the learner makes one update.
"""

import pytest

pytest.importorskip("torch")
pytest.importorskip("ray.rllib")

from rllib_cases import cartpole, pendulum, pong, small

from obswire.rllib import accelerate

PREFILL = 300  # steps in the replay before the first update
# For each case: its config, its remote runners, and the updates in a timed round.
CASES = {
    "DQN, small": (lambda: small(cartpole()), 0, 40),
    "DQN, small, 4 runners": (lambda: small(cartpole()), 4, 25),
    "SAC, small": (lambda: small(pendulum()), 0, 15),
    "SAC, small, 4 runners": (lambda: small(pendulum()), 4, 15),
    "DQN, defaults": (cartpole, 0, 40),
    "SAC, defaults": (pendulum, 0, 8),
    "DQN, Pong": (pong, 0, 8),
}
QUICK = "DQN, small"


@pytest.mark.timeout(300)
@pytest.mark.parametrize("peer", ["obswire", "RLlib"])
@pytest.mark.parametrize(
    "case", [pytest.param(c, marks=[] if c == QUICK else pytest.mark.thorough) for c in CASES]
)
def test_rllib(cluster, harness, case, peer):
    make_config, runners, updates = CASES[case]
    if make_config is pong:
        pytest.importorskip("cv2")  # RLlib's wrappers for Atari need it.
    steps = updates * max(runners, 1)
    config = (
        make_config()
        .env_runners(num_env_runners=runners, num_cpus_per_env_runner=0, rollout_fragment_length=1)
        .training(num_steps_sampled_before_learning_starts=PREFILL)
        .reporting(min_sample_timesteps_per_iteration=steps, min_time_s_per_iteration=0)
    )
    algo = (accelerate(config) if peer == "obswire" else config).build_algo()

    def iterate(_):
        result = algo.train()
        trained = result["learners"]["__all_modules__"]["num_env_steps_trained"]
        assert result["env_runners"]["num_env_steps_sampled"] == steps
        assert trained == updates * config.total_train_batch_size

    try:
        while algo.train()["num_env_steps_sampled_lifetime"] < PREFILL:
            pass
        harness.time_once_each(f"rllib/{case}", peer, iterate, lambda: None)
        harness.record(operations=steps)
    finally:
        algo.stop()
