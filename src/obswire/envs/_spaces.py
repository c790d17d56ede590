"""The spaces of a group's environments, checked against each other."""

from typing import Any

from gymnasium.spaces import Space
from gymnasium.spaces.utils import is_space_dtype_shape_equiv
from gymnasium.vector.utils import batch_differing_spaces, batch_space

from obswire.envs._group import WorkerGroup


class Spaces:
    """Those of each row. Every environment must have as many rows as the first."""

    def __init__(self, group: WorkerGroup) -> None:
        self._width = group.width
        observing = [rows for each in group.descriptions for rows in each.observation_spaces]
        acting = [rows for each in group.descriptions for rows in each.action_spaces]
        for env, rows in enumerate(observing):
            if len(rows) != self._width or not rows:
                raise RuntimeError(
                    f"Environment {env} has {len(rows)} possible agents, and environment 0 has "
                    f"{self._width}. All need the same number, and at least one."
                )
        self._observing = [space for rows in observing for space in rows]
        self._acting = [space for rows in acting for space in rows]
        self.observation, self.action = self._observing[0], self._acting[0]

    def check_actions(self) -> None:
        self._check(self._acting, lambda space: space == self.action, "action", self.action, "")

    def batch_observations(self, mode: Any) -> Any:
        """The batched observation space, under Gymnasium's `observation_mode`."""
        if mode == "same":
            advice = (  # in Gymnasium's words, which programs match
                " So the sub-environments observation spaces are not equivalent. If this is "
                "intentional, use `observation_mode='different'` instead."
            )
            first = self.observation
            self._check(self._observing, lambda space: space == first, "observation", first, advice)
            return batch_space(first, len(self._observing))
        if mode != "different":
            batched, self.observation = mode
        self.check_observations()
        return batch_differing_spaces(self._observing) if mode == "different" else batched

    def check_observations(self) -> None:
        """They may differ in their bounds."""
        single = self.observation
        self._check(
            self._observing,
            lambda space: space == single or is_space_dtype_shape_equiv(space, single),
            "observation",
            single,
            " They need a common shape and dtype.",
        )

    def _check(self, spaces: list[Any], fits: Any, kind: str, wanted: Any, advice: str) -> None:
        fitting = {id(wanted)}
        for row, space in enumerate(spaces):
            if id(space) not in fitting and not fits(space):
                env, agent = divmod(row, self._width)
                who = f"Agent {agent} of environment" if self._width > 1 else "Environment"
                raise RuntimeError(
                    f"{who} {env} has the {kind} space {space}, which cannot be batched with "
                    f"{wanted}.{advice}"
                )
            fitting.add(id(space))


def check_observation_mode(mode: Any) -> None:
    is_pair = isinstance(mode, tuple) and len(mode) == 2 and all(isinstance(s, Space) for s in mode)
    if not is_pair and mode not in ("same", "different"):
        raise ValueError(  # in Gymnasium's words, which programs match
            "Invalid `observation_mode`, expected: 'same' or 'different' or tuple of single and "
            f"batch observation space, actual got {mode}"
        )
