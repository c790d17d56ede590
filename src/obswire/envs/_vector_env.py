"""Gymnasium's vector environment."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn, Self

import numpy as np
from gymnasium import logger
from gymnasium.vector import AsyncVectorEnv, AutoresetMode
from gymnasium.vector.async_vector_env import AsyncState
from gymnasium.vector.utils import batch_space

from obswire.envs import _actions, _calls, native
from obswire.envs._failures import UNMERGED, blamed
from obswire.envs._group import WorkerGroup
from obswire.envs._layout import REWARDS, TERMINATED, TRUNCATED, ObservationLayout
from obswire.envs._lockstep import Lockstep
from obswire.envs._placement import checked_count
from obswire.envs._recipe import EnvFn, listed
from obswire.envs._spaces import Spaces, check_observation_mode
from obswire.envs._stats import EnvStats
from obswire.envs._turns import in_turn

Step = tuple[Any, Any, Any, Any, dict[str, Any]]
_IDLE, _STEPPING = AsyncState.DEFAULT, AsyncState.WAITING_STEP


def seeds_for(seed: Any, count: int) -> list[Any]:
    """What `reset(seed=)` gives each environment. The length of a list is not checked."""
    if seed is None:
        return [None] * count
    seeds = range(seed, seed + count) if isinstance(seed, int | np.integer) else seed
    return [int(each) if isinstance(each, np.integer) else each for each in seeds]


class RayVectorEnv(AsyncVectorEnv):  # type: ignore[misc]
    """Steps environments in Ray actors, with the results of `SyncVectorEnv`, bit for bit.

    It has the arguments and methods of `AsyncVectorEnv`. `shared_memory`, `context`, `daemon` and
    `copy` have no effect: results are writable, and no later call changes them. It starts Ray if
    need be. A PettingZoo `ParallelEnv` takes a row for each of its possible agents.

    Example:
        >>> envs = RayVectorEnv([lambda: gym.make("CartPole-v1")] * 64)
        >>> obs, info = envs.reset(seed=0)
        >>> obs, reward, terminated, truncated, info = envs.step(envs.action_space.sample())
        >>> envs.close()

    Args:
        num_workers: The actors that share the environments. By default, one for each free CPU of
            this node. There is never more than one for each environment, or than `max_concurrency`.
        actor_options: Ray's options for each worker: resources, `runtime_env`, placement.
        restart: Replace a dead worker, rather than raise `WorkerDied`. Its environments report
            `truncated` and `info["worker_restarted"]`, and begin new episodes.
    """

    __module__ = "obswire.envs"

    def __init__(
        self,
        env_fns: Iterable[EnvFn],
        shared_memory: bool = True,
        copy: bool = True,
        context: str | None = None,
        daemon: bool = True,
        worker: None = None,
        observation_mode: Any = "same",
        autoreset_mode: str | AutoresetMode = AutoresetMode.NEXT_STEP,
        max_concurrency: int | None = None,
        *,
        num_workers: int | None = None,
        actor_options: dict[str, Any] | None = None,
        restart: bool = False,
    ) -> None:
        if worker is not None:
            raise ValueError(
                "A custom `worker` speaks over AsyncVectorEnv's pipes, and there are none here. "
                "Put its logic in a wrapper, or choose an `autoreset_mode`."
            )
        check_observation_mode(observation_mode)
        if max_concurrency is not None:
            checked_count("max_concurrency", max_concurrency)
        self.env_fns = env_fns if isinstance(env_fns, Sequence) else listed(env_fns)
        self.shared_memory, self.copy, self.context = shared_memory, copy, context
        self.daemon, self.worker, self.max_concurrency = daemon, worker, max_concurrency
        self.observation_mode, self.autoreset_mode = observation_mode, AutoresetMode(autoreset_mode)
        self._state, self.closed = _IDLE, False
        self._group = group = WorkerGroup(
            self,
            self.env_fns,
            num_workers=num_workers,
            actor_options=actor_options,
            restart=restart,
            most_workers=max_concurrency,
        )
        with group.closing_on_error():
            self.num_envs, self.num_workers = group.size * group.width, len(group.workers)
            self.processes = list(group.worker_of)
            self.metadata = group.descriptions[0].metadata | {"autoreset_mode": self.autoreset_mode}
            self.render_mode = group.descriptions[0].render_mode
            spaces = Spaces(group)
            self.observation_space = spaces.batch_observations(observation_mode)
            spaces.check_actions()
            self.single_observation_space = spaces.observation
            self.single_action_space = spaces.action
            self.action_space = batch_space(spaces.action, self.num_envs)
            self._layout = ObservationLayout(spaces.observation, has_agents=group.has_agents)
            self._lockstep = Lockstep(group, self._layout)
            self.observations: Any = None  # the newest
            group.serve(self._layout, self.autoreset_mode, in_lockstep=True)
            self._lockstep.wait_until_served()

    # No other thread may come between the two halves of these.
    reset = in_turn(AsyncVectorEnv.reset)
    step = in_turn(AsyncVectorEnv.step)
    call = in_turn(AsyncVectorEnv.call)

    @in_turn
    def reset_async(self, seed: Any = None, options: dict[str, Any] | None = None) -> None:
        """Begin to reset the environments, or those that `options["reset_mask"]` selects."""
        group, seeds = self._group, seeds_for(seed, self._group.size)
        mask = np.ones(self.num_envs, bool)
        own = options
        if options is not None and "reset_mask" in options:
            own = dict(options)
            mask = own.pop("reset_mask")
        if len(seeds) != group.size and group.width > 1:
            raise ValueError(f"There are {len(seeds)} seeds for {group.size} environments.")
        is_mask = isinstance(mask, np.ndarray) and mask.shape == (self.num_envs,)
        if len(seeds) != group.size:
            self._refuse("reset_async", seeds)
        if self._is_not(_IDLE) or not (is_mask and mask.dtype == bool and mask.any()):
            self._refuse("reset_async", None, options and dict(options))
        selected = mask.reshape(group.size, group.width)
        # A game among agents goes on if only some of its rows are selected, unless it is over.
        envs = np.flatnonzero(selected.any(axis=1)).tolist()
        self._lockstep.start_reset(
            {env: {"seed": seeds[env], "options": own} for env in envs},
            only_if_over=np.flatnonzero(~selected.all(axis=1)).tolist(),
        )
        self._await(AsyncState.WAITING_RESET)

    @in_turn
    def reset_wait(self, timeout: float | None = None) -> tuple[Any, dict[str, Any]]:
        """The observations and infos of the reset that was begun."""
        if self._is_not(AsyncState.WAITING_RESET):
            self._refuse("reset_wait")
        observations, *_, infos = self._rows(timeout)
        return observations, infos

    @in_turn
    def step_async(self, actions: Any) -> None:
        """Begin a step. The caller may then reuse `actions`."""
        if self._is_not(_IDLE):
            self._refuse("step_async", actions)
        self._lockstep.start_step(_actions.checked(self.action_space, actions, self.num_envs))
        self._await(_STEPPING)

    @in_turn
    def step_wait(self, timeout: float | None = None) -> Step:
        """The results of the step that was begun. After a timeout they are dropped."""
        if self._is_not(_STEPPING):
            self._refuse("step_wait")
        return self._rows(timeout)

    @in_turn
    def call_async(self, name: str, *args: Any, **kwargs: Any) -> None:
        """Begin to call a method of each environment, or to get an attribute."""
        if self._is_not(_IDLE):
            self._refuse("call_async", name)
        _calls.check_name(name)
        self._lockstep.start_call(range(self._group.size), _calls.call_or_get, name, args, kwargs)
        self._await(AsyncState.WAITING_CALL)

    @in_turn
    def call_wait(self, timeout: float | None = None) -> tuple[Any, ...]:
        """The results of the call that was begun, one for each environment."""
        if self._is_not(AsyncState.WAITING_CALL):
            self._refuse("call_wait")
        self._state = _IDLE
        return tuple(self._lockstep.results(timeout))

    @in_turn
    def set_attr(self, name: str, values: Any) -> None:
        """Set an attribute of each environment. A list or a tuple has a value for each."""
        size = self._group.size
        if self._is_not(_IDLE):
            self._refuse("set_attr", name, None)
        if not isinstance(values, list | tuple):
            values = [values] * size
        if len(values) != size:
            if len(values) != self.num_envs:
                self._refuse("set_attr", name, values)
            raise ValueError(f"There are {len(values)} values for {size} environments.")
        self._lockstep.set_attr(_calls.set_inner, name, dict(enumerate(values)))

    @in_turn
    def apply(self, function: Callable[..., Any], *columns: Iterable[Any]) -> list[Any]:
        """`function(env, *row)` for each environment, in its worker, as `map` would call it.

        Example:
            >>> envs.apply(lambda env, level: env.unwrapped.load(level), levels)
        """
        if self._is_not(_IDLE):
            self._refuse("call_async", "apply")
        return self._lockstep.apply(function, columns)

    def stats(self) -> EnvStats:
        """Where the time has gone. Printed, it says whether one process would be faster."""
        return self._group.stats()

    def close_extras(self, timeout: float | None = None, terminate: bool = False) -> None:
        """Close the environments. Workers are killed after `timeout`, or at once by `terminate`."""
        try:
            if self._state is not _IDLE:
                pending = self._state.value
                logger.warn(
                    f"Calling `close` while waiting for a pending call to `{pending}` to complete."
                )
        finally:
            self.closed = True
            self._group.close(0 if terminate else timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        """The group closes by itself. `AsyncVectorEnv` would kill it."""

    def _await(self, state: AsyncState) -> None:
        """After an interrupt the command still runs, but nobody will ask for its results."""
        self._state, self._group.turns.undo = state, self._stop_waiting

    def _stop_waiting(self) -> None:
        self._state = _IDLE

    def _rows(self, timeout: float | None) -> Step:
        self._state = _IDLE
        columns, infos = self._lockstep.rows(timeout)
        observations = self.observations = self._layout.observations(columns)
        merged = {}
        if infos:
            merged = native.merge_infos(infos, self.num_envs, self._add_info, self._refuse_info)
        return observations, columns[REWARDS], columns[TERMINATED], columns[TRUNCATED], merged

    def _refuse_info(self, row: int, error: Exception) -> None:
        env = row // self._group.width
        raise blamed(error, range(env, env + 1), UNMERGED)

    def _is_not(self, state: AsyncState) -> bool:
        return self._state is not state or self._group.is_closed

    def _refuse(self, method: str, *args: Any) -> NoReturn:
        """Have `AsyncVectorEnv` raise its error, whose class depends on Gymnasium's version."""
        self.closed = self._group.is_closed
        with contextlib.suppress(AttributeError):  # it has accepted them, and looks for its pipes
            getattr(super(), method)(*args)
        raise ValueError(f"`{method}` cannot take {args}.")
