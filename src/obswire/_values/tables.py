"""Values as Arrow tables with one row per step."""

import math
import sys
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from obswire._errors import ShapeError
from obswire._values import lists
from obswire._values.arrays import (
    as_array,
    count_rows,
    describe,
    has_rows,
    is_array,
    is_jagged,
    is_masked,
    is_tensor,
    unwrap,
)
from obswire._values.arrow_types import arrow_type, tensor_type
from obswire._values.narrow_floats import widen
from obswire._values.sequences import Sequences, replace_sequences
from obswire._values.tree import KeyPath, children, format_path, map_leaves, node_of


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
        ShapeError: The leaves differ in their number of rows, Arrow cannot hold one, or a
            list has two readings.
    """
    if hasattr(value, "__arrow_c_stream__"):
        return value if isinstance(value, pa.Table) else pa.table(value)
    count = value._count_steps() if isinstance(value, Sequences) else None
    value = replace_sequences(lambda _, sequences: sequences.steps, value)
    layout = _layout(value, (), _row_lists(value, count))
    column = _column(layout, _count_rows(layout))
    if column is None:
        return pa.table({})
    if pa.types.is_struct(column.type) and column.null_count == 0:
        return pa.Table.from_struct_array(column)
    return pa.table({"value": column})


def _row_lists(value: Any, count: int | None) -> Collection[KeyPath]:
    """The lists that become one column each. In a single step, those are the lists of numbers."""
    plain = dict(_plain_parts(value, ()))
    scalars = [path for path, part in plain.items() if not (lists.is_list(part) or has_rows(part))]
    as_step = [path for path, part in plain.items() if lists.is_list(part)]
    if not scalars or count is not None:
        return lists.read_batch(value, count).row_lists
    # Scalars that all lie in tuples make a single step, or else are the rows of `zip(*steps)`.
    rows, row_lists = lists.read_batch(value) if _may_be_batch(value) else (0, {})
    outer = [part for part in lists.outer_parts(value) if not lists.is_list(part)]
    if row_lists and {*map(len, row_lists.values()), *map(count_rows, outer)} == {rows}:
        raise ShapeError(
            f"{format_path(scalars[0][:-1])} holds scalars, and has two readings: as rows, with "
            f"an entry for each of {rows} steps, or as a container in a single step. For rows, "
            "write a list or ow.stack(entries). For a single step, write ow.stack([step])."
        )
    return as_step


def _may_be_batch(value: Any) -> bool:
    parts = list(lists.outer_parts(value))
    has_scalar = not all(lists.is_list(part) or has_rows(part) for part in parts)
    return not has_scalar and (len(parts) > 1 or lists.is_zipped(value))


def _plain_parts(part: Any, path: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
    """The leaves of `part` except None, with each list that plainly holds rows as one leaf."""
    is_rows = isinstance(part, list) and lists.is_plainly_rows(part, path)
    if not is_rows and (pairs := children(part)) is not None:
        for key, child in pairs:
            yield from _plain_parts(child, (*path, key))
    elif part is not None:
        yield path, part


def _layout(value: Any, path: KeyPath, row_lists: Collection[KeyPath]) -> _Layout:
    """The columns of `value`, nested by their names."""
    if path in row_lists and value:
        return _Leaf(path, list(value))
    if (node := node_of(value)) is None:
        return _Leaf(path, unwrap(value))
    names = [str(name).encode(errors="backslashreplace").decode() for name in node.names]
    for name, uses in Counter(names).items():
        if uses > 1:
            raise ShapeError(f"{format_path(path)} has {uses} keys that read {name!r}: rename one")
    return {
        name: _layout(child, (*path, key), row_lists)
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
    flat = np.require(np.asarray(array), widen(array.dtype).newbyteorder("="), ["C", "A"]).reshape(
        -1
    )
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
