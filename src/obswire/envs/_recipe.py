"""What a worker needs to make environments as a fork of the caller would."""

import contextlib
import copy
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium
from gymnasium.envs.registration import load_env_creator

from obswire._ray import unpickling
from obswire.envs._messages import dumps

EnvFn = Callable[[], Any]


def pickled_env_fns(env_fns: Sequence[EnvFn]) -> list[bytes]:
    """Each is pickled apart, so that environments in one worker share nothing that it holds."""
    pickles: dict[int, bytes] = {}
    for index, env_fn in enumerate(env_fns):
        if not callable(env_fn):
            raise TypeError(
                f"env_fns[{index}] is a {type(env_fn).__name__}, and must be a function that makes "
                "an environment, such as `lambda: gym.make(...)`."
            )
        if id(env_fn) not in pickles:
            try:
                pickles[id(env_fn)] = dumps(env_fn)
            except Exception as error:
                raise TypeError(f"env_fns[{index}] cannot be pickled: {error}") from error
    return [pickles[id(env_fn)] for env_fn in env_fns]


def portable(spec: Any) -> Any:
    """A spec that holds its class if that is in the script, which no worker can import."""
    if isinstance(spec.entry_point, str) and spec.entry_point.startswith("__main__:"):
        spec = copy.copy(spec)
        spec.entry_point = load_env_creator(spec.entry_point)
    return spec


@dataclass(frozen=True)
class Surroundings:
    """The caller's import path, Gymnasium registry and scheduling priority."""

    path: list[str]
    specs: dict[str, bytes]
    niceness: int

    @classmethod
    def here(cls) -> "Surroundings":
        specs = {}
        for name, spec in gymnasium.registry.items():
            with contextlib.suppress(Exception):  # most are of no concern to these environments
                specs[name] = dumps(portable(spec))
        niceness = 0 if sys.platform == "win32" else os.nice(0)
        return cls([os.path.abspath(folder) for folder in sys.path], specs, niceness)

    def adopt(self) -> None:
        sys.path += [folder for folder in self.path if folder not in sys.path]
        # Importing an environment's module may register it a second time.
        warnings.filterwarnings("ignore", ".*Overriding environment .* already in registry")
        specs = {}
        for name, spec in self.specs.items():
            with contextlib.suppress(Exception):
                specs[name] = unpickling.loads(spec)
        gymnasium.registry.update(specs)
        if sys.platform != "win32":  # a waiter gives way only to a process of its own priority
            os.nice(max(self.niceness - os.nice(0), 0))
