"""Making a vector environment from a registered id."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, _find_spec

from obswire.envs._placement import checked_count
from obswire.envs._recipe import portable
from obswire.envs._vector_env import RayVectorEnv


def make_vec(
    id: str | EnvSpec,
    num_envs: int = 1,
    *,
    wrappers: Sequence[Callable[[Any], Any]] | None = (),
    vector_kwargs: dict[str, Any] | None = None,
    **kwargs: Any,
) -> RayVectorEnv:
    """As `gymnasium.make_vec`, with a `RayVectorEnv`.

    Example:
        >>> envs = make_vec("ale_py:ALE/Pong-v5", 8, vector_kwargs={"num_workers": 2})

    Args:
        wrappers: Applied to each environment, in this order.
        vector_kwargs: For `RayVectorEnv`.
        kwargs: For `gymnasium.make`. A `vectorization_mode` has no effect.
    """
    if not isinstance(id, str | EnvSpec):
        raise gymnasium.error.Error(f"id must be a string or an EnvSpec, not {type(id).__name__}.")
    # Private: `gymnasium.spec` knows neither "module:Name-v0" nor a name without a version.
    spec = copy.deepcopy(portable(_find_spec(id) if isinstance(id, str) else id))
    kwargs, spec.kwargs = spec.kwargs | kwargs, {}
    # The spec of a vector environment holds the arguments that made it.
    kwargs.pop("vectorization_mode", None)
    num_envs = checked_count("num_envs", kwargs.pop("num_envs", num_envs))
    wrappers = kwargs.pop("wrappers", wrappers) or ()
    vector_kwargs = kwargs.pop("vector_kwargs", vector_kwargs) or {}

    def make_env() -> Any:
        env = gymnasium.make(spec, **kwargs)
        for wrapper in wrappers:
            env = wrapper(env)
        return env

    envs = RayVectorEnv([make_env] * num_envs, **vector_kwargs)
    made_by = {"num_envs": num_envs, "wrappers": wrappers, "vector_kwargs": vector_kwargs}
    envs.spec = copy.copy(spec)
    envs.spec.kwargs = kwargs | {name: value for name, value in made_by.items() if value}
    return envs
