"""How an observation space maps to columns, and columns back to batched observations."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array

from obswire import ShapeError
from obswire._tree.native import spec_of
from obswire._tree.tree import format_path
from obswire.envs.native import snapshot

REWARDS, TERMINATED, TRUNCATED, FIRST_LEAF = range(4)  # the columns, as in native.pyx
PLAYING = -1  # a last column for games among agents: whether the row's agent has a next step


def _batches_as(space: Any, kind: type) -> bool:
    """Whether Gymnasium batches `space` as it does this class. A program can register its own."""
    return concatenate.dispatch(type(space)) is concatenate.dispatch(kind)


def _nested(space: Any, leaves: list[Any]) -> Any:
    """The containers of an observation, around None. Each leaf's space is added to `leaves`."""
    if _batches_as(space, spaces.Dict):
        return {key: _nested(child, leaves) for key, child in space.spaces.items()}
    if _batches_as(space, spaces.Tuple):
        return tuple(_nested(child, leaves) for child in space.spaces)
    leaves.append(space)
    return None


class ObservationLayout:
    """The columns for one observation space.

    An observation may be flat, and have or lack axes of length 1. It is cast as in `SyncVectorEnv`,
    or in any way that changes no value. A lenient layout takes any cast, as Stable-Baselines3 does.
    """

    def __init__(self, space: Any, *, has_agents: bool, lenient: bool = False) -> None:
        self._space, self._has_agents, self._lenient = space, has_agents, lenient
        self._leaves: list[Any] = []
        self.spec = spec_of(_nested(space, self._leaves))
        self.paths = tuple(path for path, _ in self.spec.leaves())
        self._leaf_columns = slice(FIRST_LEAF, FIRST_LEAF + len(self._leaves))
        self._is_array = [_batches_as(leaf, spaces.Box) for leaf in self._leaves]
        self.has_objects = not all(self._is_array)
        self._is_one_array = _batches_as(space, spaces.Box)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(type(self), has_agents=self._has_agents, lenient=self._lenient), (
            self._space,
        )

    def zeros(self, rows: int) -> tuple[Any, ...]:
        leaves = [
            np.zeros((rows, *leaf.shape), leaf.dtype)
            if _batches_as(leaf, spaces.Box)
            else [None] * rows
            for leaf in self._leaves
        ]
        playing = [np.zeros(rows, bool)] if self._has_agents else []
        return np.zeros(rows), np.zeros(rows, bool), np.zeros(rows, bool), *leaves, *playing

    def leaves_in(self, columns: Sequence[Any]) -> tuple[Any, ...]:
        """The columns of the observation."""
        return tuple(columns[self._leaf_columns])

    def store(self, leaf: int, column: Any, row: int, value: Any) -> None:
        """Store a leaf of an observation that is not already an array just like its row."""
        if not self._is_array[leaf]:
            column[row] = snapshot(value)
            return
        array, target = np.asanyarray(value), column[row, ...]
        if array.shape != target.shape:
            is_flat = array.size == target.size and 1 in (array.ndim, target.ndim)
            if not is_flat and array.squeeze().shape != target.squeeze().shape:
                raise ShapeError(
                    f"{self._name(leaf)} has shape {array.shape}, but its space has {target.shape}."
                )
            array = array.reshape(target.shape)
        if not (self._lenient or np.can_cast(array.dtype, target.dtype, "same_kind")):
            with np.errstate(invalid="ignore"):
                is_exact = (
                    array.dtype.kind in "iufO" and (array.astype(target.dtype) == array).all()
                )
            if not is_exact:
                raise TypeError(
                    f"{self._name(leaf)} is of {array.dtype}, and a cast to its space's "
                    f"{target.dtype} would change its values."
                )
        target[...] = array

    def _name(self, leaf: int) -> str:
        return format_path(self.paths[leaf], "observation")

    def clear(self, columns: Sequence[Any], row: int) -> None:
        """Leave no observation in a row."""
        for column in self.leaves_in(columns):
            column[row] = None if isinstance(column, list) else 0

    def observation(self, columns: Sequence[Any], row: int) -> Any:
        """A copy of one row's observation."""
        return self.spec.unflatten(snapshot(column[row]) for column in self.leaves_in(columns))

    def observations(self, columns: Sequence[Any]) -> Any:
        """The batched observation, which is made of these very arrays."""
        if self._is_one_array:
            return columns[FIRST_LEAF]
        parts = zip(self._leaves, self._is_array, self.leaves_in(columns), strict=True)
        batched = (
            column if is_array else concatenate(leaf, column, create_empty_array(leaf, len(column)))
            for leaf, is_array, column in parts
        )
        return self.spec.unflatten(batched)
