"""Vector environments, with a policy between their steps and without."""

import contextlib
import itertools
import time
from functools import partial

import numpy as np
import ray
from clusters import ACTOR
from harness import CORES, Case, Entry, ours, repeat

CHECKED_STEPS = 5  # no episode ends so soon, so every way to autoreset gives the same
NEEDS = {"CartPole": "gymnasium", "HalfCheetah": "gymnasium mujoco", "Pong": "gymnasium ale_py cv2"}


def make_env(game):
    """Pong has the usual preprocessing, which gives stacks of four 84x84 frames."""
    import gymnasium as gym
    from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation

    if game != "Pong":
        return gym.make({"CartPole": "CartPole-v1", "HalfCheetah": "HalfCheetah-v5"}[game])
    return FrameStackObservation(AtariPreprocessing(gym.make("ale_py:ALE/Pong-v5", frameskip=1)), 4)


def _env_fns(game, count):
    return [partial(make_env, game)] * count


def with_obswire(game, count):
    from obswire.envs import RayVectorEnv

    return RayVectorEnv(_env_fns(game, count))


def with_gymnasium(name, game, count, **options):
    import gymnasium as gym

    return getattr(gym.vector, name)(_env_fns(game, count), **options)


class ActorCalls:
    """A SyncVectorEnv in an actor for each core, and a Ray call to each for a step."""

    def __init__(self, game, count):
        import gymnasium as gym

        self._shares = np.array_split(np.arange(count), min(CORES, count))
        actor = ray.remote(**ACTOR)(gym.vector.SyncVectorEnv)
        self._actors = [actor.remote(_env_fns(game, len(share))) for share in self._shares]

    def reset(self, seed):
        pairs = zip(self._actors, self._shares, strict=True)
        return self._join([actor.reset.remote(seed=seed + int(s[0])) for actor, s in pairs], 1)

    def step(self, actions):
        pairs = zip(self._actors, self._shares, strict=True)
        return self._join([actor.step.remote(actions[share]) for actor, share in pairs], 4)

    def close(self):
        for actor in self._actors:
            ray.kill(actor)

    @staticmethod
    def _join(calls, parts):
        results = ray.get(calls)
        return [np.concatenate([result[part] for result in results]) for part in range(parts)]


class StableBaselines:
    """One of its vector environments, with Gymnasium's `reset`."""

    def __init__(self, name, game, count):
        import multiprocessing

        from stable_baselines3.common import vec_env

        # Its default, a fork server, steps as fast, but has each worker import torch.
        forks = name == "SubprocVecEnv" and "fork" in multiprocessing.get_all_start_methods()
        self._envs = getattr(vec_env, name)(_env_fns(game, count), *["fork"] * forks)
        self.step, self.close = self._envs.step, self._envs.close

    def reset(self, seed):
        self._envs.seed(seed)
        return self._envs.reset(), {}


def with_pufferlib(game, count, **options):
    """Its results are views that the next step overwrites."""
    from pufferlib import emulation, vector

    def make(buf=None, **_):
        return emulation.GymnasiumPufferEnv(env_creator=partial(make_env, game), buf=buf)

    return vector.make(make, num_envs=count, **options)


def _pufferlib_settings(count):
    """Its caller spins, as its workers do, so it is best when each of them has a core."""
    yield "`Serial`", {"backend": "Serial"}
    fitting = [n for n in range(1, count + 1) if count % n == 0]
    for workers in sorted({max(n for n in fitting if n <= max(1, CORES - k)) for k in (0, 1)}):
        name = f"{workers} worker{'s' * (workers > 1)}"
        options = {"backend": "Multiprocessing", "num_workers": workers, "overwork": True}
        yield name, options
        if workers % 2 == 0:  # one half steps while the policy acts for the other
            yield f"{name}, in halves", options | {"batch_size": count // 2}


def with_ale(_game, count, threads):
    """The preprocessing of `make_env`, in C++."""
    from ale_py.vector_env import AtariVectorEnv

    same = {"repeat_action_probability": 0.25, "reward_clipping": False, "use_fire_reset": False}
    return AtariVectorEnv("pong", count, num_threads=threads, **same)


def with_numpy_cartpole(_game, count):
    import gymnasium as gym

    return gym.make_vec("CartPole-v1", count, vectorization_mode="vector_entry_point")


def random_actions(env):
    """A policy that costs next to nothing."""
    env.action_space.seed(0)
    actions = np.array([env.action_space.sample() for _ in range(4096)])
    starts = itertools.cycle(range(0, 2048, 7))
    return lambda obs: actions[(start := next(starts)) : start + len(obs)]


def torch_policy(env):
    """At torch's default number of threads."""
    import torch
    from agents import Agent

    agent = Agent(env)
    return torch.no_grad()(lambda obs: agent(torch.as_tensor(obs))["action"].numpy())


@contextlib.contextmanager
def stepping(make, game, count, make_policy, exact):
    """`exact` is false for a peer that seeds its environments in a way of its own."""
    with (
        contextlib.closing(make_env(game)) as alone,
        contextlib.closing(make(game, count)) as envs,
    ):
        policy = make_policy(alone)
        obs, expected = envs.reset(seed=0)[0], alone.reset(seed=count - 1)[0]
        for _ in range(CHECKED_STEPS):
            actions = policy(obs)
            obs, expected = envs.step(actions)[0], alone.step(actions[-1])[0]
        assert (obs.shape[1:], obs.dtype) == (expected.shape, expected.dtype)
        assert not exact or np.array_equal(obs[-1], expected)

        def run(steps):
            nonlocal obs
            for _ in range(steps * count // len(obs)):
                obs = envs.step(policy(obs))[0]

        yield run


def _entries(game, count, policy):
    def entry(peer, make, setting="", needs="", exact=True, ray=None):
        needs = f"{NEEDS[game]} {needs} {'torch' if policy is torch_policy else ''}"
        open = partial(stepping, make, game, count, policy, exact)
        return Entry(peer, open, setting, needs, ray, ours=make is with_obswire)

    yield entry("`RayVectorEnv`", with_obswire, ray="one node")
    for name in ("SyncVectorEnv", "AsyncVectorEnv"):
        yield entry(f"`{name}`", partial(with_gymnasium, name))
    for name in ("DummyVecEnv", "SubprocVecEnv"):
        yield entry(f"SB3's `{name}`", partial(StableBaselines, name), needs="stable_baselines3")
    for setting, options in _pufferlib_settings(count):
        yield entry("PufferLib", partial(with_pufferlib, **options), setting, "pufferlib", False)
    yield entry("Ray actor calls", ActorCalls, ray="one node")
    if game == "CartPole":
        yield entry("Gymnasium's CartPole in numpy", with_numpy_cartpole, exact=False)
    for threads in sorted({1, CORES, count}) if game == "Pong" else ():
        make, setting = partial(with_ale, threads=threads), f"{threads} thread{'s' * (threads > 1)}"
        yield entry("ale-py's `AtariVectorEnv`", make, setting, exact=False)


def uneven_env(slow_share, computes):
    """Steps of 0.3 ms or 3 ms, which it spends computing, or waiting as for a simulator."""
    import gymnasium as gym

    class Uneven(gym.Wrapper):
        def step(self, action):
            seconds = 0.003 if self.np_random.random() < slow_share else 0.0003
            if computes:
                end = time.thread_time() + seconds
                while time.thread_time() < end:
                    pass
            else:
                time.sleep(seconds)
            return self.env.step(action)

    return Uneven(make_env("CartPole"))


# The share of slow steps in each of 8 environments, whether they compute, and the workers.
UNEVEN = {
    "a fifth of the steps wait long": ([0.2] * 8, False, 8),
    "a fifth of the steps compute long": ([0.2] * 8, True, None),
    "half of the environments compute long": ([0] * 4 + [1] * 4, True, None),
}


@contextlib.contextmanager
def uneven(pooled, shares, computes, workers):
    from obswire.envs import RayEnvPool, RayVectorEnv

    env_fns = [partial(uneven_env, share, computes) for share in shares]
    actions = np.random.default_rng(0).integers(2, size=(1000, len(env_fns)))

    def step_pool(actions):
        for pair in actions.reshape(-1, 2):
            envs.send(pair, envs.recv()[4]["env_id"])

    if pooled:
        with RayEnvPool(env_fns, 2, num_workers=workers) as envs:
            envs.async_reset(seed=0)
            yield repeat(step_pool, actions)
    else:
        with RayVectorEnv(env_fns, num_workers=workers) as envs:
            envs.reset(seed=0)
            yield repeat(envs.step, actions)


def cases():
    tables = {
        "training": (torch_policy, "8 HalfCheetah, 32 HalfCheetah, 64 CartPole, 8 Pong"),
        "stepping": (random_actions, "8 CartPole, 64 CartPole, 8 HalfCheetah, 8 Pong"),
    }
    for table, (policy, names) in tables.items():
        for name in names.split(", "):
            count, game = name.split()
            entries = list(_entries(game, int(count), policy))
            yield Case(table, name, entries, operations=int(count), seconds=0.15, fewest=4)
    for name, setup in UNEVEN.items():
        entries = [
            ours(partial(uneven, pooled, *setup), peer, needs="gymnasium")
            for peer, pooled in {"`RayEnvPool`": True, "`RayVectorEnv`": False}.items()
        ]
        yield Case("uneven", name, entries, operations=8, seconds=0.2)
