"""PPO on CartPole, from RLlib's own env runners and learner.

Episodes reach the learner over a Channel, and weights go back over Latest. With --plain-ray, the
same loop uses actor calls and `ray.put`.
"""

import argparse
import contextlib
import time
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean

import gymnasium as gym
import ray
import torch
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

import obswire as ow


def make_config(args, seed):
    model = DefaultModelConfig(fcnet_hiddens=[64, 64], use_lstm=args.lstm, lstm_cell_size=64)
    return (
        PPOConfig()
        .environment("CartPole-v1")
        .env_runners(num_env_runners=args.runners, num_envs_per_env_runner=4)
        .training(train_batch_size_per_learner=args.batch, num_epochs=6, minibatch_size=128)
        .training(lr=1e-3, lambda_=0.95, vf_loss_coeff=0.01, vf_clip_param=1e4)
        .rl_module(model_config=model)
        .debugging(seed=seed)
    )


@ray.remote(num_cpus=0)
class Runner:
    def __init__(self, config, index):
        torch.set_num_threads(1)
        self.runner = SingleAgentEnvRunner(config=config, worker_index=index)

    def sample(self, state):
        """Episodes played with these weights, and the seconds that they took."""
        start = time.perf_counter()
        self.runner.set_state(state)
        episodes = self.runner.sample()
        self.runner.get_metrics()  # until this is called, the runner keeps its episodes
        return episodes, time.perf_counter() - start

    def serve(self, weights, channel):
        version = 0
        with contextlib.suppress(ow.Closed):
            while True:
                version, state = weights.get(newer_than=version)
                channel.send(self.sample(state))


@contextlib.contextmanager
def over_obswire(runners):
    """Yield a function that gives weights to every runner, and returns what each then sampled."""

    def exchange(state):
        weights.publish(state)
        return [channel.receive().value for _ in runners]  # valid for as long as they are kept

    with ow.Latest("16MiB") as weights, ow.Channel("64MiB") as channel:
        serving = [runner.serve.remote(weights, channel) for runner in runners]
        channel.close_after(serving)  # if a runner fails, `receive` raises its error
        yield exchange
        weights.close()
        ray.get(serving)


@contextlib.contextmanager
def over_plain_ray(runners):
    def exchange(state):
        shared = ray.put(state)
        return ray.get([runner.sample.remote(shared) for runner in runners])

    yield exchange


def train(args, seed):
    config = make_config(args, seed)
    runners = [Runner.remote(config, index + 1) for index in range(args.runners)]
    learner = config.build_learner(env=gym.make(config.env))
    running, returns = Counter(), deque(maxlen=100)
    steps, seconds, in_transport = 0, [], []
    with (over_plain_ray if args.plain_ray else over_obswire)(runners) as exchange:
        for iteration in range(1, args.iterations + 1):
            start = time.perf_counter()
            state = learner.get_state(components="rl_module", inference_only=True)
            sent = time.perf_counter()
            samples, sampling = zip(*exchange(state), strict=True)
            in_transport.append(time.perf_counter() - sent - max(sampling))

            episodes = [episode for sample in samples for episode in sample]
            for episode in episodes:  # one that is still being played goes on in the next sample
                steps += len(episode)
                running[episode.id_] += episode.get_return()
                if episode.is_done:
                    returns.append(running.pop(episode.id_))
            learner.update(
                episodes=episodes,
                timesteps={"num_env_steps_sampled_lifetime": steps},
                num_epochs=config.num_epochs,
                minibatch_size=config.minibatch_size,
                shuffle_batch_per_epoch=True,
            )
            seconds.append(time.perf_counter() - start)

            mean = fmean(returns or [0])
            print(f"run {seed}: iteration {iteration}, {steps:,} steps, mean return {mean:.0f}")
            if mean >= args.target:
                break
    if len(seconds) > 1:  # the first iteration waits for the runners to start
        part, whole = fmean(in_transport[1:]), fmean(seconds[1:])
        print(f"run {seed}: transport took {part / whole:.2%}, {part * 1e3:.1f} ms an iteration")


def main(args):
    torch.set_num_threads(1)
    seeds = [1, 2] if args.two_runs else [1]
    with ThreadPoolExecutor(2) as threads:
        each = threads.map if args.two_runs == "parallel" else map
        list(each(lambda seed: train(args, seed), seeds))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lstm", action="store_true", help="use a recurrent policy")
    parser.add_argument("--two-runs", choices=["parallel", "sequence"], help="in this one process")
    parser.add_argument("--plain-ray", action="store_true", help="do without obswire")
    parser.add_argument("--runners", type=int, default=2, help="env runners in each run")
    parser.add_argument("--batch", type=int, default=4000, help="steps in each iteration")
    parser.add_argument("--iterations", type=int, default=100, help="at most")
    parser.add_argument("--target", type=float, default=400, help="stop at this mean return")
    args = parser.parse_args()
    if min(args.runners, args.batch, args.iterations) < 1:
        parser.error("--runners, --batch and --iterations must be at least 1")
    ray.init("local", object_store_memory=400 * 2**20)
    main(args)
