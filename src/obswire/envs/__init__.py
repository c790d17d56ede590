"""Vector environments and a collector, whose workers are Ray actors. They need Gymnasium.

Example:
    >>> envs = obswire.envs.make_vec("CartPole-v1", 64)
    >>> obs, info = envs.reset(seed=0)
    >>> obs, reward, terminated, truncated, info = envs.step(envs.action_space.sample())
"""

from typing import TYPE_CHECKING

from obswire.envs._collector import Collector
from obswire.envs._env_pool import RayEnvPool
from obswire.envs._failures import WorkerDied
from obswire.envs._make_vec import make_vec
from obswire.envs._rollout import Rollout
from obswire.envs._stats import EnvStats, WorkerStats
from obswire.envs._vector_env import RayVectorEnv

if TYPE_CHECKING:
    from obswire.envs._sb3 import RayVecEnv as RayVecEnv

__all__ = [
    "Collector",
    "EnvStats",
    "RayEnvPool",
    "RayVectorEnv",
    "Rollout",
    "WorkerDied",
    "WorkerStats",
    "make_vec",
]


def __getattr__(name: str) -> object:
    """`RayVecEnv` is imported on first use, since it imports Stable-Baselines3 and torch."""
    if name == "RayVecEnv":
        from obswire.envs._sb3 import RayVecEnv

        return RayVecEnv
    raise AttributeError(f"module 'obswire.envs' has no attribute {name!r}")
