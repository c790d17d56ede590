"""Vector environments, against Gymnasium's, Stable-Baselines3's, PufferLib's and actor calls."""

import contextlib
import functools
import itertools
import os
import time

import numpy as np
import pytest
import ray

gym = pytest.importorskip("gymnasium")

from obswire.envs import RayEnvPool, RayVectorEnv  # noqa: E402

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
GAMES = {"CartPole": "CartPole-v1", "Pong": "ale_py:ALE/Pong-v5"}
CHECKED_STEPS = 5  # no episode ends so soon, so every way to autoreset gives the same


def workers_for(env_fns):
    """What a Ray with default settings would give. The benchmarks' own has no CPUs."""
    return min(CORES, len(env_fns))


class ActorCalls:
    """A SyncVectorEnv in an actor for each core, and a Ray call to each for a step."""

    def __init__(self, env_fns):
        self._shares = np.array_split(np.arange(len(env_fns)), workers_for(env_fns))
        actor = ray.remote(num_cpus=0)(gym.vector.SyncVectorEnv)
        self._actors = [actor.remote([env_fns[i] for i in share]) for share in self._shares]

    def reset(self, seed):
        pairs = zip(self._actors, self._shares, strict=True)
        ray.get([actor.reset.remote(seed=seed + int(share[0])) for actor, share in pairs])

    def step(self, actions):
        pairs = zip(self._actors, self._shares, strict=True)
        steps = ray.get([actor.step.remote(actions[share]) for actor, share in pairs])
        return [np.concatenate([step[part] for step in steps]) for part in range(4)]

    def close(self):
        for actor in self._actors:
            ray.kill(actor)


class StableBaselines:
    """One of its vector environments, with Gymnasium's `reset`."""

    def __init__(self, envs):
        self._envs, self.step, self.close = envs, envs.step, envs.close

    def reset(self, seed):
        self._envs.seed(seed)
        self._envs.reset()


def subproc_vec_env(env_fns):
    vec_env = pytest.importorskip("stable_baselines3.common.vec_env")
    return StableBaselines(vec_env.SubprocVecEnv(env_fns, "fork" if hasattr(os, "fork") else None))


def ray_vec_env(env_fns):
    pytest.importorskip("stable_baselines3")
    from obswire.envs import RayVecEnv

    return StableBaselines(RayVecEnv(env_fns, num_workers=workers_for(env_fns)))


def pufferlib(env_fns):
    """From `pufferlib-core` 3. Its results are views that the next step overwrites."""
    vector = pytest.importorskip("pufferlib.vector")
    from pufferlib.emulation import GymnasiumPufferEnv

    def make(buf=None, **_):
        return GymnasiumPufferEnv(env_creator=env_fns[0], buf=buf)

    options = {"num_envs": len(env_fns), "num_workers": workers_for(env_fns), "overwork": True}
    return vector.make(make, backend=vector.Multiprocessing, **options)


PEERS = {
    "obswire": lambda env_fns: RayVectorEnv(env_fns, num_workers=workers_for(env_fns)),
    "obswire, RayVecEnv": ray_vec_env,
    "SyncVectorEnv": gym.vector.SyncVectorEnv,
    "AsyncVectorEnv": gym.vector.AsyncVectorEnv,
    "actor calls": ActorCalls,
    "SubprocVecEnv": subproc_vec_env,
    "PufferLib": pufferlib,
}


@pytest.mark.parametrize("peer", PEERS)
@pytest.mark.parametrize(
    ("game", "count"),
    [
        ("CartPole", 8),
        pytest.param("CartPole", 64, marks=pytest.mark.thorough),
        pytest.param("Pong", 8, marks=pytest.mark.thorough),
    ],
)
def test_steps(harness, cluster, game, count, peer):
    if game == "Pong":
        pytest.importorskip("ale_py")
    env_fns = [functools.partial(gym.make, GAMES[game])] * count
    actions = itertools.cycle(np.random.default_rng(0).integers(2, size=(1000, count)))
    reference = gym.vector.SyncVectorEnv(env_fns)
    reference.reset(seed=0)

    def run(steps):
        for action in itertools.islice(actions, steps):
            envs.step(action)

    with contextlib.closing(PEERS[peer](env_fns)) as envs:
        envs.reset(seed=0)
        for action in itertools.islice(actions, CHECKED_STEPS):
            observed, expected = envs.step(action)[0], reference.step(action)[0]
        assert observed.shape == expected.shape
        if peer != "PufferLib":  # which derives other seeds
            np.testing.assert_array_equal(observed, expected)
        harness.time(f"envs/{count} {game}", peer, run, senders=count, seconds=0.5)


class Uneven(gym.Wrapper):
    """Steps of 0.3 ms or 3 ms, which it spends computing, or waiting as for a simulator."""

    def __init__(self, slow_share, computes):
        super().__init__(gym.make("CartPole-v1"))
        self._slow_share, self._computes = slow_share, computes

    def step(self, action):
        seconds = 0.003 if self.np_random.random() < self._slow_share else 0.0003
        if self._computes:
            end = time.thread_time() + seconds
            while time.thread_time() < end:
                pass
        else:
            time.sleep(seconds)
        return self.env.step(action)


# The share of slow steps in each environment, whether they compute, and the number of workers.
UNEVEN = {
    "some steps wait long": ([0.2] * 8, False, 8),
    "some steps compute long": ([0.2] * 8, True, min(CORES, 8)),
    "some environments compute long": ([0] * 4 + [1] * 4, True, min(CORES, 8)),
}


@pytest.mark.parametrize("peer", ["obswire, RayEnvPool", "obswire, RayVectorEnv"])
@pytest.mark.parametrize(
    "case", [pytest.param(c, marks=[pytest.mark.thorough] * ("steps" in c)) for c in UNEVEN]
)
def test_uneven_steps(harness, cluster, case, peer):
    shares, computes, workers = UNEVEN[case]
    env_fns = [functools.partial(Uneven, share, computes) for share in shares]
    size = 2 if peer.endswith("Pool") else len(env_fns)
    actions = itertools.cycle(np.random.default_rng(0).integers(2, size=(1000, size)))

    def run_pool(batches):
        for action in itertools.islice(actions, batches):
            envs.send(action, envs.recv()[4]["env_id"])

    def run_vector(batches):
        for action in itertools.islice(actions, batches):
            envs.step(action)

    if peer.endswith("Pool"):
        envs, run = RayEnvPool(env_fns, size, num_workers=workers), run_pool
        envs.async_reset(seed=0)
    else:
        envs, run = RayVectorEnv(env_fns, num_workers=workers), run_vector
        envs.reset(seed=0)
    with envs:
        harness.time(f"uneven_envs/{case}", peer, run, senders=size, seconds=0.5)
