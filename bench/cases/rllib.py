"""An environment step of RLlib's DQN and SAC, stock and accelerated.

Both get the same config: each runner takes one step, and then the learner makes one update.
"""

import contextlib
from functools import partial

from harness import Case, Entry, ours, repeat

PREFILL = 300  # steps in the replay before the first update
# For each case: its config in rllib_cases.py, its remote runners, and the updates in an iteration.
CASES = {
    "DQN, small": ("cartpole", 0, 40),
    "DQN, small, 4 runners": ("cartpole", 4, 25),
    "SAC, small": ("pendulum", 0, 15),
    "SAC, small, 4 runners": ("pendulum", 4, 15),
    "DQN, defaults": ("cartpole", 0, 40),
    "SAC, defaults": ("pendulum", 0, 8),
    "DQN, Pong": ("pong", 0, 8),
}


@contextlib.contextmanager
def training(case, steps, accelerated):
    import rllib_cases

    from obswire.rllib import accelerate

    name, runners, updates = CASES[case]
    config = getattr(rllib_cases, name)()
    config = (
        (rllib_cases.small(config) if "small" in case else config)
        .env_runners(num_env_runners=runners, num_cpus_per_env_runner=0, rollout_fragment_length=1)
        .training(num_steps_sampled_before_learning_starts=PREFILL)
        .reporting(min_sample_timesteps_per_iteration=steps, min_time_s_per_iteration=0)
    )
    algo = (accelerate(config) if accelerated else config).build_algo()

    def iterate(_):
        result = algo.train()
        trained = result["learners"]["__all_modules__"]["num_env_steps_trained"]
        assert result["env_runners"]["num_env_steps_sampled"] == steps
        assert trained == updates * config.total_train_batch_size

    try:
        while algo.train()["num_env_steps_sampled_lifetime"] < PREFILL:
            pass
        yield repeat(iterate, [None])
    finally:
        algo.stop()


def cases():
    for case, (name, runners, updates) in CASES.items():
        steps, needs = updates * max(runners, 1), "torch tree" + " ale_py cv2" * (name == "pong")
        entries = [
            ours(partial(training, case, steps, True), "with `accelerate`", needs=needs),
            Entry("RLlib alone", partial(training, case, steps, False), needs=needs),
        ]
        yield Case("rllib", case, entries, operations=steps, fewest=1)
