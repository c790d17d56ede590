"""What a Collector costs: the learner's share of a core, and memory over time."""

import argparse
import time
from functools import partial
from itertools import islice

import clusters
import psutil
from agents import Agent
from cases.envs import make_env

from obswire import _ray
from obswire.envs import Collector


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("game", nargs="?", default="CartPole", help="or HalfCheetah, or Pong")
    parser.add_argument("--envs", type=int, default=64)
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--rollouts", type=int, default=500)
    args = parser.parse_args()
    clusters.use("one node")
    make = partial(make_env, args.game)
    with Collector([make] * args.envs, Agent(make()), args.length) as collector:
        next(collector)
        worker = psutil.Process(collector.apply(lambda _: psutil.Process().pid)[0])
        for part in range(1, 6):
            began, cpu = time.perf_counter(), time.process_time()
            for _rollout in islice(collector, args.rollouts // 5):
                pass
            share = (time.process_time() - cpu) / (time.perf_counter() - began)
            store = _ray.store_counters()["bytes in use"]
            own, workers = (each.memory_info().rss for each in (psutil.Process(), worker))
            print(
                f"{part * args.rollouts // 5:,} rollouts: the learner uses {share:.1%} of a core "
                f"and {own / 2**20:.0f} MiB, a worker {workers / 2**20:.0f} MiB, and the store "
                f"{store / 2**20:.1f} MiB"
            )
        print(collector.stats())
    clusters.use(None)


if __name__ == "__main__":
    main()
