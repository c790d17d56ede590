"""Making values of the columns that are read from a table: batches of steps, or single ones."""

from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from obswire._replay import ids
from obswire._replay.layout import TableLayout
from obswire._replay.native import Structure, Table, clear_padding
from obswire._tree.arrays import object_array
from obswire._tree.tree import map_leaves

Columns = Iterator[NDArray[Any]]
Lengths = NDArray[np.int64] | None
"""How many steps of each padded window are real. It is None where nothing is padded."""


def take(table: Table, indices: NDArray[np.int64], lengths: Lengths = None) -> Any:
    """A batch of the steps at `indices`."""
    if table.layout.is_dense:
        return table.storage.take(indices, lengths)
    return as_batch(table.layout, read(table, indices, is_draw=True), indices.shape, (), lengths)


def read(table: Table, indices: NDArray[np.int64], *, is_draw: bool = False) -> list[NDArray[Any]]:
    columns = table.storage.columns
    return table.storage.read(columns, [indices] * len(columns), is_draw)


def as_batch(
    layout: TableLayout,
    columns: Sequence[NDArray[Any]],
    shape: tuple[int, ...],
    summed: Collection[Structure] = (),
    lengths: Lengths = None,
) -> Any:
    """A value nested like a step, with leaves whose first axes have `shape`.

    A nullable part is an object array. In the `summed` parts, None counts as 0 instead. With
    `lengths`, the padding in `columns` is set to zeros, which in a nullable part stand for None.
    """
    if lengths is not None:
        clear_padding(columns, lengths)
    if layout.is_dense:
        return layout.structure.unflatten(columns)
    return _batch(layout.structure, _decoded(columns), shape, summed, lengths)


def as_steps(layout: TableLayout, columns: Sequence[NDArray[Any]]) -> list[Any]:
    """A step for each row of `columns`."""
    return _steps(layout.structure, _decoded(columns), len(columns[0]))


def _decoded(columns: Sequence[NDArray[Any]]) -> Columns:
    return (ids.decode(rows) if rows.dtype in ids.DTYPES else rows for rows in columns)


def _batch(
    part: Structure,
    columns: Columns,
    shape: tuple[int, ...],
    summed: Collection[Structure],
    lengths: Lengths,
) -> Any:
    if part.is_null:
        fill = part.settings.fill
        fill = 0.0 if fill is None and part in summed else fill
        return None if fill is None else map_leaves(lambda x: _repeated(x, shape, lengths), fill)
    if part.is_nullable:
        has_data = next(columns)
        if part not in summed:
            rows = (column[has_data] for column in islice(columns, part.size - 1))
            entries = np.empty(shape, object)
            entries[has_data] = object_array(_data(part, rows, int(has_data.sum())))
            return entries
    if part.node is None:
        return next(columns)
    return part.node.build([_batch(child, columns, shape, summed, lengths) for child in part.parts])


def _repeated(leaf: Any, shape: tuple[int, ...], lengths: Lengths) -> NDArray[Any]:
    array = np.full((*shape, *np.shape(leaf)), np.asarray(leaf))
    if lengths is not None:
        array[np.arange(shape[1]) >= lengths[:, np.newaxis]] = np.zeros((), array.dtype)
    return array


def _steps(part: Structure, columns: Columns, count: int) -> list[Any]:
    """What each of `count` steps has for `part`."""
    if part.is_null:
        fill = part.settings.fill
        return [map_leaves(np.copy, fill) if fill is not None else None for _ in range(count)]
    if not part.is_nullable:
        return _data(part, columns, count)
    has_data = next(columns).tolist()
    data = _data(part, columns, count)
    return [each if has else None for each, has in zip(data, has_data, strict=True)]


def _data(part: Structure, columns: Columns, count: int) -> list[Any]:
    if (node := part.node) is None:
        return list(next(columns))
    children = [_steps(child, columns, count) for child in part.parts]
    if node.is_batch:  # A TensorDict takes no numpy scalars.
        children = [
            [np.asarray(x) if isinstance(x, np.generic) else x for x in c] for c in children
        ]
    return [node.build([child[row] for child in children]) for row in range(count)]
