"""Ray Train workers learn from one channel, and all take the same number of steps.

Two actors play CartPole at random. Each step goes to one of the workers, which together fit a model
of the dynamics. A worker on another node than the channel fetches its batch in one Ray call.
"""

import argparse
import tempfile

import gymnasium as gym
import numpy as np
import ray
import ray.train
import ray.train.torch
import torch

import obswire as ow

WORKERS, BATCH = 2, 64


@ray.remote(num_cpus=0)
def play(channel, steps):
    env = gym.make("CartPole-v1")
    obs, _ = env.reset()
    for _ in range(steps):
        action = env.action_space.sample()
        next_obs, _, terminated, truncated, _ = env.step(action)
        channel.send({"before": np.append(obs, action).astype("f4"), "change": next_obs - obs})
        obs = env.reset()[0] if terminated or truncated else next_obs


def train(config):
    model = ray.train.torch.prepare_model(torch.nn.Linear(5, 4))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    device = ray.train.torch.get_device()
    batches = ow.prefetch(config["channel"].stacked(BATCH), device)
    nothing = ow.to_torch({"before": torch.empty(0, 5), "change": torch.empty(0, 4)}, device)
    updates = seen = 0
    while True:
        # The stream ends for one worker before another. If it left the loop, the others would wait
        # for its gradients for ever. So it goes on with empty batches, until all are empty.
        batch = next(batches, nothing)
        rows = torch.tensor(len(batch["before"]), device=device)
        torch.distributed.all_reduce(rows)
        if rows == 0:
            break
        squares = (model(batch["before"]) - batch["change"]).square().sum()
        optimizer.zero_grad()
        (squares * WORKERS / rows).backward()  # the gradients are then averaged over the workers
        optimizer.step()
        updates, seen = updates + 1, seen + int(rows)
    config["results"].send((ray.train.get_context().get_world_rank(), updates, seen))


def main(device):
    with ow.Channel() as channel, ow.Channel() as results, tempfile.TemporaryDirectory() as folder:
        channel.close_after([play.remote(channel, 2010) for _ in range(2)])
        ray.train.torch.TorchTrainer(
            train,
            train_loop_config={"channel": channel, "results": results},
            scaling_config=ray.train.ScalingConfig(num_workers=WORKERS, use_gpu=device == "cuda"),
            run_config=ray.train.RunConfig(storage_path=folder),
        ).fit()
        results.close()
        for rank, updates, seen in sorted(batch.copy() for batch in results):
            print(f"worker {rank}: {updates} updates, from {seen} steps of all workers")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="cuda: a GPU each")
    args = parser.parse_args()
    ray.init("local", num_cpus=WORKERS + 1, object_store_memory=100 * 2**20)
    main(args.device)
