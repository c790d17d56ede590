"""The parts of `Stacker` and `Unstacker` that are done once for a stack, or for unusual values."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from obswire._values.arrays import (
    as_array,
    as_tensor,
    is_dense,
    is_tensor,
    object_array,
    shares_with_numpy,
)
from obswire._values.combine import join_rest
from obswire._values.dtypes import NUMBERS, fits
from obswire._values.joiner import Joiner
from obswire._values.tree import (
    Form,
    map_leaves,
    node_of,
)

if TYPE_CHECKING:
    from obswire._codec.native import Part

ABSENT = object()
"""Stands for an optional key that an item lacks."""

_END_OF_STREAM = 8


def once(items: list[Any]) -> Iterator[Any]:
    """Give the one entry of `items`, and keep no reference to it."""
    yield items.pop()


def join(values: list[Any], axis: int, out: Any) -> Any:
    """`ow.stack` on the general path."""
    return join_rest(Joiner(axis=axis, out=out, borrow=True), values)


@dataclass
class Columns:
    """What a `Stacker` holds, from which each of its items can be made again."""

    arrays: list[NDArray[Any]]
    count: int
    axis: int | None
    gaps: dict["Part", dict[Any, dict[int, Any]]]
    """What is in no column, by its container, its key there, and its item."""
    ends: list[int]
    """For concat: how many rows each column had after each item."""

    def value(self, part: "Part", item: int) -> Any:
        """What an item had at `part`, in private memory."""
        if part.column >= 0:
            return self._leaf(part, item)
        if part.children is None:
            return None
        kept = {key: rows[item] for key, rows in self.gaps.get(part, {}).items() if item in rows}
        contents = {
            key: None if key in kept else self.value(child, item)
            for key, child in zip(part.keys, part.children, strict=True)
        } | kept
        if part.cls is dict:
            return {key: child for key, child in contents.items() if child is not ABSENT}
        parts = list(contents.values())
        return part.cls(parts) if part.node is None else part.node.build(parts)

    def _leaf(self, part: "Part", item: int) -> Any:
        array: Any = self.arrays[part.column]
        if self.axis is None:
            at = item * len(self.arrays) + part.column
            leaf = array[self.ends[at - len(self.arrays)] if item else 0 : self.ends[at]]
        else:
            leaf = array[(*[slice(None)] * _axis_in(array, self.axis), item, ...)]
        if part.cls is np.ndarray:
            return leaf.copy()
        return as_tensor(leaf.copy()) if part.cls.__name__ == "Tensor" else part.cls(leaf[()])

    def with_gaps(self, part: "Part", key: Any) -> Any:
        """The stacked child at `key`, which some items have in no column."""
        rows = self.gaps[part][key]
        if key not in part.keys:
            column = np.empty(self.count, object)
            for item, entry in rows.items():
                column[item] = entry
            return column
        child = part.children[part.keys.index(key)]
        found = [rows[i] if i in rows else self.value(child, i) for i in range(self.count)]
        entries = [None if entry is ABSENT else entry for entry in found]
        has_none = any(entry is None for entry in entries)
        return object_array(entries) if has_none else join(entries, 0, None)


class Survey:
    """Where the fields of a schema lie in the body of one message."""

    def __init__(self, body: NDArray[np.uint8]) -> None:
        self.spans: list[tuple[int, int]] = []
        """The offset and the size of each."""
        self.classes: set[type] = set()
        self._body = body

    def run(self, part: "Part", view: Any) -> bool:
        """False if one has no place of its own. `view` is from a slot, where numbers have one."""
        if part.children is not None:
            if type(view) is not part.cls:
                return False
            self.classes.add(part.cls)
            return all(map(self.run, part.children, _children_of(view, part) or ()))
        if part.column < 0:
            return True
        if type(view) is not np.ndarray:
            return False
        offset = view.ctypes.data - self._body.ctypes.data
        self.spans.append((offset, view.nbytes))
        return bool(0 <= offset <= len(self._body) - view.nbytes)

    def fixed_stretches(self, table_size: int) -> list[tuple[int, int]]:
        """The start and stop of each stretch that is neither a field nor padding."""
        end = len(self._body) - _END_OF_STREAM
        taken = [(table_size, _padded(table_size, 64)), (end, end)]
        for offset, size in self.spans:
            taken.append((offset, offset + _padded(size, 8 if offset < table_size else 64)))
        stretches, at = [], 0
        for start, stop in sorted(taken):
            if start > at:
                stretches.append((at, start))
            at = max(at, stop)
        return stretches


def _padded(size: int, unit: int) -> int:
    return size + -size % unit


def _children_of(value: Any, part: "Part") -> Sequence[Any] | None:
    """The children of `value` in the order of `part`, or None if it is nested otherwise."""
    if type(value) is not part.cls:
        node = node_of(value)
        if node is None or node.is_batch or not (node.form is Form.MAPPING and part.cls is dict):
            return None
    if part.node is not None:
        parts: Sequence[Any] | None = part.node.parts(value)
        return parts
    if len(value) != len(part.keys) or (part.cls is dict and set(value) != set(part.keys)):
        return None
    return [value[key] for key in part.keys]


def _leaves_of(out: Any, part: "Part") -> list[Any] | None:
    """The leaf of `out` for each column, or None if it is nested otherwise."""
    if part.children is None:
        return [out] if part.column >= 0 else [] if out is None else None
    if (parts := _children_of(out, part)) is None:
        return None
    found = []
    for each, child in zip(parts, part.children, strict=True):
        if (more := _leaves_of(each, child)) is None:
            return None
        found += more
    return found


def targets_in(out: Any, root: "Part") -> list[NDArray[Any]] | None:
    """The memory of the leaf of `out` for each column, or None if that takes the general path."""
    if (found := _leaves_of(out, root)) is None:
        return None
    targets = []
    for leaf in found:
        if is_tensor(leaf) and is_dense(leaf) and shares_with_numpy(leaf):
            leaf = as_array(leaf)
        if not (type(leaf) is np.ndarray and leaf.flags.writeable and leaf.dtype.kind in NUMBERS):
            return None
        targets.append(leaf.view())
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


def first_rows(out: Any, root: "Part", rows: list[int], axis: int) -> Any:
    """`out` if its leaves have these numbers of `rows`, and otherwise views of that many."""
    views = {
        id(leaf): _first(leaf, count, axis)
        for leaf, count in zip(_leaves_of(out, root) or (), rows, strict=True)
        if leaf.shape[_axis_in(leaf, axis)] != count
    }
    return map_leaves(lambda leaf: views.get(id(leaf), leaf), out) if views else out


def _axis_in(column: Any, axis: int) -> int:
    return int(axis % column.ndim)


def _first(column: Any, count: int, axis: int) -> Any:
    return column[(*[slice(None)] * _axis_in(column, axis), slice(count))]
