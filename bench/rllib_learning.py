"""Learning curves of stock and accelerated RLlib: the return for each environment step.

    python bench/rllib_learning.py curves.json --chart docs/rllib-learning.svg

Runs that the file already has are not repeated.
"""

import argparse
import itertools
import json
from pathlib import Path

import matplotlib as mpl
import numpy as np
import ray
from matplotlib.figure import Figure
from rllib_cases import cartpole, pendulum

from obswire._ray.offline import offline_environment
from obswire.rllib import accelerate

PEERS = {"stock": "#57606a", "accelerated": "#0969da"}  # with the color of each


def dqn():
    return (
        cartpole()
        .env_runners(rollout_fragment_length=4)
        .training(lr=1e-3, n_step=3, epsilon=[(0, 1.0), (4000, 0.05)])
        .training(target_network_update_freq=200, num_steps_sampled_before_learning_starts=500)
        .rl_module(model_config={"fcnet_hiddens": [64], "head_fcnet_hiddens": [64]})
        .reporting(min_sample_timesteps_per_iteration=500)
    )


def sac():
    return (
        pendulum()
        .env_runners(rollout_fragment_length=3)
        .training(actor_lr=5e-3, critic_lr=5e-3, alpha_lr=5e-3, initial_alpha=0.2, tau=0.05)
        .training(gamma=0.95, n_step=3, train_batch_size_per_learner=64)
        .training(num_steps_sampled_before_learning_starts=600)
        .rl_module(model_config={"fcnet_hiddens": [64], "fusionnet_hiddens": [64]})
        .reporting(min_sample_timesteps_per_iteration=600)
        .reporting(min_time_s_per_iteration=0)
    )


TASKS = {"DQN on CartPole": (dqn, 5_000), "SAC on Pendulum": (sac, 4_800)}


def learn(task, peer, seed):
    """The steps taken and the mean return of the episodes that ended, for each iteration."""
    make_config, steps = TASKS[task]
    config = make_config().debugging(seed=seed)
    algo, curve = (config if peer == "stock" else accelerate(config)).build_algo(), []
    while not curve or curve[-1][0] < steps:
        result = algo.train()["env_runners"]
        curve.append((result["num_env_steps_sampled_lifetime"], result["episode_return_mean"]))
    algo.stop()
    return [(int(step), float(value)) for step, value in curve]


def draw(curves, seeds, path):
    """Save a chart with a thin line for each seed, and a thick one for their mean."""
    with mpl.rc_context({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "obswire"}):
        figure = Figure(figsize=(9, 3.2), layout="constrained")
        for panel, task in zip(figure.subplots(1, len(TASKS)), TASKS, strict=True):
            for peer, color in PEERS.items():
                steps, returns = np.transpose([curves[f"{task}/{peer}/{seed}"] for seed in seeds])
                panel.plot(steps, returns, color=color, linewidth=0.7, alpha=0.45)
                panel.plot(steps.mean(1), returns.mean(1), color=color, linewidth=2.2, label=peer)
            panel.set(title=task, xlabel="environment steps", ylabel="episode return")
            panel.spines[["top", "right"]].set_visible(False)
        panel.legend(frameon=False)
        figure.savefig(path, metadata={"Date": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("curves", type=Path)
    parser.add_argument("--chart", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()
    curves = json.loads(options.curves.read_text()) if options.curves.exists() else {}
    for seed, task, peer in itertools.product(options.seeds, TASKS, PEERS):
        if (run := f"{task}/{peer}/{seed}") not in curves:
            if not ray.is_initialized():
                ray.init("local", num_cpus=0, object_store_memory=10**8, include_dashboard=False)
            curves[run] = learn(task, peer, seed)
            options.curves.write_text(json.dumps(curves))
    for run, curve in sorted(curves.items()):
        _, returns = np.transpose(curve)
        print(f"{run}: mean return {returns.mean():.0f}, and {returns[-2:].mean():.0f} at the end")
    if options.chart:
        draw(curves, options.seeds, options.chart)


if __name__ == "__main__":
    with offline_environment():
        main()
