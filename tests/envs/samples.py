"""Environments for the tests, and a strict comparison of what they give."""

import copy
import os
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

MODES = list(AutoresetMode)


def assert_same(ours, theirs, path="result"):
    """The same types, keys in the same order, dtypes, shapes and bits."""
    assert type(ours) is type(theirs), path
    if isinstance(ours, dict):
        assert list(ours) == list(theirs), path
        for key in ours:
            assert_same(ours[key], theirs[key], f"{path}[{key!r}]")
    elif isinstance(ours, np.ndarray | np.generic) and ours.dtype != object:
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), path
        assert ours.tobytes() == theirs.tobytes(), f"{path}: {ours} != {theirs}"
        assert ours.flags.writeable == theirs.flags.writeable, path
    elif isinstance(ours, list | tuple | np.ndarray):
        assert len(ours) == len(theirs), path
        for index, (one, other) in enumerate(zip(ours, theirs, strict=True)):
            assert_same(one, other, f"{path}[{index}]")
    else:
        assert ours == theirs, path


class Words(spaces.Space):
    """A space that Gymnasium knows nothing of."""

    def sample(self, mask=None, probability=None):
        return ["left", "right"][: self.np_random.integers(3)]

    def contains(self, value):
        return isinstance(value, list)

    def __eq__(self, other):
        return isinstance(other, Words)


INFO_VALUES = [
    lambda random: int(random.integers(100)),
    lambda random: random.normal() * 50,
    lambda random: bool(random.integers(2)),
    lambda random: np.float32(random.normal()),
    lambda random: np.int16(random.integers(100)),
]
OTHER_INFO_VALUES = {
    "flag": lambda random: random.random(1)[0] > 0.5,
    "array": lambda random: random.random((2, 2)).astype(random.choice(["f4", "f8"])),
    "text": lambda random: "x" * random.integers(5),
    "list": lambda random: [None, random.random(2)],
    "nested": lambda random: {random.choice(["a", "b"]).item(): random.random(), "empty": {}},
}
REWARD_TYPES = [float, int, np.float32, np.float64, np.array]


class Random(gym.Env):
    """Observes samples of a space, and tells in its infos exactly what it was given."""

    def __init__(self, observation_space, action_space, info_chance=0.5):
        self.observation_space = copy.deepcopy(observation_space)
        self.action_space, self._info_chance = copy.deepcopy(action_space), info_chance

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self._observe(), self._info(f"{seed!r} {options!r}")

    def step(self, action):
        random = self.np_random
        reward = REWARD_TYPES[random.integers(len(REWARD_TYPES))](random.normal() * 9)
        terminated, truncated = random.random(2) < 0.2
        ends = (terminated, truncated) if random.integers(2) else (bool(terminated), int(truncated))
        return self._observe(), reward, *ends, self._info(repr(action))

    def _observe(self):
        observation, form = self.observation_space.sample(), self.np_random.integers(4)
        if isinstance(observation, np.ndarray) and observation.dtype.kind == "f":
            return [observation, observation.astype("f8"), observation.T.copy().T][form % 3]
        return int(observation) if isinstance(observation, np.int64) and form else observation

    def _info(self, given):
        random, info = self.np_random, {}
        if random.random() < self._info_chance:
            info["given"] = given
            for key in random.permutation(["one", "two"])[: random.integers(3)].tolist():
                info[key] = INFO_VALUES[random.integers(len(INFO_VALUES))](random)
            info |= {k: make(random) for k, make in OTHER_INFO_VALUES.items() if random.integers(2)}
        return info


class Counter(gym.Env):
    """Observes its steps in one array, which it changes in place. So it does with its info."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 1}  # noqa: RUF012
    observation_space = spaces.Box(0, np.inf, (1,), np.float32)
    action_space = spaces.Box(-np.inf, np.inf, (1,), np.float32)
    render_mode = "rgb_array"

    def __init__(self, length=3, log=None):
        self.length, self.log, self.gravity = length, log, 0
        self.count = np.zeros(1, np.float32)
        self.info = {"count": self.count}
        self.on_step = self.on_close = None

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count[:] = 0
        return self.count, self.info

    def step(self, action):
        self.count += 1
        action *= 2
        results = self.count, float(action[0]), bool(self.count[0] >= self.length), False, self.info
        return (self.on_step and self.on_step(results)) or results

    def render(self):
        return np.full((2, 2, 3), self.count[0], np.uint8)

    def pid(self):
        return os.getpid()

    def run(self, function):
        return function(self)

    def close(self):
        if self.log is not None:
            with Path(self.log, str(os.getpid())).open("a") as file:
                file.write("closed\n")
        if self.on_close:
            self.on_close()


class Unloadable:
    """Its pickle cannot be loaded, as if the caller lacked its module."""

    def __reduce__(self):
        return divmod, (1, 0)

    def __deepcopy__(self, memo):
        return self


def ones(count):
    return np.ones((count, 1), np.float32)


def closes_in(log):
    return sum(path.read_text().count("closed") for path in Path(log).iterdir())


def hang(*_):
    time.sleep(1000)


def wait_for(path):
    """An `on_step` that holds the step until this file exists."""

    def wait(_):
        while not path.exists():
            time.sleep(0.005)

    return wait
