"""Dividing a batch of actions among workers, and then among their environments.

A *checked* batch is an array, or a dict or tuple of checked batches; or a list of single actions.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import iterate

from obswire import ShapeError

_ARRAY_SPACES = (spaces.Box, spaces.MultiDiscrete, spaces.MultiBinary)


def checked(space: Any, actions: Any, rows: int, path: str = "actions") -> Any:
    """`actions`, of this batched space, as a checked batch with this many rows."""
    kind = type(space)
    if kind in _ARRAY_SPACES and type(actions) is np.ndarray and actions.ndim:
        return counted(actions, rows, path)
    if kind is spaces.Dict and space.spaces:
        return {
            key: checked(child, actions[key], rows, f"{path}[{key!r}]")
            for key, child in space.spaces.items()
        }
    # A space that has no batched form is batched as a Tuple too, with one copy of it for each row.
    if kind is spaces.Tuple and space.spaces and all(type(s) in iterate.registry for s in space):
        return tuple(
            checked(child, actions[index], rows, f"{path}[{index}]")
            for index, child in enumerate(space.spaces)
        )
    return counted(list(iterate(space, actions)), rows, path)


def counted(actions: Any, rows: int, path: str = "actions") -> Any:
    if len(actions) != rows:
        raise ShapeError(
            f"{path} has {len(actions)} rows, but {rows} are needed. No environment was stepped."
        )
    return actions


def select(batch: Any, rows: slice | list[int]) -> Any:
    """Some rows of a checked batch."""
    if type(batch) is dict:
        return {key: select(child, rows) for key, child in batch.items()}
    if type(batch) is tuple:
        return tuple(select(child, rows) for child in batch)
    if type(batch) is list and not isinstance(rows, slice):
        return [batch[row] for row in rows]
    return batch[rows]


def singles(batch: Any) -> Iterable[Any]:
    """The actions in a checked batch, as `SyncVectorEnv` would pass them."""
    if type(batch) is dict:
        return (dict(zip(batch, row, strict=True)) for row in singles(tuple(batch.values())))
    if type(batch) is tuple:
        return zip(*map(singles, batch), strict=True)
    return batch  # type: ignore[no-any-return]
