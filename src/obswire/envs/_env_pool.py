"""Stepping whichever environments are ready first."""

import time
from collections.abc import Container, Iterable
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from obswire.envs import _actions, native
from obswire.envs._between_steps import BetweenSteps
from obswire.envs._failures import UNMERGED, blamed, error_in, infos_from
from obswire.envs._group import CHECK_INTERVAL, WorkerGroup, deadline_after
from obswire.envs._layout import REWARDS, TERMINATED, TRUNCATED, ObservationLayout
from obswire.envs._messages import NO_ROWS, RESET_EACH, STEP_EACH, Info, Reply, dumps, portable
from obswire.envs._placement import checked_count
from obswire.envs._process import Worker
from obswire.envs._recipe import EnvFn, listed
from obswire.envs._spaces import Spaces
from obswire.envs._turns import in_turn
from obswire.envs._vector_env import Step, seeds_for


class _Gathering:
    """The results that the next `recv` returns, in the order in which they came."""

    _add_info = VectorEnv._add_info

    def __init__(self, like: tuple[Any, ...]) -> None:
        self.columns, self.num_envs = native.empty_like(like), len(like[REWARDS])
        self.envs: list[int] = []
        self.infos: list[Info] = []
        self._merged: dict[str, Any] | None = None

    def add(
        self, env: int, columns: tuple[Any, ...], pickled_infos: bytes | None, failure: bytes | None
    ) -> None:
        if failure is not None:
            raise error_in(failure)
        width, position = len(columns[REWARDS]), len(self.envs)
        native.place(self.columns, position * width, columns)
        if pickled_infos is not None:
            shift = (position - env) * width
            infos = infos_from(range(env, env + 1), pickled_infos)
            self.infos += [(row + shift, info, final) for row, info, final in infos]
        self.envs.append(env)

    def merged_infos(self) -> dict[str, Any]:
        """If some cannot be merged, this raises once. After that they are under "unmerged"."""
        if self._merged is not None:
            return self._merged
        errors: dict[int, Exception] = {}
        infos = native.merge_infos(self.infos, self.num_envs, self._add_info, errors.__setitem__)
        infos["env_id"] = np.array(self.envs, np.int32).repeat(self.num_envs // len(self.envs))
        infos["_env_id"] = np.ones(self.num_envs, bool)
        if errors:
            self._merged = infos | self._unmerged(errors)
            row, error = next(iter(errors.items()))
            env = int(infos["env_id"][row])
            advice = ' The next `recv` gives this batch, with that info in `info["unmerged"]`.'
            raise blamed(error, range(env, env + 1), UNMERGED + advice)
        return infos

    def _unmerged(self, rows: Container[int]) -> dict[str, Any]:
        column, mask = np.full(self.num_envs, None), np.zeros(self.num_envs, bool)
        for row, info, final in self.infos:
            if row in rows:
                ending = {} if final is None else {"final_obs": final[0], "final_info": final[1]}
                column[row], mask[row] = ending | info, True
        return {"unmerged": column, "_unmerged": mask}


class RayEnvPool(BetweenSteps):
    """Gives the results of the first `batch_size` environments that are ready, as EnvPool does.

    So nobody waits for a slow step, and the others go on while the caller picks actions. Each
    environment's own stream is the one that it would have alone. The keywords are those of
    `RayVectorEnv`, but autoreset cannot be disabled.

    Example:
        >>> pool = RayEnvPool([make_env] * 64, batch_size=16)
        >>> pool.async_reset(seed=0)
        >>> while training:
        ...     obs, reward, terminated, truncated, info = pool.recv()
        ...     pool.send(policy(obs), info["env_id"])
    """

    __module__ = "obswire.envs"

    def __init__(
        self,
        env_fns: Iterable[EnvFn],
        batch_size: int,
        *,
        autoreset_mode: str | AutoresetMode = AutoresetMode.NEXT_STEP,
        num_workers: int | None = None,
        actor_options: dict[str, Any] | None = None,
        restart: bool = False,
    ) -> None:
        env_fns, mode = listed(env_fns), AutoresetMode(autoreset_mode)
        self.num_envs, self.batch_size = len(env_fns), checked_count("batch_size", batch_size)
        if self.batch_size > self.num_envs:
            raise ValueError(f"batch_size={batch_size} is over the {self.num_envs} environments.")
        if mode is AutoresetMode.DISABLED:
            raise ValueError("A pool cannot reset single environments, so it needs autoreset.")
        self._group = group = WorkerGroup(
            self, env_fns, num_workers=num_workers, actor_options=actor_options, restart=restart
        )
        with group.closing_on_error():
            spaces, rows = Spaces(group), self.batch_size * group.width
            spaces.check_observations()
            spaces.check_actions()
            self.num_workers = len(group.workers)
            self.metadata = group.descriptions[0].metadata | {"autoreset_mode": mode}
            self.single_observation_space = spaces.observation
            self.single_action_space = spaces.action
            self.observation_space = batch_space(spaces.observation, rows)
            self.action_space = batch_space(spaces.action, rows)
            self._layout = ObservationLayout(spaces.observation, has_agents=group.has_agents)
            self._like = self._layout.zeros(rows)
            self._gathering = _Gathering(self._like)
            # The environments whose results are to come: the keywords of a reset, or else None.
            self._running: dict[int, bytes | None] = {}
            # The results that have come during a `call`: their columns, infos and Failure.
            self._early: dict[int, tuple[Any, bytes | None, bytes | None]] = {}
            self._first_serial = 0  # of the newest `async_reset`; earlier replies are void
            self._next_check = 0.0
            group.serve(self._layout, mode, in_lockstep=False)
            self._between_steps().wait_until_served()

    @in_turn
    def async_reset(self, seed: Any = None, options: dict[str, Any] | None = None) -> None:
        """Begin to reset every environment. Results that were not yet received are dropped."""
        self._require_open()
        if len(seeds := seeds_for(seed, self.num_envs)) != self.num_envs:
            raise ValueError(f"There are {len(seeds)} seeds for {self.num_envs} environments.")
        self._running = {
            env: dumps({"seed": each, "options": options}) for env, each in enumerate(seeds)
        }
        self._early.clear()
        self._gathering, self._first_serial = _Gathering(self._like), self._group.serial + 1
        for worker in self._group.workers:
            self._resend(worker)
        self._group.links.flush()

    @in_turn
    def recv(self, timeout: float | None = None) -> Step:
        """The next `batch_size` results, whose environments are named in `info["env_id"]`.

        After a `TimeoutError` or an environment's exception, the others' results are still to come.
        """
        self._require_open()
        group, gathering, deadline = self._group, self._gathering, deadline_after(timeout)
        if (
            coming := len(self._running) + len(self._early) + len(gathering.envs)
        ) < self.batch_size:
            raise RuntimeError(
                f"`recv` needs {self.batch_size} results, and only {coming} are to come. First "
                "`send` actions for the environments that were received, or call `async_reset`."
            )
        self._gather(deadline)
        merged = gathering.merged_infos()
        group.turns.undo = lambda: setattr(self, "_gathering", gathering)
        self._gathering, columns = _Gathering(self._like), gathering.columns
        outcomes = columns[REWARDS], columns[TERMINATED], columns[TRUNCATED]
        return self._layout.observations(columns), *outcomes, merged

    @in_turn
    def send(self, actions: Any, env_id: Any) -> None:
        """Begin a step of these environments, each of which must have been received."""
        self._require_open()
        group, width, envs = self._group, self._group.width, self._idle_envs(env_id)
        batch = _actions.checked(self.action_space, actions, len(envs) * width)
        positions: dict[Worker, list[int]] = {}
        for position, env in enumerate(envs):
            positions.setdefault(group.worker_of[env], []).append(position)
        shares = []
        for worker, own in positions.items():  # whatever can fail, before any worker steps
            rows = [position * width + row for position in own for row in range(width)]
            share = portable(_actions.select(batch, rows))
            shares.append((worker, [envs[position] for position in own], share))
        for each in shares:
            self._step(*each)
        group.steps += len(envs)
        group.links.flush()

    @in_turn
    def step(self, actions: Any, env_id: Any) -> Step:
        """`send`, and then `recv`."""
        self.send(actions, env_id)
        return self.recv()

    def _is_result(self, reply: Reply) -> bool:
        """Whether a reply is for `recv`. Its environment then counts as running no longer."""
        if reply[1] < self._first_serial or reply[2] == NO_ROWS:
            return False
        del self._running[reply[2]]
        return True

    def _keep_for_later(self, worker: Worker, reply: Reply) -> None:
        if self._is_result(reply):
            self._early[reply[2]] = native.snapshot(reply[3]), reply[4], reply[5]

    def _gather(self, deadline: float) -> None:
        group, gathering, early = self._group, self._gathering, self._early
        while early and len(gathering.envs) < self.batch_size:
            env = next(iter(early))
            gathering.add(env, *early.pop(env))
        if time.monotonic() > self._next_check:  # the living may never let a wait run out
            group.check(group.workers, self._resend)
            self._next_check = deadline_after(CHECK_INTERVAL)
        for until in group.waits(deadline, self._late, self._resend):
            while len(gathering.envs) < self.batch_size and (received := group.receive(until)):
                if self._is_result(reply := received[1]):
                    gathering.add(*reply[2:6])
                group.turns.allow_interrupt()
            if len(gathering.envs) == self.batch_size:
                return

    def _idle_envs(self, env_id: Any) -> list[int]:
        ids, width = np.asarray(env_id), self._group.width
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise ValueError(f'env_id={env_id!r} must be integers, as in `info["env_id"]`.')
        if not self._first_serial:
            raise RuntimeError("Call `async_reset` and `recv` before `send`.")
        if width > 1 and not np.array_equal(ids, ids[::width].repeat(width)):
            raise ValueError(f"env_id must name each environment {width} times in a row.")
        envs: list[int] = ids[::width].tolist()
        named = set(self._gathering.envs)
        for env in envs:
            if not 0 <= env < self.num_envs:
                raise ValueError(f"There is no environment {env} among {self.num_envs}.")
            if env in named or env in self._running or env in self._early:
                raise ValueError(
                    f"Environment {env} cannot take an action before its last result is received. "
                    "No environment was stepped."
                )
            named.add(env)
        return envs

    def _step(self, worker: Worker, envs: list[int], actions: Any) -> None:
        indices = np.array(envs) - worker.envs.start
        self._command(worker, STEP_EACH, (indices, actions), len(envs))
        self._running.update(dict.fromkeys(envs))

    def _resend(self, worker: Worker) -> None:
        """Ask a worker for all the results that are to come from it."""
        running = {env: self._running[env] for env in worker.envs if env in self._running}
        if resets := [(env - worker.envs.start, how, False) for env, how in running.items() if how]:
            self._command(worker, RESET_EACH, resets, len(resets))
        if steps := [env for env, how in running.items() if not how]:
            # Only a replacement is asked for steps, and it ends their episodes without an action.
            self._step(worker, steps, [None] * len(steps) * self._group.width)
