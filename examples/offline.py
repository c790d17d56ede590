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
from obswire.envs import Collector

ENVS, BATCH, DISCOUNT = 8, 256, 0.98
PERIOD = 50  # updates between fresh rollouts, which have as many steps, and between new targets
SUMMARY = """
    SELECT count(*), avg(total), max(total)
    FROM (SELECT sum(reward) AS total FROM steps GROUP BY episode
          HAVING min(t) = 0 AND bool_or(terminated OR truncated))
"""


def collector(policy, length, seed):
    return Collector([lambda: gym.make("CartPole-v1")] * ENVS, policy, length, seed=seed)


def with_noise(policy, epsilon, random):
    def act(obs):
        explores = random.random(len(obs)) < epsilon
        return np.where(explores, random.integers(2, size=len(obs)), policy(obs))

    return act


def record(folder, files, random):
    rule = with_noise(lambda obs: (obs[:, 2] + obs[:, 3] > 0).astype(int), 0.7, random)
    with collector(rule, 256, seed=0) as rollouts:
        for number, rollout in enumerate(itertools.islice(rollouts, files)):
            pq.write_table(ow.to_arrow(rollout.transitions()), folder / f"{number:05}.parquet")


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


def learn(q, target, optimizer, batch):
    with torch.no_grad():
        future = ~batch["terminated"] * target(batch["next_obs"]).amax(1)
    values = q(batch["obs"]).gather(1, batch["action"][:, None])[:, 0]
    loss = nn.functional.smooth_l1_loss(values, batch["reward"].float() + DISCOUNT * future)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def train(recorded, args, random):
    """Return 1,000 steps in each environment, by the greedy policy that has been learned."""
    q = nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2))
    target = copy.deepcopy(q.to(args.device))
    optimizer, fresh = torch.optim.Adam(q.parameters(), 1e-3), ow.ReplayBuffer(steps=50_000, seed=1)

    def greedy(obs):
        return q(torch.as_tensor(obs)).argmax(1).numpy()

    with collector(with_noise(greedy, 0.1, random), PERIOD, seed=ENVS) as rollouts:
        for update in range(args.updates):
            if update % PERIOD == 0:
                target.load_state_dict(q.state_dict())
                fresh.extend(next(rollouts).transitions())
            batch = ow.concat([recorded.sample(BATCH // 2), fresh.sample(BATCH // 2)])
            learn(q, target, optimizer, ow.to_torch(batch, args.device))
        rollouts.policy = greedy
        return ow.concat(each.transitions() for each in itertools.islice(rollouts, 1000 // PERIOD))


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
    summarize("trained", ow.to_arrow(train(recorded, args, random)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="keep the files here, or use those it has")
    parser.add_argument("--files", type=int, default=16, help="to record, of 2,048 steps each")
    parser.add_argument("--updates", type=int, default=3000)
    parser.add_argument("--device", default="cpu", help="of the learner, such as cuda")
    args = parser.parse_args()
    if args.files < 1:
        parser.error("--files must be at least 1")
    with tempfile.TemporaryDirectory() as temporary:
        main(args.folder or Path(temporary), args)
