"""What a `Collector` yields."""

import functools
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

import obswire as ow
from obswire._batch.joining import concat_columns
from obswire._batch.tables.writing import HasTransitions
from obswire._tree.arrays import as_array
from obswire._tree.tree import leaves, map_leaves
from obswire.envs._failures import infos_from

StepInfo = tuple[int, int, dict[Any, Any]]  # a step, an environment, and its info
PackedInfos = tuple[int, range, bytes]  # a step, a worker's environments, and their infos
RESERVED = ("obs", "next_obs", "reward", "terminated", "truncated", "episode", "t")


class LazyInfos:
    """Infos as the workers packed them. Most learners never pay for unpacking them."""

    def __init__(self, packed: list[PackedInfos]) -> None:
        self._packed = packed

    @functools.cached_property
    def listed(self) -> list[StepInfo]:
        merged: dict[tuple[int, int], dict[Any, Any]] = {}
        for step, envs, packed in self._packed:
            for env, info, _ in infos_from(envs, packed):
                merged.setdefault((step, env), {}).update(info)
        self._packed = []
        return [(*place, merged[place]) for place in sorted(merged)]


@dataclass(eq=False, repr=False)
class Rollout(HasTransitions):
    """The same number of steps from every environment. It is writable, and yours to keep.

    Attributes:
        steps: `obs`, `action`, `reward`, `terminated`, `truncated`, `episode`, `t` and the policy's
            own columns. Every leaf has the shape `(length, num_envs, ...)`.
        last_obs: What each environment observes after the last step.
        final_obs: The true last observation of each step that ended an episode, in the order of
            `np.nonzero(terminated | truncated)`.
        returns: The sum of the rewards in each of those episodes, from its beginning.
        lengths: The number of steps in each of them.
        version: Which policy collected it: 0 for the one that the first request took, and so on.
        first_state: Each environment's recurrent state at the first step, or None.
        last_state: The state that goes with `last_obs`, or None.
    """

    __module__ = "obswire.envs"

    steps: dict[str, Any]
    last_obs: Any
    final_obs: Any
    returns: Any
    lengths: Any
    version: int
    first_state: Any
    last_state: Any
    _initial_state: Any  # as a batch of one row
    _infos: LazyInfos
    _reset_infos: LazyInfos

    @property
    def infos(self) -> list[StepInfo]:
        """`(step, env, info)` for each step whose info is not empty."""
        return self._infos.listed

    @property
    def reset_infos(self) -> list[StepInfo]:
        """The same for resets. `step` is the first of the episode that the reset began."""
        return self._reset_infos.listed

    def transitions(self) -> dict[str, Any]:
        """`steps` as flat rows, time by time, with the true `next_obs`. The others are views."""
        ended = self._ended()
        following = map_leaves(lambda leaf: leaf[1:], self.steps["obs"])
        next_obs = concat_columns([following, map_leaves(lambda leaf: leaf[None], self.last_obs)])
        _put(next_obs, ended, self.final_obs)
        return _flat(self.steps | {"next_obs": next_obs})

    def sequences(self) -> ow.Sequences:
        """A copy of `steps`, environment by environment, cut where episodes end.

        Each sequence has the state that it starts from, if the collector has an `initial_state`.
        """
        ended = self._ended().T
        count, length = ended.shape
        starts = np.flatnonzero(np.c_[np.ones(count, bool), ended[:, :-1]])
        state = None
        if self.first_state is not None:
            env, step = np.divmod(starts, length)
            states = concat_columns([self.first_state, self._initial_state])
            state = _pick(states, np.where(step == 0, env, count))
        order = np.arange(ended.size).reshape(length, count).T.ravel()
        steps = _pick(_flat(self.steps), order)
        return ow.Sequences(steps, state, np.diff(starts, append=ended.size))

    def to_torch(self, device: Any = None) -> Self:
        """The same rollout with tensors, which on the CPU share its memory."""
        return ow.to_torch(self, device)  # type: ignore[no-any-return]

    def _ended(self) -> NDArray[np.bool_]:
        return np.asarray(
            as_array(self.steps["terminated"]) | as_array(self.steps["truncated"]), bool
        )

    def __repr__(self) -> str:
        length, count = self.steps["t"].shape[-2:]
        return (
            f"<Rollout of {length} steps in {count} environments, by version {self.version}; "
            f"{len(self.lengths)} episodes ended>"
        )


def _flat(steps: dict[str, Any]) -> dict[str, Any]:
    def flat(leaf: Any) -> Any:
        return leaf.reshape(len(leaf) * leaf.shape[1], *leaf.shape[2:])

    return {key: map_leaves(flat, column) for key, column in steps.items()}


def _pick(value: Any, rows: NDArray[np.intp]) -> Any:
    return map_leaves(lambda leaf: leaf[rows], value)


def _put(value: Any, mask: NDArray[np.bool_], rows: Any) -> None:
    for (_, leaf), (_, new) in zip(leaves(value), leaves(rows), strict=True):
        leaf[mask] = new
