"""PPO in one file, on CartPole or an Atari game. `--vector` chooses the vector environment.

With one seed, every choice ends with the same weights. Only the time differs.
"""

import argparse
import contextlib
import hashlib
import time
from collections import deque
from statistics import fmean

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from obswire.envs import RayVectorEnv

VECTOR_ENVS = {
    "sync": gym.vector.SyncVectorEnv,
    "async": gym.vector.AsyncVectorEnv,
    "ray": RayVectorEnv,
}
GAMMA, LAMBDA, CLIP, ENTROPY_WEIGHT, VALUE_WEIGHT = 0.99, 0.95, 0.2, 0.01, 0.5


def make_env(name):
    if not name.startswith("ALE/"):
        return gym.make(name)
    env = gym.wrappers.AtariPreprocessing(gym.make(f"ale_py:{name}", frameskip=1))
    return gym.wrappers.FrameStackObservation(env, 4)


def linear(inputs, outputs, gain=2**0.5):
    layer = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


class Agent(nn.Module):
    """A policy and a value function. For frames, they share their convolutions."""

    def __init__(self, shape, actions):
        super().__init__()
        self.sees_frames = len(shape) == 3
        if self.sees_frames:
            self.body = nn.Sequential(
                *(nn.Conv2d(shape[0], 16, 8, stride=4), nn.ReLU()),
                *(nn.Conv2d(16, 32, 4, stride=2), nn.ReLU()),
                *(nn.Flatten(), linear(32 * 9 * 9, 256), nn.ReLU()),
            )
            self.policy, self.value = linear(256, actions, 0.01), linear(256, 1, 1)
        else:
            self.body = nn.Identity()
            self.policy, self.value = (
                nn.Sequential(linear(*shape, 64), nn.Tanh(), linear(64, 64), nn.Tanh(), last)
                for last in (linear(64, actions, 0.01), linear(64, 1, 1))
            )

    def forward(self, obs):
        """The log-probability of each action, and the value."""
        features = self.body(obs / 255 if self.sees_frames else obs.float())
        return self.policy(features).log_softmax(1), self.value(features)[:, 0]


@torch.no_grad()
def collect(envs, agent, obs, length):
    """A rollout as flat columns, the observation after it, and the returns of its episodes."""
    steps, returns = [], []
    for _ in range(length):
        seen = torch.from_numpy(obs)
        log_probs, value = agent(seen)
        action = torch.multinomial(log_probs.exp(), 1)
        obs, reward, terminated, truncated, info = envs.step(action[:, 0].numpy())
        done, reward = terminated | truncated, torch.tensor(reward, dtype=torch.float32)
        if (cut_short := truncated & ~terminated).any():  # those would have gone on earning
            final = torch.from_numpy(np.stack(info["final_obs"][cut_short]))
            reward[cut_short] += GAMMA * agent(final)[1]
        if done.any():
            returns.extend(info["final_info"]["episode"]["r"][done])
        steps.append((seen, action, log_probs.gather(1, action), value, reward, torch.tensor(done)))

    seen, actions, log_probs, values, rewards, dones = map(torch.stack, zip(*steps, strict=True))
    advantages, advantage = torch.zeros_like(values), 0
    next_value = agent(torch.from_numpy(obs))[1]
    for t in reversed(range(length)):
        discount = GAMMA * ~dones[t]
        error = rewards[t] + discount * next_value - values[t]
        advantages[t] = advantage = error + discount * LAMBDA * advantage
        next_value = values[t]
    columns = seen, actions, log_probs, advantages, advantages + values
    return [column.flatten(0, 1) for column in columns], obs, returns


def learn(agent, optimizer, rollout, epochs):
    for _ in range(epochs):
        for rows in torch.randperm(len(rollout[0])).split(256):
            obs, action, old_log_prob, advantage, target = (column[rows] for column in rollout)
            log_probs, value = agent(obs)
            ratio = (log_probs.gather(1, action) - old_log_prob)[:, 0].exp()
            advantage = (advantage - advantage.mean()) / (advantage.std(correction=0) + 1e-8)
            gain = torch.min(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
            entropy = -(log_probs.exp() * log_probs).sum(1)
            loss = VALUE_WEIGHT * (value - target) ** 2 - gain - ENTROPY_WEIGHT * entropy
            optimizer.zero_grad()
            loss.mean().backward()
            for part in agent.children():
                nn.utils.clip_grad_norm_(list(part.parameters()), 0.5)
            optimizer.step()


def train(envs, args):
    torch.manual_seed(args.seed)
    agent = Agent(envs.single_observation_space.shape, envs.single_action_space.n)
    optimizer = torch.optim.Adam(agent.parameters(), args.learning_rate, eps=1e-5)
    obs, _ = envs.reset(seed=args.seed)
    steps, recent = 0, deque(maxlen=100)
    while steps < args.steps and not (len(recent) == 100 and fmean(recent) >= args.target):
        rollout, obs, returns = collect(envs, agent, obs, args.length)
        learn(agent, optimizer, rollout, args.epochs)
        steps += args.length * args.envs
        recent.extend(returns)
        print(f"{steps:,} steps, mean return {fmean(recent or [float('nan')]):.1f}")
    return agent


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vector", choices=VECTOR_ENVS, default="ray")
    parser.add_argument("--env", default="CartPole-v1", help="or such as ALE/Pong-v5")
    parser.add_argument("--envs", type=int, default=32, help="environments")
    parser.add_argument("--length", type=int, default=64, help="steps of each in a rollout")
    parser.add_argument("--epochs", type=int, default=4, help="passes over each rollout")
    parser.add_argument("--learning-rate", type=float, default=1e-3)
    parser.add_argument("--steps", type=int, default=1_000_000, help="at most")
    parser.add_argument("--target", type=float, default=475, help="stop at this mean return")
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args(argv)
    if min(args.envs, args.length, args.epochs) < 1:
        parser.error("--envs, --length and --epochs must be at least 1")

    start = time.perf_counter()
    env_fns = [lambda: gym.wrappers.RecordEpisodeStatistics(make_env(args.env))] * args.envs
    envs = VECTOR_ENVS[args.vector](env_fns, autoreset_mode=gym.vector.AutoresetMode.SAME_STEP)
    with contextlib.closing(envs):
        started = time.perf_counter()
        agent = train(envs, args)
    weights = hashlib.sha256(nn.utils.parameters_to_vector(agent.parameters()).detach().numpy())
    print(f"{started - start:.1f} s to start, {time.perf_counter() - started:.1f} s to train")
    print(f"weights {weights.hexdigest()[:16]}")


if __name__ == "__main__":
    main()
