"""Stepping and resetting a worker's environments, into its table."""

from collections.abc import Callable, Iterable
from typing import Any

import gymnasium
from gymnasium.vector import AutoresetMode

from obswire.envs._layout import PLAYING, ObservationLayout
from obswire.envs.native import StepResults, snapshot

OnError = Callable[[int, Exception], None]
RESTARTED = {"worker_restarted": True}


def is_parallel_env(env: Any) -> bool:
    """Whether it is PettingZoo's. That package is not imported for the sake of asking."""
    return not isinstance(env, gymnasium.Env) and hasattr(env, "possible_agents")


class _Replacement:
    """An environment that takes a lost one's place, until its first episode has begun."""

    def __init__(self, env: Any, needs_reset_for_calls: bool) -> None:
        self.env, self._needs_reset_for_calls = env, needs_reset_for_calls
        self._early_reset: tuple[Any, Any] | None = None

    def prepare_for_call(self) -> None:
        """To the caller it has been reset, so methods such as `render` must work."""
        if self._needs_reset_for_calls and self._early_reset is None:
            self._early_reset = self.env.reset()

    def begin(self, keywords: dict[str, Any]) -> tuple[Any, Any]:
        """Only an autoreset has no keywords. It need not repeat a reset that was made early."""
        if self._early_reset is None or keywords:
            return self.env.reset(**keywords)  # type: ignore[no-any-return]
        return self._early_reset


class Stepper:
    """For Gymnasium's environments, which have a row each."""

    def __init__(
        self, envs: list[Any], table: StepResults, layout: ObservationLayout, mode: AutoresetMode
    ) -> None:
        self._envs, self._table, self._layout = list(envs), table, layout
        self._next_step = mode is AutoresetMode.NEXT_STEP
        self._same_step = mode is AutoresetMode.SAME_STEP
        self._replacements: dict[int, _Replacement] = {}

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

    def resume(self, has_results: bool) -> None:
        """Take over from a dead worker, whose last results are in the table if it had any.

        An episode that those results have ended is not truncated again.
        """
        for index, env in enumerate(self._envs):
            self._replacements[index] = _Replacement(env, has_results)
            self._take_over(index)

    def prepare_for_call(self, index: int) -> None:
        if index in self._replacements:
            self._replacements[index].prepare_for_call()

    def _take_over(self, index: int) -> None:
        def begin(keywords: dict[str, Any]) -> tuple[Any, Any]:
            first = self._replacements[index].begin(keywords)
            self._envs[index] = self._replacements.pop(index).env
            return first

        last = self._layout.observation(self._table.columns, index)
        self._envs[index] = _LostEpisode(last, begin, self._same_step)


class _LostEpisode:
    """Is stepped in place of a replacement, to end the episode that was lost."""

    def __init__(self, observation: Any, begin: Callable[..., Any], same_step: bool) -> None:
        self._observation, self._begin, self._same_step = observation, begin, same_step
        self._reset_info = RESTARTED

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if not self._same_step:  # in that mode, the caller gets this step's info from the reset
            self._reset_info = {}
        return self._observation, 0.0, False, True, RESTARTED

    def reset(self, **keywords: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = self._begin(keywords)
        return observation, {**info, **self._reset_info}


class ParallelStepper(Stepper):
    """For PettingZoo's parallel environments, which have a row for each possible agent.

    An agent plays while it is in `agents` and has not ended. Some games leave one there that has
    ended, or go on reporting its end. A game is over when nobody plays.
    """

    def __init__(
        self, envs: list[Any], table: StepResults, layout: ObservationLayout, mode: AutoresetMode
    ) -> None:
        super().__init__(envs, table, layout, mode)
        self._width = len(envs[0].possible_agents)
        self._playing = table.columns[PLAYING].reshape(len(envs), self._width)
        self._is_over = [False] * len(envs)
        self._ended: list[set[Any]] = [set() for _ in envs]
        self._untold: set[int] = set()  # replacements whose reset must tell of the restart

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
        play = self._truncate_lost if index in self._replacements else self._play
        present, (observations, rewards, terminated, truncated, infos) = play(index, actions)
        self._is_over[index] = not self._playing[index].any()
        infos, finals = self._agents_infos(index, infos), {}
        for row, agent in self._rows(index):
            ends = [agent in present and each.get(agent, False) for each in (terminated, truncated)]
            self._table.write_outcome(row, rewards.get(agent, 0.0), *ends)
            if self._same_step and agent in present and (any(ends) or self._is_over[index]):
                finals[agent] = snapshot(observations.get(agent)), snapshot(infos[agent])
        observations = {agent: observations[agent] for agent in present if agent in observations}
        if self._same_step and self._is_over[index]:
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

    def _take_over(self, index: int) -> None:
        self._is_over[index] = not (self._same_step or self._playing[index].any())
        self._untold.add(index)

    def _play(self, index: int, actions: list[Any]) -> tuple[set[Any], Any]:
        """The agents that count in this step, and its results."""
        env, ended = self._envs[index], self._ended[index]
        given = dict(zip(env.possible_agents, actions, strict=True))
        results = env.step({agent: given[agent] for agent in env.agents})
        observations, rewards, terminated, truncated, _ = results
        ending = {agent for agent in given if terminated.get(agent) or truncated.get(agent)}
        ended -= {agent for agent in env.agents if agent in observations} - ending  # they are back
        present = {*observations, *rewards, *ending} - ended
        ended |= ending
        self._note_players(index)
        return present, results

    def _truncate_lost(self, index: int, actions: list[Any]) -> tuple[set[Any], Any]:
        columns, playing = self._table.columns, self._table.columns[PLAYING]
        rows = {agent: row for row, agent in self._rows(index) if playing[row]}
        last = {agent: self._layout.observation(columns, row) for agent, row in rows.items()}
        self._playing[index] = False
        if not self._same_step:  # in that mode, the caller gets this step's info from the reset
            self._untold.remove(index)
        return set(last), (last, {}, {}, dict.fromkeys(last, True), dict.fromkeys(last, RESTARTED))

    def _begin(self, index: int, keywords: dict[str, Any]) -> tuple[Any, Any]:
        if index in self._replacements:
            observations, infos = self._replacements[index].begin(keywords)
            del self._replacements[index]
        else:
            observations, infos = self._envs[index].reset(**keywords)
        if index in self._untold:
            self._untold.remove(index)
            infos = {**infos, **RESTARTED}
        self._is_over[index], self._ended[index] = False, set()
        self._note_players(index)
        return observations, self._agents_infos(index, infos)

    def _note_players(self, index: int) -> None:
        env = self._envs[index]
        players = set(env.agents) - self._ended[index]
        self._playing[index] = [agent in players for agent in env.possible_agents]

    def _agents_infos(self, index: int, infos: Any) -> dict[Any, dict[Any, Any]]:
        """An info for each possible agent. Entries that are no agent's go to them all."""
        agents = dict.fromkeys(self._envs[index].possible_agents)
        shared = {key: value for key, value in infos.items() if key not in agents}
        return {agent: {**shared, **infos.get(agent, {})} for agent in agents}

    def _write(self, index: int, observations: Any, infos: Any, alive: Any, finals: Any) -> None:
        for row, agent in self._rows(index):
            if agent in observations:
                self._table.write_observation(row, observations[agent])
            else:
                self._layout.clear(self._table.columns, row)
            info = {**infos[agent], "alive": agent in alive}
            self._table.write_info(row, info, finals.get(agent))

    def _write_presence(self, index: int) -> None:
        for row, _ in self._rows(index):
            self._table.write_info(row, {"alive": bool(self._table.columns[PLAYING][row])}, None)
