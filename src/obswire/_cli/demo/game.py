"""The two ends of `obswire demo`: a player that makes steps, and a learner that checks them."""

import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from obswire._api.channel import Channel
from obswire._errors import ObswireError

Step = dict[str, Any]


def make_env(name: str) -> Any:
    """A Gymnasium environment whose observations are arrays. The name may be an Atari game's."""
    import ale_py
    import gymnasium

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    try:
        env = gymnasium.make(name)
    except (gymnasium.error.Error, ImportError) as error:
        raise ObswireError(f"--env {name} could not be made: {error}") from None
    if env.observation_space.shape is None:
        raise ObswireError(
            f"--env {name} observes a {type(env.observation_space).__name__} space, and the demo "
            "checks arrays. Choose one such as ALE/Pong-v5 or CartPole-v1."
        )
    return env


class Player:
    """Plays at random. After `restart` it plays the same game again, so that runs compare."""

    def __init__(self, env: str, seed: int) -> None:
        self._env, self._seed = make_env(env), seed
        self.restart()

    def restart(self) -> None:
        self._env.action_space.seed(self._seed)
        self._see(self._env.reset(seed=self._seed)[0])

    def step(self) -> Step:
        obs, checksum = self._obs, self._checksum
        seen, reward, terminated, truncated, _ = self._env.step(self._env.action_space.sample())
        self._see(seen)
        step = {
            "obs": obs,
            "next_obs": self._obs,
            "reward": float(reward),
            "done": bool(terminated or truncated),
            "checksums": (checksum, self._checksum),
        }
        if step["done"]:
            self._see(self._env.reset()[0])
        return step

    def play(self, steps: int, channel: Channel | None = None) -> None:
        for _ in range(steps):
            step = self.step()
            if channel is not None:
                channel.send(step)

    def _see(self, obs: Any) -> None:
        self._obs = np.ascontiguousarray(obs)
        self._checksum = _checksum(self._obs)


class Learner:
    """Checks every frame as it arrives, or keeps all the steps to check them at the end."""

    def __init__(self, keep: bool, on_step: Callable[[], object]) -> None:
        self._kept: list[Step] | None = [] if keep else None
        self._on_step = on_step
        self._intact = 0

    def take(self, step: Step) -> None:
        if self._kept is None:
            self._intact += _is_intact(step)
        else:
            self._kept.append(step)
        self._on_step()

    def count_intact(self) -> int:
        return self._intact + sum(map(_is_intact, self._kept or ()))


def _is_intact(step: Step) -> bool:
    return bool(step["checksums"] == (_checksum(step["obs"]), _checksum(step["next_obs"])))


def _checksum(frame: NDArray[Any]) -> int:
    return zlib.crc32(frame.data)
