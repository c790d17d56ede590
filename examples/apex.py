"""Ape-X: actors and learners around a shared, prioritized n-step replay.

Each environment explores at a rate of its own. The learners share the draws, and their weights go
back by a `Latest`. It plays CartPole, or an Atari game with `--atari pong`.
"""

import argparse
import collections
import contextlib
import copy
import uuid
from pathlib import Path

import gymnasium as gym
import numpy as np
import ray
import torch
from torch import nn

import obswire as ow

ENVS_PER_ACTOR = 4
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
            scale = [2.0, 2.0, 15.0, 2.0]  # The pole's angle is small.
            layers = [nn.Linear(shape[0], 128), nn.ReLU(), nn.Linear(128, 128)]
        else:
            scale = 1 / 255
            layers = [nn.Conv2d(4, 16, 8, 4), nn.ReLU(), nn.Conv2d(16, 32, 4, 2), nn.ReLU()]
            layers += [nn.Flatten(), nn.Linear(32 * 9 * 9, 128)]
        self.register_buffer("scale", torch.tensor(scale), persistent=False)
        self.layers = nn.Sequential(*layers, nn.ReLU(), nn.Linear(128, 1 + actions))

    def forward(self, obs):
        out = self.layers(torch.as_tensor(obs) * self.scale)
        value, advantages = out[:, :1], out[:, 1:]
        return value + advantages - advantages.mean(dim=1, keepdim=True)


@ray.remote(num_cpus=0)
def act(index, args, replay, latest, scores):
    envs, rng = make_envs(args.atari), np.random.default_rng([args.seed, index])
    network, version = QNetwork(envs), 0
    ranks = np.linspace(0, 1, args.actors * ENVS_PER_ACTOR)[index :: args.actors]
    epsilons = 0.4 ** (1 + 7 * ranks)
    obs, _ = envs.reset(seed=int(rng.integers(2**30)))
    # With this life's id, no episode clashes with another actor's, or with one in a checkpoint.
    life, episode = np.full(ENVS_PER_ACTOR, uuid.uuid4().int >> 65), np.arange(ENVS_PER_ACTOR)
    t, score, resets = np.zeros_like(episode), 0, np.zeros(ENVS_PER_ACTOR, bool)
    with contextlib.suppress(ow.Closed), torch.no_grad():
        while True:
            with contextlib.suppress(ow.Empty):
                version = latest.load_into(network, newer_than=version, timeout=0)
            explores = rng.random(ENVS_PER_ACTOR) < epsilons
            random = rng.integers(envs.single_action_space.n, size=ENVS_PER_ACTOR)
            action = np.where(explores, random, network(obs).argmax(dim=1))
            next_obs, reward, terminated, truncated, _ = envs.step(action)
            steps = {"life": life, "episode": episode, "t": t, "obs": obs, "action": action}
            steps |= {"reward": reward.astype("f4"), "next_obs": next_obs, "terminated": terminated}
            # After an episode's end, a step only resets.
            replay.extend({key: rows[~resets] for key, rows in steps.items()})
            ended, score = terminated | truncated, np.where(resets, 0, score + reward)
            for total in score[ended & (epsilons < NEARLY_GREEDY)]:
                scores.send(total)
            episode, t = episode + ENVS_PER_ACTOR * resets, np.where(resets, 0, t + 1)
            obs, resets = next_obs, ended


@ray.remote(num_cpus=0)
def learn(args, replay, latest):
    """Double Q-learning. Every 10 updates, it averages its weights with another learner's."""
    network = QNetwork(make_envs(args.atari)).to(args.device)
    version = latest.load_into(network)
    target = copy.deepcopy(network)
    optimizer = torch.optim.Adam(network.parameters(), 1e-4 if args.atari else 1e-3)
    draws = replay.draws(args.batch, beta=0.4, n_step=N_STEP, prefetch=1)
    for update, drawn in enumerate(ow.prefetch(draws, args.device, depth=1), 1):
        step = drawn.value
        with torch.no_grad():
            best = network(step["next_obs"]).argmax(dim=1, keepdim=True)
            ahead = target(step["next_obs"]).gather(1, best)[:, 0] * ~step["terminated"]
        values = network(step["obs"]).gather(1, step["action"][:, None])[:, 0]
        errors = values - step["reward"] - drawn.discounts * ahead
        optimizer.zero_grad()
        (drawn.weights * errors**2).mean().backward()
        nn.utils.clip_grad_norm_(network.parameters(), 10)
        optimizer.step()
        replay.update_priorities(drawn.ids, errors.abs() + 1e-3)
        if update % 10 == 0:
            with contextlib.suppress(ow.Empty):
                _, weights = latest.get(newer_than=version, timeout=0)
                for key, own in network.state_dict().items():
                    own.lerp_(weights[key].to(own), 0.5)
            version = latest.publish(network.state_dict())
        if update % (500 if args.atari else 25) == 0:
            target.load_state_dict(network.state_dict())


def start(args):
    """The replay and the first weights."""
    if args.resume:
        replay = ow.SharedReplay.load(args.checkpoint / "replay", shards=args.shards)
        return replay, torch.load(args.checkpoint / "weights", map_location="cpu")
    options = {"steps": args.replay, "alpha": 0.6, "order": (["life", "episode"], "t")}
    options |= {"frames": {"obs": 0, "next_obs": 0}, "compress": True} if args.atari else {}
    options |= {"min_steps": args.warm_up, "samples_per_insert": 8, "shards": args.shards or 1}
    return ow.SharedReplay(**options), QNetwork(make_envs(args.atari)).state_dict()


def main(args):
    torch.manual_seed(args.seed)
    replay, weights = start(args)
    with replay, ow.Latest() as latest, ow.Channel() as scores:
        latest.publish(weights)
        tasks = [act.remote(index, args, replay, latest, scores) for index in range(args.actors)]
        learner = learn.options(num_gpus=(args.device == "cuda") / args.learners)
        tasks += [learner.remote(args, replay, latest) for _ in range(args.learners)]
        scores.close_after(tasks)
        recent, is_done = collections.deque(maxlen=20), False
        while not is_done:
            with contextlib.suppress(ow.Empty):
                recent.extend(scores.receive_stacked(10**6, wait=args.period, timeout=args.period))
            stats, mean = replay.stats(), np.mean(recent) if recent else np.nan
            if args.checkpoint:
                replay.save(args.checkpoint / "replay")
                torch.save(latest.get()[1], new := args.checkpoint / "weights.new")
                new.replace(args.checkpoint / "weights")
            print(f"{stats.added:,} steps, {stats.drawn // args.batch:,} updates,", end=" ")
            print(f"mean return {mean:.0f}, replay of {stats.nbytes:,} bytes", flush=True)
            is_done = stats.added >= args.steps or (len(recent) == 20 and mean >= args.goal)
        replay.close()
        ray.get(tasks)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--atari", metavar="GAME", help="such as pong or ms_pacman")
    parser.add_argument("--actors", type=int, default=2, help=f"of {ENVS_PER_ACTOR} environments")
    parser.add_argument("--learners", type=int, default=1)
    parser.add_argument("--device", default="cpu", help="of the learners, such as cuda")
    parser.add_argument("--shards", type=int, help="of the replay; 1, or as in the checkpoint")
    parser.add_argument("--checkpoint", type=Path, metavar="FOLDER", help="where to save")
    parser.add_argument("--resume", action="store_true", help="go on from the checkpoint")
    parser.add_argument("--period", type=float, default=2, help="seconds between reports and saves")
    parser.add_argument("--steps", type=int, default=400_000, help="stop after this many")
    parser.add_argument("--goal", type=float, default=400, help="stop at this mean of 20 returns")
    parser.add_argument("--replay", type=int, default=100_000, help="steps that the replay holds")
    parser.add_argument("--warm-up", type=int, default=1000, help="steps before the first update")
    parser.add_argument("--batch", type=int, default=128, help="steps in a draw")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if min(args.actors, args.learners, args.batch) < 1 or (args.resume and not args.checkpoint):
        parser.error("give at least 1 actor, learner and step a draw; --resume needs --checkpoint")
    ray.init("local", object_store_memory=200 * 2**20)
    main(args)
