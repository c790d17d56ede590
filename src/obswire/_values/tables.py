"""Values as Arrow tables with one row per step."""

import math
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from obswire._errors import ShapeError
from obswire._values import old_lists as lists
from obswire._values.arrays import (
    as_array,
    count_rows,
    describe,
    is_array,
    is_jagged,
    is_masked,
    is_tensor,
    unwrap,
)
from obswire._values.arrow_types import arrow_type, tensor_type
from obswire._values.old_lists import Reading, Rows
from obswire._values.sequences import Sequences
from obswire._values.tree import KeyPath, format_path, map_leaves, node_of


class _Leaf(NamedTuple):
    """What becomes one column: an array, a list with an entry per step, a scalar or None."""

    path: KeyPath
    value: Any


_Layout = _Leaf | dict[str, "_Layout"]


def to_table(value: Any) -> pa.Table:
    """`value` as a table with one row per step.

    Keys name the columns, nested containers are structs, and a lone leaf is the column "value".
    A value with a scalar leaf is a single step, and gives one row. Contiguous arrays of a dtype
    that Arrow has are not copied, and the table keeps them alive.

    Raises:
        ShapeError: The leaves differ in their number of rows, or Arrow cannot hold one.
    """
    if hasattr(value, "__arrow_c_stream__"):
        return value if isinstance(value, pa.Table) else pa.table(value)
    layout = _layout(value, (), lists.rows_beside_lists(value), in_sequences=False)
    column = _column(layout, _count_rows(layout))
    if column is None:
        return pa.table({})
    if pa.types.is_struct(column.type) and column.null_count == 0:
        return pa.Table.from_struct_array(column)
    return pa.table({"value": column})


def _layout(value: Any, path: KeyPath, rows: Rows, *, in_sequences: bool) -> _Layout:
    """The columns of `value`, nested by their names."""
    if isinstance(value, Sequences):
        return _layout(value.steps, path, {value._counts()[0]}, in_sequences=True)
    if isinstance(value, list) and value:
        reading = lists.read([(value, rows)], path, strict=in_sequences)
        if reading is Reading.COLUMN:
            return _Leaf(path, value)
        if reading is Reading.UNSURE and rows:
            lists.warn_unsure(path)
    if (node := node_of(value)) is None:
        return _Leaf(path, unwrap(value))
    names = [str(name).encode(errors="backslashreplace").decode() for name in node.names]
    for name, uses in Counter(names).items():
        if uses > 1:
            raise ShapeError(f"{format_path(path)} has {uses} keys that read {name!r}: rename one")
    return {
        name: _layout(child, (*path, key), rows, in_sequences=in_sequences)
        for name, (key, child) in zip(names, node.pairs(value), strict=True)
    }


def _leaves(layout: _Layout) -> Iterator[_Leaf]:
    if isinstance(layout, _Leaf):
        yield layout
    else:
        for member in layout.values():
            yield from _leaves(member)


def _count_rows(layout: _Layout) -> int | None:
    """The number of steps in a batch, or None for a single step."""
    lengths = {
        path: len(value) if isinstance(value, list) else count_rows(value)
        for path, value in _leaves(layout)
        if value is not None
    }
    if not lengths or None in lengths.values():
        return None
    first, rows = next(iter(lengths.items()))
    for path, length in lengths.items():
        if length != rows:
            raise ShapeError(
                f"{format_path(path)} has {length} rows, but {format_path(first)} has {rows}: "
                "a table needs one row per step in every leaf, so send recurrent state in "
                "Sequences, and give a single step a first axis of 1"
            )
    return rows


def _column(layout: _Layout, rows: int | None) -> pa.Array | None:
    """None if `layout` has no leaves, since not every reader takes a struct without fields."""
    if isinstance(layout, dict):
        members = {name: _column(member, rows) for name, member in layout.items()}
        found = {name: column for name, column in members.items() if column is not None}
        return pa.StructArray.from_arrays(list(found.values()), list(found)) if found else None
    path, value = layout
    if value is None:
        return pa.nulls(1 if rows is None else rows)
    try:
        if isinstance(value, list) or is_jagged(value):
            entries = _plain(value) if is_jagged(value) else value
            return _from_objects([entries] if rows is None else entries)
        array = value if is_masked(value) else as_array(_dense(value))
        return _from_array(array[None] if rows is None else array)
    except (pa.ArrowException, TypeError, ValueError, OverflowError, IndexError) as error:
        reason = str(error)
    raise ShapeError(
        f"{format_path(path)} is {describe(value)}, which Arrow cannot hold ({reason}): "
        "leave it out, or send it as arrays"
    )


def _from_array(array: NDArray[Any]) -> pa.Array | None:
    if array.dtype.kind in "OUT":
        return _from_objects(_plain(array))
    flat = np.require(np.asarray(array), array.dtype.newbyteorder("="), ["C", "A"]).reshape(-1)
    element = arrow_type(flat.dtype)
    missing = np.ma.getmaskarray(array).reshape(-1) if is_masked(array) else np.False_
    if pa.types.is_temporal(element):
        missing = missing | np.isnat(flat)
    valid = pa.py_buffer(np.packbits(~missing, bitorder="little")) if missing.any() else None
    data = pa.foreign_buffer(flat.ctypes.data, flat.nbytes, base=flat)
    storage = getattr(element, "storage_type", element)
    column = pa.Array.from_buffers(storage, flat.size, [valid, data])
    if array.ndim > 1:
        row = pa.list_(storage, math.prod(array.shape[1:]))
        column = pa.Array.from_buffers(row, len(array), [None], children=[column])
    row = tensor_type(flat.dtype, array.shape[1:])
    return row.wrap_array(column) if isinstance(row, pa.BaseExtensionType) else column


def _from_objects(entries: list[Any]) -> pa.Array | None:
    column = pa.array(map_leaves(_plain, entries))
    return None if column.type == pa.struct([]) else column


def _dense(leaf: Any) -> Any:
    return leaf.to_dense() if is_tensor(leaf) else leaf


def _plain(leaf: Any) -> Any:
    """An array as nested lists, with None for what is masked. Any other leaf stays as it is."""
    if is_jagged(leaf):
        return [_plain(row) for row in leaf.unbind()]
    if not is_array(leaf):
        return leaf
    array = leaf if is_masked(leaf) else as_array(_dense(leaf))
    if array.dtype.kind == "U" and array.size and array.itemsize:
        # numpy does not check its text, and a damaged message could make it raise SystemError.
        codes = np.frombuffer(array.tobytes(), np.dtype("u4").newbyteorder(array.dtype.byteorder))
        if codes.max() > sys.maxunicode:
            raise ValueError("its text is not Unicode")
    return array.tolist()
