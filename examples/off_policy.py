"""Three Q-learning trials at once. In each, ten actors send single steps into a bounded replay.

The actors play CartPole at random, and each trial learns a better policy from that, off-policy,
with a learning rate of its own.
"""

import argparse
import contextlib

import gymnasium as gym
import numpy as np
import psutil
import ray

import obswire as ow

LEARNING_RATES = (0.01, 0.03, 0.1)
DISCOUNT = 0.99
BINS = np.array([1, 4, 12, 12])
LIMITS = np.array([2.4, 2.0, 0.21, 2.0])


def cell(obs):
    """The row of the Q table for an observation, or for each of a batch."""
    bins = ((obs / LIMITS + 1) / 2 * BINS).astype(int)
    return np.ravel_multi_index(bins.T, BINS, mode="clip")


@ray.remote(num_cpus=0)
class Actor:
    def run(self, channel, seed):
        env = gym.make("CartPole-v1")
        env.action_space.seed(seed)
        obs, _ = env.reset(seed=seed)
        with contextlib.suppress(ow.Closed):
            while True:
                action = env.action_space.sample()
                next_obs, reward, done, truncated, _ = env.step(action)
                channel.send((obs, action, reward, next_obs, done))
                obs = env.reset()[0] if done or truncated else next_obs


@ray.remote(num_cpus=0)
class Trial:
    def __init__(self, learning_rate, actors, replay_steps):
        self.learning_rate = learning_rate
        self.q = np.zeros((BINS.prod(), 2))
        self.replay = ow.ReplayBuffer(steps=replay_steps, seed=0)
        self.channel = ow.Channel("4MiB", maxsize=1000)  # actors wait when they are that far ahead
        self.actors = [Actor.remote() for _ in range(actors)]
        self.channel.close_after([a.run.remote(self.channel, i) for i, a in enumerate(self.actors)])

    def train(self, steps):
        for step in range(1, steps + 1):
            with self.channel.receive() as batch:
                self.replay.append(batch.value)
            if step % 32 == 0:
                self.update(*self.replay.sample(256))

    def update(self, obs, action, reward, next_obs, done):
        target = reward + DISCOUNT * ~done * self.q[cell(next_obs)].max(axis=1)
        taken = cell(obs), action
        self.q[taken] += self.learning_rate * (target - self.q[taken])

    def finish(self, episodes=20):
        """Stop the actors, and say how well the greedy policy plays."""
        self.channel.close()
        env, total = gym.make("CartPole-v1"), 0
        for seed in range(episodes):
            (obs, _), done, truncated = env.reset(seed=seed), False, False
            while not (done or truncated):
                obs, reward, done, truncated, _ = env.step(self.q[cell(obs)].argmax())
                total += reward
        return (
            f"learning rate {self.learning_rate}: mean return {total / episodes:.0f}, {self.replay}"
        )


def memory_in_mib():
    """Of this process and all of Ray's. PSS counts a shared page once; only Linux has it."""
    driver, total = psutil.Process(), 0
    for process in (driver, *driver.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss
    return total / 2**20


def plot(memory, full_at, path):
    from matplotlib.figure import Figure

    axes = Figure(figsize=(7, 3.2), layout="constrained").subplots()
    axes.plot(memory.keys(), memory.values(), label="all processes together")
    axes.axvline(full_at, color="gray", linestyle=":", label="the replays are full")
    axes.set(xlabel="steps in each trial", ylabel="PSS (MiB)", xlim=0)
    axes.set_ylim(0, 1.2 * max(memory.values()))
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.legend(loc="lower right")
    axes.figure.savefig(path)


def main(args):
    trials = [Trial.remote(rate, args.actors, args.replay) for rate in LEARNING_RATES]
    memory, stride = {}, max(1, args.replay // 15)
    for start in range(0, args.steps, stride):
        end = min(start + stride, args.steps)
        ray.get([trial.train.remote(end - start) for trial in trials])
        if args.plot:
            memory[end] = memory_in_mib()
        print(f"{end:,} steps" + (f", {memory[end]:,.1f} MiB" if args.plot else ""), flush=True)
    print(*ray.get([trial.finish.remote() for trial in trials]), sep="\n")
    if args.plot:
        plot(memory, args.replay, args.plot)
    if full := [mib for steps, mib in memory.items() if steps >= args.replay]:
        print(f"with full replays, memory grew by at most {max(full) / full[0] - 1:.2%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--actors", type=int, default=10, help="in each trial")
    parser.add_argument("--replay", type=int, default=300_000, help="steps that a replay holds")
    parser.add_argument("--steps", type=int, default=1_300_000, help="in each trial")
    parser.add_argument("--plot", metavar="FILE", help="record memory, and plot it to this file")
    args = parser.parse_args()
    if min(args.actors, args.replay, args.steps) < 1:
        parser.error("--actors, --replay and --steps must be at least 1")
    if args.plot and not psutil.LINUX:
        parser.error("--plot records PSS, which only Linux reports")
    ray.init("local", object_store_memory=100 * 2**20)
    main(args)
