"""How an observation space maps to columns, and columns back to batched observations."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array

from obswire import ShapeError
from obswire.envs.native import snapshot

REWARDS, TERMINATED, TRUNCATED, FIRST_LEAF = range(4)  # the columns, as in native.pyx


def _batches_as(space: Any, kind: type) -> bool:
    """Whether Gymnasium batches `space` as it does this class. A program can register its own."""
    return concatenate.dispatch(type(space)) is concatenate.dispatch(kind)


def _leaves(space: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if _batches_as(space, spaces.Dict):
        for key, child in space.spaces.items():
            yield from _leaves(child, (*path, key))
    elif _batches_as(space, spaces.Tuple):
        for index, child in enumerate(space.spaces):
            yield from _leaves(child, (*path, index))
    else:
        yield path, space


def _nest(space: Any, leaves: Iterator[Any]) -> Any:
    if _batches_as(space, spaces.Dict):
        return {key: _nest(child, leaves) for key, child in space.spaces.items()}
    if _batches_as(space, spaces.Tuple):
        return tuple(_nest(child, leaves) for child in space.spaces)
    return next(leaves)


class Layout:
    """The columns for one observation space.

    A lenient layout stores observations as Stable-Baselines3 does: with any cast, and whatever
    axes of length 1 they have or lack.
    """

    def __init__(self, space: Any, *, lenient: bool = False) -> None:
        self._space, self._lenient = space, lenient
        leaves = list(_leaves(space))
        self.paths = tuple(path for path, _ in leaves)
        self._leaves = [leaf for _, leaf in leaves]
        self._is_one_array = _batches_as(space, spaces.Box)

    def zeros(self, rows: int) -> tuple[Any, ...]:
        leaves = [
            np.zeros((rows, *leaf.shape), leaf.dtype)
            if _batches_as(leaf, spaces.Box)
            else [None] * rows
            for leaf in self._leaves
        ]
        return np.zeros(rows), np.zeros(rows, bool), np.zeros(rows, bool), *leaves

    def store(self, leaf: int, column: Any, row: int, value: Any) -> None:
        """Store a leaf of an observation that is not already an array just like its row."""
        if isinstance(column, list):
            column[row] = snapshot(value)
            return
        array, target = np.asanyarray(value), column[row, ...]
        if self._lenient and array.squeeze().shape == target.squeeze().shape:
            target[...] = array.reshape(target.shape)
        elif array.shape == target.shape:
            np.copyto(target, array, casting="same_kind")
        else:
            where = "".join(f"[{key!r}]" for key in self.paths[leaf])
            raise ShapeError(
                f"observation{where} has shape {array.shape}, but its space has {target.shape}."
            )

    def clear(self, columns: Sequence[Any], row: int) -> None:
        """Leave no observation in a row."""
        for column in columns[FIRST_LEAF:]:
            column[row] = None if isinstance(column, list) else 0

    def observation(self, columns: Sequence[Any], row: int) -> Any:
        """A copy of one row's observation."""
        return _nest(self._space, (snapshot(column[row]) for column in columns[FIRST_LEAF:]))

    def observations(self, columns: Sequence[Any]) -> Any:
        """The batched observation, which is made of these very arrays."""
        if self._is_one_array:
            return columns[FIRST_LEAF]
        batched = (
            concatenate(leaf, column, create_empty_array(leaf, len(column)))
            if isinstance(column, list)
            else column
            for leaf, column in zip(self._leaves, columns[FIRST_LEAF:], strict=True)
        )
        return _nest(self._space, batched)
