"""Whole rollouts for an on-policy learner, each by the weights as they are when it is asked for."""

import contextlib
from functools import partial

import numpy as np
import ray
from clusters import ACTOR
from harness import CORES, Case, Entry, ours, repeat

from cases.envs import NEEDS, make_env

LENGTH = 128


def _agent(game):
    from agents import Agent

    with contextlib.closing(make_env(game)) as env:
        return Agent(env)


def _checked(collect, count):
    """A `run`, for a function that gives a rollout's observations with time as the first axis."""
    assert collect(None).shape[:2] == (LENGTH, count)
    return repeat(collect, [None])


def _vector_env(game, count):
    import gymnasium as gym

    return gym.vector.SyncVectorEnv([partial(make_env, game)] * count, autoreset_mode="SameStep")


@contextlib.contextmanager
def with_collector(game, count):
    from obswire.envs import Collector

    with Collector([partial(make_env, game)] * count, _agent(game), LENGTH, seed=0) as collector:
        yield _checked(lambda _: next(collector).steps["obs"], count)


class Loop:
    """The loop of a one-file PPO. It keeps no infos, final observations or episode ids."""

    def __init__(self, game, count, seed=0, threads=None, make=_vector_env):
        import torch

        if threads:
            torch.set_num_threads(threads)
        self._agent, self._envs = _agent(game), make(game, count)
        self._obs, self.close = self._envs.reset(seed=seed)[0], self._envs.close

    def collect(self, weights=None):
        import torch

        if weights is not None:
            self._agent.load_state_dict({key: torch.tensor(each) for key, each in weights.items()})
        steps = []
        with torch.no_grad():
            for _ in range(LENGTH):
                obs = self._obs
                step = {key: v.numpy() for key, v in self._agent(torch.from_numpy(obs)).items()}
                self._obs, reward, terminated, truncated, _ = self._envs.step(step["action"])
                steps.append(step | {"obs": obs, "reward": reward, "done": terminated | truncated})
        return {key: np.stack([step[key] for step in steps]) for key in steps[0]}


def _ray_vector_env(game, count):
    from obswire.envs import RayVectorEnv

    return RayVectorEnv([partial(make_env, game)] * count, autoreset_mode="SameStep")


@contextlib.contextmanager
def with_loop(game, count, **options):
    import torch

    threads = torch.get_num_threads()
    with contextlib.closing(Loop(game, count, **options)) as loop:
        yield _checked(lambda _: loop.collect()["obs"], count)
    torch.set_num_threads(threads)


@contextlib.contextmanager
def with_actors(game, count):
    agent, share = _agent(game), count // _workers(count)
    actor = ray.remote(**ACTOR)(Loop)
    actors = [actor.remote(game, share, seed, threads=1) for seed in range(0, count, share)]

    def collect(_):
        weights = ray.put({key: each.numpy() for key, each in agent.state_dict().items()})
        parts = ray.get([actor.collect.remote(weights) for actor in actors])
        return {key: np.concatenate([part[key] for part in parts], 1) for key in parts[0]}["obs"]

    yield _checked(collect, count)
    for actor in actors:
        ray.kill(actor)


@contextlib.contextmanager
def with_rllib(game, count, runners):
    """Its runners leave the value function to the learner, and their episodes are not batched."""
    from ray.rllib.algorithms.ppo import PPOConfig
    from ray.rllib.execution.rollout_ops import synchronous_parallel_sample

    with contextlib.closing(make_env(game)) as env:
        config = (
            PPOConfig().environment(env.spec.id).rl_module(model_config={"fcnet_hiddens": [64, 64]})
        )
    config.training(train_batch_size_per_learner=LENGTH * count).env_runners(
        num_env_runners=runners,
        num_envs_per_env_runner=count // max(runners, 1),
        num_cpus_per_env_runner=0,
        rollout_fragment_length=LENGTH,
    )
    algo = config.build_algo()

    def collect(_):
        group = algo.env_runner_group
        group.sync_weights(from_worker_or_learner_group=algo.learner_group, inference_only=True)
        episodes = synchronous_parallel_sample(worker_set=group, _uses_new_env_runners=True)
        assert sum(map(len, episodes)) >= LENGTH * count

    yield repeat(collect, [None])
    algo.stop()


def _torchrl_env(game, count):
    """One wrapper around a vector environment is several times as fast as its `SerialEnv`."""
    from torchrl.envs import GymWrapper

    return GymWrapper(_vector_env(game, count), categorical_action_encoding=True)


@contextlib.contextmanager
def with_torchrl(game, count, workers):
    from tensordict.nn import TensorDictModule
    from torchrl import collectors

    policy = TensorDictModule(_agent(game), ["observation"], ["action", "log_prob", "value"])
    make = partial(_torchrl_env, game, count // max(workers, 1))
    options = {"frames_per_batch": LENGTH * count, "trust_policy": True}
    if workers:
        collector = collectors.MultiSyncCollector(
            [make] * workers, policy, cat_results=0, **options
        )
    else:
        collector = collectors.Collector(make, policy, **options)
    rollouts = iter(collector)

    def collect(_):
        collector.update_policy_weights_()
        return next(rollouts)["observation"].transpose(0, 1)

    yield _checked(collect, count)
    collector.shutdown()


def _workers(count):
    return max(n for n in range(1, CORES + 1) if count % n == 0)


def _entries(game, count):
    def entry(peer, open, setting="", needs="", ray="one node", **options):
        needs = f"{NEEDS[game]} torch {needs}"
        return Entry(peer, partial(open, game, count, **options), setting, needs, ray)

    yield ours(partial(with_collector, game, count), "`Collector`", needs=f"{NEEDS[game]} torch")
    for setting, threads in {"default threads": None, "1 thread": 1}.items():
        yield entry("A loop on `SyncVectorEnv`", with_loop, setting, ray=None, threads=threads)
    yield entry("A loop on `RayVectorEnv`", with_loop, make=_ray_vector_env)
    yield entry("The first loop in Ray actors", with_actors)
    for workers in (_workers(count), 0):
        setting = f"{workers} workers" if workers else "in one process"
        if game != "Pong":
            yield entry("RLlib's `EnvRunner`s", with_rllib, setting, "tree", runners=workers)
        yield entry("TorchRL's collectors", with_torchrl, setting, "torchrl", None, workers=workers)


def cases():
    for name in ("64 CartPole", "16 HalfCheetah", "8 Pong"):
        count, game = name.split()
        entries, steps = list(_entries(game, int(count))), LENGTH * int(count)
        yield Case("collecting", name, entries, operations=steps, seconds=0.4, fewest=1)
