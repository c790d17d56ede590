"""Stable-Baselines3's vector environment."""

import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.vec_env import VecEnv

from obswire.envs import _actions, _calls
from obswire.envs._group import WorkerGroup
from obswire.envs._layout import PLAYING, REWARDS, TERMINATED, TRUNCATED, ObservationLayout
from obswire.envs._lockstep import Lockstep
from obswire.envs._recipe import EnvFn, listed
from obswire.envs._spaces import Spaces
from obswire.envs._stats import EnvStats
from obswire.envs._turns import in_turn

Indices = int | Iterable[int] | None


class _AgentRows:
    """Fits the rows of agents to Stable-Baselines3, which has no way to skip a step of a row.

    Between two episodes an agent's row holds zeros. To the algorithms those steps are the start of
    its next episode, where they change the return of no real step.
    """

    def __init__(self, layout: ObservationLayout, first_columns: list[Any]) -> None:
        self._layout, self._playing = layout, first_columns[PLAYING]
        self._lengths = np.zeros(len(self._playing), int)

    def amend(self, columns: list[Any], dones: Any, infos: list[dict[str, Any]]) -> None:
        self._lengths += self._playing
        self._playing = columns[PLAYING]
        for row in np.flatnonzero(dones).tolist():
            infos[row] = _LastInfo(infos[row], int(self._lengths[row]))
            self._lengths[row] = 0
            if infos[row]["terminal_observation"] is None:  # the game gave it none
                del infos[row]["terminal_observation"]
            if not self._playing[row]:
                self._layout.clear(columns, row)


class _LastInfo(dict[str, Any]):
    """An agent's last info. It corrects the length that `VecMonitor` stores in its copy.

    `VecMonitor` counts every step since the row's last episode, including those that it sat out.
    """

    def __init__(self, info: dict[str, Any], length: int) -> None:
        super().__init__(info)
        self._length = length

    def copy(self) -> "_LastInfo":
        return _LastInfo(self, self._length)

    def __setitem__(self, key: str, value: Any) -> None:
        if key == "episode" and "l" in value:
            value["l"] = self._length
        super().__setitem__(key, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class RayVecEnv(VecEnv):  # type: ignore[misc]
    """Steps environments in Ray actors, with the results of `DummyVecEnv`.

    The keywords are those of `RayVectorEnv`. `SubprocVecEnv`'s `start_method` has no effect.

    Example:
        >>> envs = make_vec_env("CartPole-v1", 16, vec_env_cls=RayVecEnv)
        >>> PPO("MlpPolicy", envs).learn(100_000)
    """

    __module__ = "obswire.envs"

    def __init__(
        self,
        env_fns: Iterable[EnvFn],
        start_method: str | None = None,
        *,
        num_workers: int | None = None,
        actor_options: dict[str, Any] | None = None,
        restart: bool = False,
    ) -> None:
        self._group = group = WorkerGroup(
            self,
            listed(env_fns),
            num_workers=num_workers,
            actor_options=actor_options,
            restart=restart,
        )
        with group.closing_on_error():
            spaces = Spaces(group)
            self._layout = ObservationLayout(
                spaces.observation, has_agents=group.has_agents, lenient=True
            )
            self._lockstep = Lockstep(group, self._layout)
            self._agents: _AgentRows | None = None
            self.num_workers, self.waiting = len(group.workers), False
            group.serve(self._layout, AutoresetMode.SAME_STEP, in_lockstep=True)
            self._lockstep.wait_until_served()
            super().__init__(group.size * group.width, spaces.observation, spaces.action)
            self.metadata = group.descriptions[0].metadata

    @property
    def closed(self) -> bool:
        return self._group.is_closed

    @in_turn
    def reset(self) -> Any:
        """Reset every environment. A step that was begun is dropped."""
        keywords = {}
        for env, row in enumerate(range(0, self.num_envs, self._group.width)):
            options = {"options": self._options[row]} if self._options[row] else {}
            keywords[env] = {"seed": self._seeds[row], **options}
        self.waiting = False
        self._idle().start_reset(keywords)
        columns, infos = self._lockstep.rows(None)
        self.reset_infos: list[dict[str, Any]] = [{} for _ in range(self.num_envs)]
        for row, info, _ in infos:
            self.reset_infos[row] = info
        self._agents = _AgentRows(self._layout, columns) if self._group.has_agents else None
        self._reset_seeds()
        self._reset_options()
        return self._observations(columns)

    step = in_turn(VecEnv.step)

    @in_turn
    def step_async(self, actions: Any) -> None:
        if type(actions) is not np.ndarray:
            actions = list(actions)
        self._idle().start_step(_actions.counted(actions, self.num_envs))
        self.waiting, self._group.turns.undo = True, lambda: setattr(self, "waiting", False)

    @in_turn
    def step_wait(self) -> tuple[Any, Any, Any, list[dict[str, Any]]]:
        if not self.waiting:
            raise RuntimeError("No step has been begun. Call `step_async` first.")
        self.waiting = False
        columns, given = self._lockstep.rows(None)
        terminated, truncated = columns[TERMINATED], columns[TRUNCATED]
        cut_short = (truncated > terminated).tolist()
        infos: list[dict[str, Any]] = [{"TimeLimit.truncated": each} for each in cut_short]
        for row, info, final in given:
            if final is None:
                infos[row] = info | infos[row]
            else:
                alive = {"alive": True} if self._group.has_agents else {}
                infos[row] = {**final[1], **alive, **infos[row], "terminal_observation": final[0]}
                self.reset_infos[row] = info
        dones = terminated | truncated
        if self._agents is not None:
            self._agents.amend(columns, dones, infos)
        return self._observations(columns), columns[REWARDS].astype(np.float32), dones, infos

    def close(self) -> None:
        self.waiting = False
        self._group.close()

    def get_images(self) -> list[Any]:
        if self.render_mode != "rgb_array":
            warnings.warn(f"No images in the render mode {self.render_mode}.", stacklevel=2)
            return [None] * self.num_envs
        return self.env_method("render")

    def has_attr(self, attr_name: str) -> bool:
        return all(self._call(None, _calls.has, attr_name))

    def get_attr(self, attr_name: str, indices: Indices = None) -> list[Any]:
        return self._call(indices, _calls.get, attr_name)

    @in_turn
    def set_attr(self, attr_name: str, value: Any, indices: Indices = None) -> None:
        self._idle().set_attr(setattr, attr_name, dict.fromkeys(self._envs(indices), value))

    def env_method(
        self, method_name: str, *method_args: Any, indices: Indices = None, **method_kwargs: Any
    ) -> list[Any]:
        return self._call(indices, _calls.call, method_name, method_args, method_kwargs)

    def env_is_wrapped(self, wrapper_class: type, indices: Indices = None) -> list[bool]:
        return self._call(indices, is_wrapped, wrapper_class)

    @in_turn
    def apply(self, function: Callable[..., Any], *columns: Iterable[Any]) -> list[Any]:
        """`function(env, *row)` for each environment, in its worker, as `map` would call it."""
        return self._idle().apply(function, columns)

    def stats(self) -> EnvStats:
        """Where the time has gone. Printed, it says whether one process would be faster."""
        return self._group.stats()

    @in_turn
    def _call(self, indices: Indices, function: Callable[..., Any], *args: Any) -> list[Any]:
        envs = self._envs(indices)
        self._idle().start_call(envs, function, *args)
        results = dict(zip(sorted(set(envs)), self._lockstep.results(None), strict=True))
        return [results[env] for env in envs]

    def _envs(self, indices: Indices) -> list[int]:
        """The environment of each of these rows."""
        rows = range(self.num_envs)
        chosen = [indices] if isinstance(indices, np.integer) else self._get_indices(indices)
        return [rows[index] // self._group.width for index in chosen]

    def _idle(self) -> Lockstep:
        if self.closed:
            raise RuntimeError("This RayVecEnv has been closed.")
        if self.waiting:
            raise RuntimeError("A step has been begun. Call `step_wait` first.")
        return self._lockstep

    def _observations(self, columns: list[Any]) -> Any:
        observations = self._layout.observations(columns)
        return OrderedDict(observations) if type(observations) is dict else observations
