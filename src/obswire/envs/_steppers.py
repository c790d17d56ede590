"""Stepping and resetting a worker's environments, into its table."""

from collections.abc import Callable, Iterable
from typing import Any

import gymnasium
from gymnasium.vector import AutoresetMode

from obswire.envs._layout import Layout
from obswire.envs.native import Table, snapshot

OnError = Callable[[int, Exception], None]
_RESTARTED = {"worker_restarted": True}


def is_parallel_env(env: Any) -> bool:
    """Whether it is PettingZoo's. That package is not imported for the sake of asking."""
    return not isinstance(env, gymnasium.Env) and hasattr(env, "possible_agents")


class Stepper:
    """For Gymnasium's environments, which have a row each."""

    def __init__(self, envs: list[Any], table: Table, layout: Layout, mode: AutoresetMode) -> None:
        self._envs, self._table, self._layout = list(envs), table, layout
        self._next_step = mode is AutoresetMode.NEXT_STEP
        self._same_step = mode is AutoresetMode.SAME_STEP

    def step_all(self, actions: Iterable[Any], on_error: OnError) -> None:
        self._table.step_all(self._envs, actions, self._next_step, self._same_step, on_error)

    def step(self, index: int, actions: list[Any]) -> None:
        """Step one environment, with an action for each of its rows."""
        self._table.step(index, self._envs[index], actions[0], self._next_step, self._same_step)

    def reset(self, index: int, keywords: dict[str, Any], only_if_over: bool) -> None:
        observation, info = self._envs[index].reset(**keywords)
        self._table.write_outcome(index, 0.0, False, False)
        self._table.write_observation(index, observation)
        self._table.write_info(index, info, None)

    def resume(self) -> None:
        """Take over from a dead worker, whose last observations are in the table."""
        for index in range(len(self._envs)):
            self._table.write_outcome(index, 0.0, False, False)
            last = self._layout.observation(self._table.columns, index)
            self._envs[index] = _LostEpisode(self._envs, index, last, self._same_step)


class _LostEpisode:
    """Stands in for a new environment until its first reset, to end the episode that was lost."""

    def __init__(self, envs: list[Any], index: int, observation: Any, same_step: bool) -> None:
        self._envs, self._index, self._env = envs, index, envs[index]
        self._observation, self._same_step = observation, same_step
        self._reset_info = _RESTARTED

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if not self._same_step:  # in that mode, the caller gets this step's info from the reset
            self._reset_info = {}
        return self._observation, 0.0, False, True, _RESTARTED

    def reset(self, **keywords: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = self._env.reset(**keywords)
        self._envs[self._index] = self._env
        return observation, {**info, **self._reset_info}


class ParallelStepper(Stepper):
    """For PettingZoo's parallel environments, which have a row for each possible agent."""

    def __init__(self, envs: list[Any], table: Table, layout: Layout, mode: AutoresetMode) -> None:
        super().__init__(envs, table, layout, mode)
        self._width = len(envs[0].possible_agents)
        self._is_over = [False] * len(envs)
        self._lost: set[int] = set()

    def _rows(self, index: int) -> Iterable[tuple[int, Any]]:
        return enumerate(self._envs[index].possible_agents, index * self._width)

    def step_all(self, actions: Iterable[Any], on_error: OnError) -> None:
        listed, width = list(actions), self._width
        for index in range(len(self._envs)):
            try:
                self.step(index, listed[index * width : (index + 1) * width])
            except Exception as error:
                on_error(index, error)

    def step(self, index: int, actions: list[Any]) -> None:
        if self._is_over[index]:
            if not self._next_step:
                raise AssertionError("No agent is left and autoreset is disabled, so reset it.")
            return self.reset(index, {}, False)
        observations, rewards, terminated, truncated, infos = self._play(index, actions)
        present = {*observations, *rewards}
        for row, agent in self._rows(index):
            ends = terminated.get(agent, False), truncated.get(agent, False)
            self._table.write_outcome(row, rewards.get(agent, 0.0), *ends)
        finals = {}
        if self._same_step and self._is_over[index]:
            for agent in present:
                finals[agent] = snapshot(observations.get(agent)), snapshot(infos.get(agent, {}))
            observations, infos = self._begin(index, {})
            present |= set(observations)
        return self._write(index, observations, infos, present, finals)

    def reset(self, index: int, keywords: dict[str, Any], only_if_over: bool) -> None:
        if only_if_over and not self._is_over[index]:
            return self._write_presence(index)
        observations, infos = self._begin(index, keywords)
        for row, _ in self._rows(index):
            self._table.write_outcome(row, 0.0, False, False)
        return self._write(index, observations, infos, set(observations), {})

    def resume(self) -> None:
        self._lost = set(range(len(self._envs)))

    def _play(self, index: int, actions: list[Any]) -> Any:
        env, columns = self._envs[index], self._table.columns
        if index in self._lost:
            self._is_over[index] = True
            last = {name: self._layout.observation(columns, row) for row, name in self._rows(index)}
            return last, {}, {}, dict.fromkeys(last, True), dict.fromkeys(last, _RESTARTED)
        given = dict(zip(env.possible_agents, actions, strict=True))
        results = env.step({agent: given[agent] for agent in env.agents})
        self._is_over[index] = not env.agents
        return results

    def _begin(self, index: int, keywords: dict[str, Any]) -> tuple[Any, Any]:
        observations, infos = self._envs[index].reset(**keywords)
        if index in self._lost and (self._same_step or not self._is_over[index]):
            infos = {agent: {**infos.get(agent, {}), **_RESTARTED} for agent in observations}
        self._lost.discard(index)
        self._is_over[index] = False
        return observations, infos

    def _write(self, index: int, observations: Any, infos: Any, alive: Any, finals: Any) -> None:
        for row, agent in self._rows(index):
            if agent in observations:
                self._table.write_observation(row, observations[agent])
            else:
                self._layout.clear(self._table.columns, row)
            info = {**infos.get(agent, {}), "alive": agent in alive}
            self._table.write_info(row, info, finals.get(agent))

    def _write_presence(self, index: int) -> None:
        playing = () if index in self._lost else self._envs[index].agents
        for row, agent in self._rows(index):
            self._table.write_info(row, {"alive": agent in playing}, None)
