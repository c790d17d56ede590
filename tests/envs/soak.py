"""Step environments on every node of a cluster, and compare all results with SyncVectorEnv's.

    PYTHONPATH=tests python -m envs.soak --address auto

With `--link`, which needs root and nftables, it keeps resetting the connections to Ray's workers on
that network interface, for *everything* that uses it.
"""

import argparse
import contextlib
import subprocess
import sys
import threading
import time
from collections import Counter

import gymnasium as gym
import numpy as np
import ray
from ray import cloudpickle

from envs import samples
from envs.policies import assert_replays
from obswire.envs import Collector, RayEnvPool, RayVectorEnv

ENV_FNS = [lambda: gym.wrappers.RecordEpisodeStatistics(gym.make("CartPole-v1"))] * 8
RESET = "tcp dport 10002-19999 reject with tcp reset"


@contextlib.contextmanager
def resets_on(link):
    """Yield a list that grows by one for each time that the link has refused for a moment."""
    rules = f"""table inet obswire_soak {{
        chain sent {{ type filter hook output priority 0; oifname "{link}" {RESET}; }}
        chain got {{ type filter hook input priority 0; iifname "{link}" {RESET}; }}
    }}\n"""
    done, resets = threading.Event(), []

    def reset():
        while link and not done.wait(2):
            subprocess.run(["nft", "-f", "-"], input=rules, text=True, check=True)
            time.sleep(0.3)
            subprocess.run(["nft", "delete", "table", "inet", "obswire_soak"], check=True)
            resets.append(1)

    (thread := threading.Thread(target=reset)).start()
    try:
        yield resets
    finally:
        done.set()
        thread.join()


def without_clocks(step):
    step[4].get("episode", {}).pop("t", None)
    return step


def soak_vector_env(workers, seconds, link):
    theirs, steps = gym.vector.SyncVectorEnv(ENV_FNS), []
    with RayVectorEnv(ENV_FNS, num_workers=workers) as ours:
        nodes = Counter(worker.node_id for worker in set(ours.processes))
        assert len(nodes) > 1, "all workers are on one node"
        samples.assert_same(ours.reset(seed=0), theirs.reset(seed=0))
        with resets_on(link) as resets:
            end = time.monotonic() + seconds
            while time.monotonic() < end:
                actions = ours.action_space.sample()
                steps.append((actions, ours.step(actions)))
    for actions, step in steps:
        samples.assert_same(without_clocks(step), without_clocks(theirs.step(actions)))
    print(f"vector env: {len(steps)} steps, {len(resets)} resets, workers {list(nodes.values())}")


def soak_pool(workers, seconds, link):
    streams = [[] for _ in ENV_FNS]
    with RayEnvPool(ENV_FNS, 3, num_workers=workers) as pool:
        pool.async_reset(seed=0)
        with resets_on(link) as resets:
            end = time.monotonic() + seconds
            while time.monotonic() < end or min(map(len, streams)) < 2:
                obs, *_, info = pool.recv(timeout=60)
                for env, seen in zip(info["env_id"], obs, strict=True):
                    streams[env].append(seen)
                pool.send((obs[:, 2] > 0).astype(int), info["env_id"])
    for env, stream in enumerate(streams):
        alone = gym.vector.SyncVectorEnv(ENV_FNS[:1])
        obs = alone.reset(seed=env)[0]
        for seen in stream:
            np.testing.assert_array_equal(seen, obs[0])
            obs = alone.step((obs[:, 2] > 0).astype(int))[0]
    print(f"pool: {list(map(len, streams))} steps, {len(resets)} resets")


def soak_collector(workers, seconds, link):
    env_fns, level, rollouts = [lambda: gym.make("CartPole-v1")] * 8, np.zeros(1), []

    def policy(obs):
        return {"action": np.random.randint(2, size=len(obs)), "level": level.repeat(len(obs))}

    with Collector(env_fns, policy, 16, lag=1, seed=0, num_workers=workers) as collector:
        assert len({worker.node_id for worker in collector.stats().workers}) > 1
        with resets_on(link) as resets:
            end = time.monotonic() + seconds
            while time.monotonic() < end:
                level[0] = len(rollouts)
                rollouts.append(next(collector))
    for number, rollout in enumerate(rollouts):
        assert (rollout.steps["level"] == rollout.version).all()
        assert rollout.version == max(number - 1, 0)
    assert_replays(rollouts, env_fns, 0)
    print(f"collector: {len(rollouts)} rollouts, {len(resets)} resets")


def soak(seconds, link=None):
    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    workers = 2 * len(ray.nodes())
    soak_vector_env(workers, seconds, link)
    soak_pool(workers, seconds, link)
    soak_collector(workers, seconds, link)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--address", default="auto")
    parser.add_argument("--link", help="the network interface to the other nodes")
    parser.add_argument("--seconds", type=float, default=20, help="for each of the three classes")
    args = parser.parse_args()
    ray.init(args.address)
    soak(args.seconds, args.link)
