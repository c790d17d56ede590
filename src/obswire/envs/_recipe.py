"""The functions and specs that make environments, in a form that a worker can use."""

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from gymnasium.envs.registration import load_env_creator

from obswire.envs._messages import dumps

EnvFn = Callable[[], Any]


def listed(env_fns: Iterable[EnvFn]) -> list[EnvFn]:
    if not isinstance(env_fns, Iterable):
        raise TypeError(
            f"env_fns is a {type(env_fns).__name__}, and must be a list with a function for each "
            "environment, such as `[lambda: gym.make(...)] * 8`."
        )
    return list(env_fns)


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
