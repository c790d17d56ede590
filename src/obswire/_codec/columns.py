"""The parts of `Stacker` and `Unstacker` that are done once for a layout, or for unusual values."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from obswire._errors import ShapeError
from obswire._values.arrays import (
    as_array,
    count_rows,
    describe,
    is_dense,
    is_tensor,
    shares_with_numpy,
    unwrap,
)
from obswire._values.dtypes import NUMBERS, fits
from obswire._values.old_lists import is_plainly_column
from obswire._values.tree import Form, KeyPath, Node, format_path, map_leaves, node_of
from obswire._warnings import warn_caller

Recipe: TypeAlias = "int | tuple[Node, tuple[Any, ...] | None, list[Recipe]] | None"
"""How to make a value from columns: the number of a column, None for None, or a container.

A container is its node, its keys if it is a plain dict, and the recipes of its children.
"""

_PART_LIMIT = 50_000  # Repeats can make a small message stand for a value with no end.
_END_OF_STREAM = 8


class _UnstackableError(Exception):
    """The compiled path does not take this value."""


class Survey:
    """Where everything lies in the body of one message."""

    def __init__(self, body: NDArray[np.uint8], max_ndim: int) -> None:
        self.recipe: Recipe = None
        self.fields: list[tuple[int, NDArray[Any], bool]] = []
        """For each column: the offset of its row, that row, and whether it is a tensor."""
        self.classes: set[type] = set()
        self._body, self._max_ndim, self._parts_left = body, max_ndim, _PART_LIMIT

    def run(self, value: Any, slot: Any) -> bool:
        """False if the message cannot be stacked. As a slot, its numbers have addresses."""
        try:
            self.recipe = self._visit(value, slot)
        except (_UnstackableError, RecursionError):
            return False
        return True

    def _visit(self, part: Any, view: Any) -> Recipe:
        self._parts_left -= 1
        if self._parts_left < 0:
            raise _UnstackableError
        if part is None:
            return None
        if (node := node_of(part)) is None:
            return self._add_field(part, view)
        if node.is_batch or type(view) is not node.kind:
            raise _UnstackableError
        self.classes.add(node.kind)
        pairs = zip(node.pairs(part), node.pairs(view), strict=True)
        children = [self._visit(child, its_view) for (_, child), (_, its_view) in pairs]
        return node, node.keys if node.kind is dict else None, children

    def _add_field(self, part: Any, view: Any) -> int:
        if type(view) is not np.ndarray or view.dtype.kind not in NUMBERS:
            raise _UnstackableError
        offset = view.ctypes.data - self._body.ctypes.data
        if view.ndim > self._max_ndim or not 0 <= offset <= len(self._body) - view.nbytes:
            raise _UnstackableError
        self.fields.append((offset, view, is_tensor(part)))
        return len(self.fields) - 1

    def fixed_stretches(self, table_size: int) -> list[tuple[int, int]]:
        """The start and stop of each stretch that is neither a field nor padding."""
        end = len(self._body) - _END_OF_STREAM
        taken = [(table_size, _padded(table_size, 64)), (end, end)]
        for offset, view, _ in self.fields:
            taken.append((offset, offset + _padded(view.nbytes, 8 if offset < table_size else 64)))
        stretches, at = [], 0
        for start, stop in sorted(taken):
            if start > at:
                stretches.append((at, start))
            at = max(at, stop)
        return stretches


def _padded(size: int, unit: int) -> int:
    return size + -size % unit


def targets_in(out: Any, recipe: Recipe) -> list[NDArray[Any]] | None:
    """The memory of the leaf of `out` for each column, or None if that takes the general path."""
    if recipe is None:
        return [] if out is None else None
    if isinstance(recipe, int):
        if is_tensor(out) and is_dense(out) and shares_with_numpy(out):
            out = as_array(out)
        is_usable = type(out) is np.ndarray and out.flags.writeable and out.dtype.kind in NUMBERS
        return [out.view()] if is_usable else None
    node, _, children = recipe
    if type(out) is not node.kind:
        other = node_of(out)
        if other is None or other.is_batch or not node.form is other.form is Form.MAPPING:
            return None
    if (parts := node.parts(out)) is None:
        return None
    targets = []
    for part, child in zip(parts, children, strict=True):
        if (more := targets_in(part, child)) is None:
            return None
        targets += more
    return targets


def fill(targets: list[NDArray[Any]], columns: list[NDArray[Any]], axis: int) -> bool:
    """Copy in the columns that are not their own targets. False if a value does not fit."""
    for target, column in zip(targets, columns, strict=True):
        if target is not column:
            if not fits(column, target.dtype):
                return False
            rows = _first(target, column.shape[_axis_in(column, axis)], axis)
            rows[...] = column
    return True


def first_rows(out: Any, count: int, axis: int) -> Any:
    """`out` if it has `count` rows, and otherwise views of that many."""
    is_full = True

    def cut(leaf: Any) -> Any:
        nonlocal is_full
        if leaf is None or leaf.shape[_axis_in(leaf, axis)] == count:
            return leaf
        is_full = False
        return _first(leaf, count, axis)

    views = map_leaves(cut, out)
    return out if is_full else views


def _axis_in(column: Any, axis: int) -> int:
    return int(axis % column.ndim)


def _first(column: Any, count: int, axis: int) -> Any:
    return column[(*[slice(None)] * _axis_in(column, axis), slice(count))]


def split_rows(columns: Any, rows: int, path: KeyPath = ()) -> list[Any]:
    """The value for each row of `columns`."""
    if columns is None:
        return [None] * rows
    node = node_of(columns)
    is_list = isinstance(columns, list) and bool(columns) and is_plainly_column(columns, path)
    if node is not None and not is_list:
        parts = [split_rows(child, rows, (*path, key)) for key, child in node.pairs(columns)]
        if isinstance(columns, list) and len(columns) == rows:
            warn_caller(
                f"{format_path(path)} is a list of arrays that could have an entry for each "
                "request, but was read as a container of columns, like a state [h, c]. Make it a "
                "tuple if that is right, or else join its entries with `ow.stack`."
            )
        return [node.build([part[row] for part in parts]) for row in range(rows)]
    if (len(columns) if is_list else count_rows(columns)) != rows:
        raise ShapeError(
            f"{format_path(path)} is {describe(columns)}, but {rows} rows are needed: give every "
            "leaf a first axis with one row for each request. `ow.stack` does that for a list of "
            "replies"
        )
    columns = unwrap(columns)
    # Pickle would store all of a tensor's memory for each row, unless the row has its own.
    return [columns[row].clone() if is_tensor(columns) else columns[row] for row in range(rows)]
