"""Ape-X: actors send single steps to a learner that keeps them in prioritized n-step replay.

Each environment explores at a rate of its own, and the learner's weights go back by a `Latest`.
It plays CartPole, or an Atari game with `--atari pong`, whose frames are stored once, compressed.
"""

import argparse
import collections
import contextlib
import copy

import gymnasium as gym
import numpy as np
import ray
import torch
from torch import nn

import obswire as ow

ENVS_PER_ACTOR = 4
STEPS_PER_UPDATE = 16
N_STEP = ow.NStep(5, gamma=0.99)
NEARLY_GREEDY = 0.02  # Only the episodes that explore less than this are scored.


def make_envs(atari):
    if atari is None:
        return gym.make_vec("CartPole-v1", ENVS_PER_ACTOR)
    from ale_py.vector_env import AtariVectorEnv

    return AtariVectorEnv(atari, ENVS_PER_ACTOR, num_threads=1)  # It stacks four 84x84 frames.


class QNetwork(nn.Module):
    """A dueling network, for vectors or for stacks of frames."""

    def __init__(self, envs):
        super().__init__()
        shape, actions = envs.single_observation_space.shape, envs.single_action_space.n
        if len(shape) == 1:
            self.scale = torch.tensor([2.0, 2.0, 15.0, 2.0])  # The pole's angle is small.
            layers = [nn.Linear(shape[0], 128), nn.ReLU(), nn.Linear(128, 128)]
        else:
            self.scale = 1 / 255
            layers = [nn.Conv2d(4, 16, 8, 4), nn.ReLU(), nn.Conv2d(16, 32, 4, 2), nn.ReLU()]
            layers += [nn.Flatten(), nn.Linear(32 * 9 * 9, 128)]
        self.layers = nn.Sequential(*layers, nn.ReLU(), nn.Linear(128, 1 + actions))

    def forward(self, obs):
        out = self.layers(torch.as_tensor(obs) * self.scale)
        value, advantages = out[:, :1], out[:, 1:]
        return value + advantages - advantages.mean(dim=1, keepdim=True)


@ray.remote(num_cpus=0)
class Actor:
    def __init__(self, index, args):
        torch.set_num_threads(1)
        self.envs, self.seed = make_envs(args.atari), 1000 * args.seed + 100 * index
        self.network = QNetwork(self.envs)
        self.stride = args.actors * ENVS_PER_ACTOR
        self.numbers = index + args.actors * np.arange(ENVS_PER_ACTOR)
        self.epsilons = 0.4 ** (1 + 7 * self.numbers / (self.stride - 1))

    def run(self, channel, latest):
        rng, version = np.random.default_rng(self.seed), 0
        obs, _ = self.envs.reset(seed=self.seed)
        # An environment's episode ids go up by the number of environments, so no two share one.
        episode, t, score = self.numbers, np.zeros_like(self.numbers), np.zeros(ENVS_PER_ACTOR)
        resets = np.zeros(ENVS_PER_ACTOR, bool)
        with contextlib.suppress(ow.Closed), torch.no_grad():
            while True:
                with contextlib.suppress(ow.Empty):
                    version, weights = latest.get(newer_than=version, timeout=0)
                    self.network.load_state_dict(weights)
                action = self.network(obs).argmax(dim=1).numpy()
                explores = rng.random(ENVS_PER_ACTOR) < self.epsilons
                action[explores] = rng.integers(self.envs.single_action_space.n, size=sum(explores))
                next_obs, reward, terminated, truncated, _ = self.envs.step(action)
                ended, score = terminated | truncated, np.where(resets, 0, score + reward)
                for i in np.flatnonzero(~resets):  # After an episode's end, a step only resets.
                    step = {
                        "episode": episode[i],
                        "t": t[i],
                        "obs": obs[i],
                        "action": action[i],
                        "reward": np.float32(reward[i]),
                        "next_obs": next_obs[i],
                        "terminated": terminated[i],
                    }
                    is_scored = ended[i] and self.epsilons[i] < NEARLY_GREEDY
                    channel.send({"step": step, "score": score[i] if is_scored else np.nan})
                episode, t = episode + self.stride * resets, np.where(resets, 0, t + 1)
                obs, resets = next_obs, ended


class Learner:
    """Double Q-learning."""

    def __init__(self, atari):
        self.network = QNetwork(make_envs(atari))
        self.target = copy.deepcopy(self.network)
        self.optimizer = torch.optim.Adam(self.network.parameters(), 1e-4 if atari else 1e-3)
        self.target_period, self.updates = 500 if atari else 25, 0

    def update(self, drawn):
        """Take one gradient step, and return the new priorities of the drawn steps."""
        step = {key: torch.from_numpy(column) for key, column in drawn.value.items()}
        with torch.no_grad():
            best = self.network(step["next_obs"]).argmax(dim=1, keepdim=True)
            ahead = self.target(step["next_obs"]).gather(1, best)[:, 0] * ~step["terminated"]
            target = step["reward"] + torch.from_numpy(drawn.discounts) * ahead
        errors = self.network(step["obs"]).gather(1, step["action"][:, None])[:, 0] - target
        self.optimizer.zero_grad()
        (torch.from_numpy(drawn.weights) * errors**2).mean().backward()
        nn.utils.clip_grad_norm_(self.network.parameters(), 10)
        self.optimizer.step()
        self.updates += 1
        if self.updates % self.target_period == 0:
            self.target.load_state_dict(self.network.state_dict())
        return errors.abs() + 1e-3


def make_replay(args):
    options = {"steps": args.replay, "alpha": 0.6, "order": ("episode", "t"), "seed": args.seed}
    if args.atari:
        return ow.ReplayBuffer(**options, frames={"obs": 0, "next_obs": 0}, compress=True)
    return ow.ReplayBuffer(**options)


def main(args):
    torch.set_num_threads(1)
    torch.manual_seed(args.seed)
    # The actors wait when they are `maxsize` steps ahead, so they play with fresh weights.
    with ow.Channel(maxsize=256) as channel, ow.Latest() as latest:
        actors = [Actor.remote(index, args) for index in range(args.actors)]
        channel.close_after([actor.run.remote(channel, latest) for actor in actors])
        learner, replay = Learner(args.atari), make_replay(args)
        scores, steps = collections.deque(maxlen=20), 0
        for messages in channel.stacked(STEPS_PER_UPDATE):
            replay.extend(messages["step"])
            scores.extend(messages["score"][~np.isnan(messages["score"])])
            steps += len(messages["score"])
            if steps >= args.warm_up:
                beta = 0.4 + 0.6 * steps / args.steps
                drawn = replay.draw(args.batch, beta=beta, n_step=N_STEP)
                replay.update_priorities(drawn.ids, learner.update(drawn))
                if learner.updates % 10 == 1:
                    latest.publish(dict(learner.network.state_dict()))
            mean = np.mean(scores) if scores else np.nan
            is_done = steps >= args.steps or (len(scores) == scores.maxlen and mean >= args.goal)
            if is_done or steps % 4000 == 0:
                print(f"{steps:,} steps, {learner.updates:,} updates,", end=" ")
                print(f"mean return {mean:.0f}, {replay}", flush=True)
            if is_done:
                break


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--atari", metavar="GAME", help="such as pong or ms_pacman")
    parser.add_argument("--actors", type=int, default=2, help=f"of {ENVS_PER_ACTOR} environments")
    parser.add_argument("--steps", type=int, default=400_000, help="the most to play")
    parser.add_argument("--goal", type=float, default=400, help="stop at this mean of 20 returns")
    parser.add_argument("--replay", type=int, default=100_000, help="steps that the replay holds")
    parser.add_argument("--warm-up", type=int, default=1000, help="steps before the first update")
    parser.add_argument("--batch", type=int, default=128, help="steps in a draw")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if min(args.actors, args.steps, args.replay, args.batch) < 1:
        parser.error("--actors, --steps, --replay and --batch must be at least 1")
    ray.init("local", object_store_memory=200 * 2**20)
    main(args)
