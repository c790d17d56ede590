"""`obswire demo --vector`: the same seeded steps on three vector environments."""

import contextlib
import functools
import time
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from obswire._cli.demo.game import make_env

_ROW = "{:<16}{:>9}{:>10}{:>11}"
_WARM_UP = 20  # steps, in which channels are joined and grow


@dataclass(frozen=True)
class VectorRun:
    name: str
    steps_a_second: float
    processes: int
    checksum: int


def on_gymnasium(env: str, count: int, steps: int) -> list[VectorRun]:
    from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

    env_fns = [functools.partial(make_env, env)] * count
    return [
        play("SyncVectorEnv", SyncVectorEnv(env_fns), 1, steps),
        play("AsyncVectorEnv", AsyncVectorEnv(env_fns), count, steps),
    ]


def on_ray(env: str, count: int, steps: int) -> VectorRun:
    from obswire.envs import RayVectorEnv

    envs = RayVectorEnv([functools.partial(make_env, env)] * count)
    return play("RayVectorEnv", envs, envs.num_workers, steps)


def play(name: str, envs: Any, processes: int, steps: int) -> VectorRun:
    with contextlib.closing(envs):
        envs.action_space.seed(0)
        actions = [envs.action_space.sample() for _ in range(100)]
        envs.reset(seed=0)
        for step in range(_WARM_UP):
            envs.step(actions[step])
        checksum, start = 0, time.perf_counter()
        for step in range(steps):
            observations, rewards, *_ = envs.step(actions[step % len(actions)])
            checksum = zlib.crc32(rewards, checksum)
        rate = steps * envs.num_envs / (time.perf_counter() - start)
    return VectorRun(name, rate, processes, zlib.crc32(observations, checksum))


def table(runs: list[VectorRun]) -> Iterator[str]:
    yield _ROW.format("", "steps/s", "of sync", "processes")
    for run in runs:
        ratio = run.steps_a_second / runs[0].steps_a_second
        yield _ROW.format(run.name, f"{run.steps_a_second:,.0f}", f"{ratio:.2f}x", run.processes)
