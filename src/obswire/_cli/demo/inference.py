"""`obswire demo --service`: one policy picks all actors' actions, on obswire and on plain Ray."""

import time
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import ray
from numpy.typing import NDArray

from obswire._api.service import Service
from obswire._cli.demo.game import make_env
from obswire._errors import ObswireError

_INPUTS, _WIDTH = 256, 64  # a larger observation is thinned out to about this many inputs
_ROW = "{:<12}{:>9}{:>10}{:>13}"


class DemoPolicy:
    """A small network with random weights. They are whole numbers, so no batch rounds them."""

    def __init__(self, env_name: str) -> None:
        env = make_env(env_name)
        if not hasattr(env.action_space, "n"):
            raise ObswireError(
                f"--env {env_name} has no discrete actions, which --service needs. Choose one such "
                "as CartPole-v1 or ALE/Pong-v5."
            )
        size = int(np.prod(env.observation_space.shape))
        self._stride = -(-size // _INPUTS)
        random = np.random.default_rng(0)
        self._first = random.normal(0, 4, (-(-size // self._stride), _WIDTH)).round()
        self._second = random.normal(0, 4, (_WIDTH, env.action_space.n)).round()

    def __call__(self, observations: NDArray[Any]) -> Any:
        inputs = observations.reshape(len(observations), -1)[:, :: self._stride]
        return (np.maximum((inputs * 100.0).round() @ self._first, 0) @ self._second).argmax(1)


class Actor:
    """Plays by the actions that it is given, and keeps a checksum of them."""

    def __init__(self, env: str, seed: int) -> None:
        self._env, self._seed = make_env(env), seed

    def restart(self, service: Service | None = None) -> Any:
        if service is not None:  # joining it, like starting, is done before the clock runs
            service.submit(None)
        self._obs, self._actions = self._env.reset(seed=self._seed)[0], bytearray()
        return self._obs

    def step(self, action: int) -> Any:
        self._actions.append(action % 256)
        self._obs, _, terminated, truncated, _ = self._env.step(action)
        if terminated or truncated:
            self._obs = self._env.reset()[0]
        return self._obs

    def play(self, service: Service, steps: int) -> None:
        for _ in range(steps):
            self.step(int(service.call(self._obs)))

    def checksum(self) -> int:
        return zlib.crc32(self._actions)


@dataclass(frozen=True)
class InferenceRun:
    name: str
    steps_per_second: float
    mean_batch: float
    checksums: list[int]


def compare(env: str, policy: DemoPolicy, count: int, steps: int) -> list[InferenceRun]:
    """Have each of `count` actors take `steps` steps, in both ways. Ray must be running."""
    remote: Any = ray.remote(Actor)
    actors = [remote.remote(env, seed) for seed in range(count)]

    def measure(name: str, play: Callable[[], int]) -> InferenceRun:
        start = time.perf_counter()
        batches = play()
        rate = count * steps / (time.perf_counter() - start)
        checksums = ray.get([actor.checksum.remote() for actor in actors])
        return InferenceRun(name, rate, count * steps / batches, checksums)

    def on_obswire() -> int:
        service.close_after([actor.play.remote(service, steps) for actor in actors])
        batches = 0
        for requests in service.requests(count, wait=0.001):
            requests.reply(policy(requests.value))
            batches += 1
        return batches

    def on_plain_ray() -> int:
        observations = first_observations
        for _ in range(steps):
            actions = zip(actors, policy(np.stack(observations)).tolist(), strict=True)
            observations = ray.get([actor.step.remote(action) for actor, action in actions])
        return steps

    first_observations = ray.get([actor.restart.remote() for actor in actors])
    plain = measure("plain Ray", on_plain_ray)
    with Service() as service:
        ray.get([actor.restart.remote(service) for actor in actors])
        return [measure("obswire", on_obswire), plain]


def table(runs: list[InferenceRun]) -> Iterator[str]:
    yield _ROW.format("", "steps/s", "speed-up", "mean batch")
    for run in runs:
        speed_up = run.steps_per_second / runs[-1].steps_per_second
        yield _ROW.format(
            run.name, f"{run.steps_per_second:,.0f}", f"{speed_up:.1f}x", f"{run.mean_batch:.1f}"
        )
