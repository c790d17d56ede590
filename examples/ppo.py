"""PPO in one file, on CartPole, a MuJoCo task or an Atari game. `--vector` chooses who collects.

With one seed, the three vector environments end with the same weights. Only the time differs.
A Collector draws its actions in the workers, from other random numbers.
"""

import argparse
import contextlib
import hashlib
import time
from collections import deque
from statistics import fmean
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical, Independent, Normal

import obswire as ow
from obswire.envs import Collector, RayVectorEnv

VECTOR_ENVS = {
    "sync": gym.vector.SyncVectorEnv,
    "async": gym.vector.AsyncVectorEnv,
    "ray": RayVectorEnv,
}
GAMMA, LAMBDA, CLIP, ENTROPY_WEIGHT, VALUE_WEIGHT = 0.99, 0.95, 0.2, 0.01, 0.5


def make_env(name):
    if not name.startswith("ALE/"):
        env = gym.make(name)
        return gym.wrappers.ClipAction(env) if env.action_space.shape else env
    env = gym.wrappers.AtariPreprocessing(gym.make(f"ale_py:{name}", frameskip=1))
    return gym.wrappers.FrameStackObservation(env, 4)


def linear(inputs, outputs, gain=2**0.5):
    layer = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


class Normalize(nn.Module):
    """Scales observations by the mean and the variance of all that `update` has been given."""

    def __init__(self, size):
        super().__init__()
        self.count = 0
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("variance", torch.ones(size))

    def forward(self, obs):
        return (obs - self.mean) / (self.variance + 1e-8).sqrt()

    def update(self, obs):
        self.count += len(obs)
        share, shift = len(obs) / self.count, obs.mean(0).float() - self.mean
        self.mean += share * shift
        self.variance.lerp_(obs.var(0, correction=0).float() + (1 - share) * shift**2, share)


class Agent(nn.Module):
    """A policy and a value function. For frames, they share their convolutions."""

    def __init__(self, env):
        super().__init__()
        shape, actions = env.observation_space.shape, env.action_space
        self.sees_frames, self.is_continuous = len(shape) == 3, bool(actions.shape)
        outputs = actions.shape[0] if self.is_continuous else actions.n
        if self.sees_frames:
            self.body = nn.Sequential(
                *(nn.Conv2d(shape[0], 16, 8, stride=4), nn.ReLU()),
                *(nn.Conv2d(16, 32, 4, stride=2), nn.ReLU()),
                *(nn.Flatten(), linear(32 * 9 * 9, 256), nn.ReLU()),
            )
            self.policy, self.value = linear(256, outputs, 0.01), linear(256, 1, 1)
        else:
            self.body = Normalize(*shape) if self.is_continuous else nn.Identity()
            self.policy, self.value = (
                nn.Sequential(linear(*shape, 64), nn.Tanh(), linear(64, 64), nn.Tanh(), last)
                for last in (linear(64, outputs, 0.01), linear(64, 1, 1))
            )
        if self.is_continuous:
            self.log_std = nn.Parameter(torch.full([outputs], -0.5))

    def evaluate(self, obs):
        """The distribution of the actions, and the value."""
        features = self.body(obs / 255 if self.sees_frames else obs.float())
        head, value = self.policy(features), self.value(features)[:, 0]
        if self.is_continuous:
            return Independent(Normal(head, self.log_std.exp(), False), 1, False), value
        return Categorical(logits=head, validate_args=False), value

    def forward(self, obs):
        odds, value = self.evaluate(obs)
        action = odds.sample()
        return {"action": action, "log_prob": odds.log_prob(action), "value": value}


def stepped_rollouts(envs, agent, args):
    """What a Collector yields, from a loop around a vector environment."""
    obs, scores = envs.reset(seed=args.seed)[0], np.zeros(args.envs)
    while True:
        steps, final_obs, returns = [], [], []
        for _ in range(args.length):
            with torch.no_grad():
                step = agent(torch.as_tensor(obs, device=args.device)) | {"obs": obs}
            obs, reward, terminated, truncated, info = envs.step(step["action"].numpy(force=True))
            steps.append(
                step | {"reward": reward, "terminated": terminated, "truncated": truncated}
            )
            scores += reward
            if (ended := terminated | truncated).any():
                final_obs.extend(info["final_obs"][ended])
                returns.extend(scores[ended])
                scores[ended] = 0
        final_obs = np.array(final_obs, obs.dtype).reshape(-1, *obs.shape[1:])
        yield SimpleNamespace(
            steps=ow.stack(steps), last_obs=obs, final_obs=final_obs, returns=returns
        )


@torch.no_grad()
def with_advantages(agent, rollout, device):
    """The columns that `learn` needs, as flat rows."""
    parts = rollout.steps, rollout.last_obs, rollout.final_obs
    steps, last_obs, final_obs = ow.to_torch(parts, device)
    values, ended = steps["value"], steps["terminated"] | steps["truncated"]
    rewards = steps["reward"].float() * (0.05 if agent.is_continuous else 1)
    if len(final_obs):  # an episode that was cut short would have gone on earning
        rewards[ended] += GAMMA * agent.evaluate(final_obs)[1] * ~steps["terminated"][ended]
    advantages, advantage, next_value = torch.zeros_like(values), 0, agent.evaluate(last_obs)[1]
    for t in reversed(range(len(values))):
        discount = GAMMA * ~ended[t]
        error = rewards[t] + discount * next_value - values[t]
        advantages[t] = advantage = error + discount * LAMBDA * advantage
        next_value = values[t]
    columns = steps["obs"], steps["action"], steps["log_prob"], advantages, advantages + values
    return [column.flatten(0, 1) for column in columns]


def learn(agent, optimizer, columns, epochs):
    for _ in range(epochs):
        for rows in torch.randperm(len(columns[0])).split(256):
            obs, action, old_log_prob, advantage, target = (column[rows] for column in columns)
            odds, value = agent.evaluate(obs)
            ratio = (odds.log_prob(action) - old_log_prob).exp()
            advantage = (advantage - advantage.mean()) / (advantage.std(correction=0) + 1e-8)
            gain = torch.min(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
            if not agent.is_continuous:
                gain = gain + ENTROPY_WEIGHT * odds.entropy()
            optimizer.zero_grad()
            (VALUE_WEIGHT * (value - target) ** 2 - gain).mean().backward()
            for part in agent.children():
                if parameters := list(part.parameters()):
                    nn.utils.clip_grad_norm_(parameters, 0.5)
            optimizer.step()
    if agent.is_continuous:
        agent.body.update(columns[0])


def train(agent, rollouts, args):
    optimizer = torch.optim.Adam(agent.parameters(), args.learning_rate, eps=1e-5)
    steps, recent = 0, deque(maxlen=100)
    for rollout in rollouts:
        learn(agent, optimizer, with_advantages(agent, rollout, args.device), args.epochs)
        steps += args.length * args.envs
        recent.extend(rollout.returns)
        print(f"{steps:,} steps, mean return {fmean(recent or [float('nan')]):.1f}")
        if steps >= args.steps or (len(recent) == 100 and fmean(recent) >= args.target):
            return


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vector", choices=["collector", *VECTOR_ENVS], default="collector")
    parser.add_argument("--env", default="CartPole-v1", help="HalfCheetah-v5, ALE/Pong-v5, ...")
    parser.add_argument("--envs", type=int, default=32, help="environments")
    parser.add_argument("--length", type=int, default=64, help="steps of each in a rollout")
    parser.add_argument("--epochs", type=int, default=4, help="passes over each rollout")
    parser.add_argument("--learning-rate", type=float, default=1e-3)
    parser.add_argument("--steps", type=int, default=1_000_000, help="at most")
    parser.add_argument(
        "--target", type=float, help="stop at this mean return, or else when solved"
    )
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--device", default="cpu", help="of the learner, such as cuda")
    args = parser.parse_args(argv)
    if min(args.envs, args.length, args.epochs) < 1:
        parser.error("--envs, --length and --epochs must be at least 1")

    start = time.perf_counter()
    torch.manual_seed(args.seed)
    with contextlib.closing(make_env(args.env)) as env:
        agent = Agent(env).to(args.device)
        if args.target is None:
            args.target = env.spec.reward_threshold or float("inf")
    env_fns = [lambda: make_env(args.env)] * args.envs
    if args.vector == "collector":
        envs = rollouts = Collector(env_fns, agent, args.length, seed=args.seed)
    else:
        envs = VECTOR_ENVS[args.vector](env_fns, autoreset_mode=gym.vector.AutoresetMode.SAME_STEP)
        rollouts = stepped_rollouts(envs, agent, args)
    with contextlib.closing(envs):
        started = time.perf_counter()
        train(agent, rollouts, args)
    weights = hashlib.sha256(nn.utils.parameters_to_vector(agent.parameters()).numpy(force=True))
    print(f"{started - start:.1f} s to start, {time.perf_counter() - started:.1f} s to train")
    print(f"weights {weights.hexdigest()[:16]}")


if __name__ == "__main__":
    main()
