"""Record CartPole to Parquet, query it with DuckDB, and train on recorded and fresh steps.

A noisy rule plays the recorded episodes. A DQN then learns from those and from its own.
"""

import argparse
import copy
import itertools
import tempfile
from pathlib import Path

import duckdb
import gymnasium as gym
import numpy as np
import pyarrow.parquet as pq
import torch
from torch import nn
from tqdm import tqdm

import obswire as ow

ENVS, BATCH, DISCOUNT = 8, 256, 0.98
SUMMARY = """
    SELECT count(*), avg(total), max(total)
    FROM (SELECT sum(reward) AS total FROM steps GROUP BY episode
          HAVING bool_or(terminated OR truncated))
"""


def rollouts(policy, length, seed):
    """Endless rollouts of `length` steps in each environment, as flat rows."""
    envs = gym.make_vec("CartPole-v1", ENVS, "sync", {"autoreset_mode": "Disabled"})
    obs, episode = envs.reset(seed=seed)[0], np.arange(ENVS)
    while True:
        steps = []
        for _ in range(length):
            action = policy(obs)
            next_obs, reward, terminated, truncated, _ = envs.step(action)
            step = {"obs": obs, "action": action, "reward": reward, "next_obs": next_obs}
            steps.append(
                step | {"terminated": terminated, "truncated": truncated, "episode": episode}
            )
            ended = terminated | truncated
            obs = envs.reset(options={"reset_mask": ended})[0] if ended.any() else next_obs
            episode = episode + ENVS * ended
        yield ow.concat(steps)


def with_noise(policy, epsilon, random):
    def act(obs):
        return np.where(random.random(ENVS) < epsilon, random.integers(2, size=ENVS), policy(obs))

    return act


def record(folder, files, random):
    rule = with_noise(lambda obs: (obs[:, 2] + obs[:, 3] > 0).astype(int), 0.7, random)
    for number, rollout in enumerate(itertools.islice(rollouts(rule, 256, seed=0), files)):
        pq.write_table(ow.to_arrow(rollout), folder / f"{number:05}.parquet")


def summarize(name, steps):
    """`steps` is a DuckDB relation or an Arrow table, which the query finds by that name."""
    [(episodes, mean, best)] = duckdb.sql(SUMMARY).fetchall()
    print(f"{name}: {episodes:,} episodes, mean return {mean or 0:.0f}, best {best or 0:.0f}")


def load(folder):
    replay, paths = ow.ReplayBuffer(max_bytes="64MiB", seed=0), sorted(folder.glob("*.parquet"))
    total = sum(pq.read_metadata(path).num_rows for path in paths)
    with tqdm(desc="loading", total=total, unit=" steps") as progress:
        for path in paths:
            for piece in pq.ParquetFile(path, pre_buffer=False).iter_batches(1024):
                replay.extend(piece)
                progress.update(len(piece))
    return replay


def train(recorded, updates, random):
    """Return the greedy policy."""
    q = nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2))
    target, optimizer = copy.deepcopy(q), torch.optim.Adam(q.parameters(), 1e-3)

    def greedy(obs):
        return q(torch.as_tensor(obs)).argmax(1).numpy()

    fresh = ow.ReplayBuffer(steps=50_000, seed=1)
    playing = rollouts(with_noise(greedy, 0.1, random), 1, seed=ENVS)
    for update in range(updates):
        fresh.extend(next(playing))
        batch = ow.to_torch(ow.concat([recorded.sample(BATCH // 2), fresh.sample(BATCH // 2)]))
        with torch.no_grad():
            future = ~batch["terminated"] * target(batch["next_obs"]).amax(1)
        values = q(batch["obs"]).gather(1, batch["action"][:, None])[:, 0]
        loss = nn.functional.smooth_l1_loss(values, batch["reward"].float() + DISCOUNT * future)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if update % 50 == 0:
            target.load_state_dict(q.state_dict())
    return greedy


def main(folder, args):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    random = np.random.default_rng(0)
    if not any(folder.glob("*.parquet")):
        folder.mkdir(parents=True, exist_ok=True)
        record(folder, args.files, random)
    summarize("recorded", duckdb.read_parquet(str(folder / "*.parquet")))
    recorded = load(folder)
    print(recorded)
    policy = train(recorded, args.updates, random)
    summarize("trained", ow.to_arrow(next(rollouts(policy, 1000, seed=2 * ENVS))))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="keep the files here, or use those it has")
    parser.add_argument("--files", type=int, default=16, help="to record, of 2,048 steps each")
    parser.add_argument("--updates", type=int, default=3000)
    args = parser.parse_args()
    if args.files < 1:
        parser.error("--files must be at least 1")
    with tempfile.TemporaryDirectory() as temporary:
        main(args.folder or Path(temporary), args)
