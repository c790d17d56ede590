"""The parts that `ragged=` names. They differ in length, and are laid end to end as `Sequences`."""

from typing import Any

import numpy as np

from obswire._batch.collectors import Collector, Joiner, JoinOptions
from obswire._batch.lists import is_list, is_plainly_rows, is_scalar
from obswire._batch.sequences import Sequences
from obswire._errors import ShapeError
from obswire._tree.arrays import count_rows, describe, unwrap
from obswire._tree.dtypes import list_as_array
from obswire._tree.tree import KeyPath, children, format_path, leaves, map_children


class Ragged(Collector):
    """Counts the rows of each part, and has `steps` concatenate them."""

    def __init__(self, path: KeyPath, options: JoinOptions, steps: Joiner) -> None:
        super().__init__(path, options)
        self._steps = steps
        self._lengths: list[int] = []

    def add(self, part: Any) -> None:
        rows, length = with_rows(part, self.path)
        self._steps.add(rows)
        self._lengths.append(length)

    def taken(self, index: int) -> Any:
        return self._steps.taken(index)

    def result(self) -> Sequences:
        return Sequences(self._steps.result(), None, self._lengths)

    def check_out(self, out: Any) -> None:
        if out is not None:
            raise TypeError(
                f"{format_path(self.path, 'out')} is {describe(out)}, but ragged= names it, so its "
                "size is not known: give None there"
            )


def with_rows(part: Any, path: KeyPath) -> tuple[Any, int]:
    """A ragged part with its lists of numbers as arrays, and the rows that all its leaves have."""
    if type(part) is np.ndarray and part.ndim:
        return part, len(part)
    rows = _as_arrays(part, path)
    counts = {count_rows(leaf) for _, leaf in leaves(rows) if leaf is not None}
    if isinstance(part, Sequences) or len(counts) != 1 or (count := counts.pop()) is None:
        raise ShapeError(
            f"{format_path(path)} is {describe(part)}, but ragged= names it: give an array or a "
            "list, or a container of those with the same number of rows in each"
        )
    return rows, count


def no_such_keys(item: Any) -> ShapeError:
    return ShapeError(f"value is {describe(item)} with none of the keys that ragged= names")


def _as_arrays(part: Any, path: KeyPath) -> Any:
    if is_list(part) and (is_plainly_rows(part) or all(map(is_scalar, part))):
        return list_as_array(part, format_path(path))
    if children(part) is None:
        return unwrap(part)
    return map_children(lambda key, child: _as_arrays(child, (*path, key)), part)
