"""Values as Arrow tables with one row per step."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from obswire._errors import ShapeError
from obswire._values.arrays import as_array, describe, has_rows, is_array
from obswire._values.arrow_types import arrow_type, tensor_type
from obswire._values.lists import is_plainly_column
from obswire._values.sequences import Sequences
from obswire._values.tree import KeyPath, children, format_path, map_leaves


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
    column = _column(value, (), _count_rows(value))
    if column is None:
        return pa.table({})
    if pa.types.is_struct(column.type) and column.null_count == 0:
        return pa.Table.from_struct_array(column)
    return pa.table({"value": column})


def _members(node: Any) -> list[tuple[Any, Any]] | None:
    """The parts of `node` that become columns, or None if it is a column itself."""
    pairs = (
        None if isinstance(node, list) and node and is_plainly_column(node, ()) else children(node)
    )
    return None if pairs is None else list(pairs)


def _lengths(node: Any, path: KeyPath) -> Iterator[tuple[KeyPath, int | None]]:
    """The number of rows in each column; None for a scalar."""
    if isinstance(node, Sequences):
        node = node.steps
    if (members := _members(node)) is not None:
        for key, member in members:
            yield from _lengths(member, (*path, key))
    elif node is not None:
        yield path, len(node) if has_rows(node) or isinstance(node, list) else None


def _count_rows(value: Any) -> int | None:
    """The number of steps in a batch, or None for a single step."""
    lengths = dict(_lengths(value, ()))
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


def _column(node: Any, path: KeyPath, rows: int | None) -> pa.Array | None:
    """None if `node` has no leaves, since not every reader takes a struct without fields."""
    if isinstance(node, Sequences):
        node = node.steps
    if node is None:
        return pa.nulls(1 if rows is None else rows)
    if (members := _members(node)) is not None:
        return _struct(node, members, path, rows)
    try:
        if isinstance(node, list):
            return _from_objects([node] if rows is None else node)
        array = as_array(node)
        return _from_array(array[None] if rows is None else array)
    except (pa.ArrowException, TypeError, OverflowError, UnicodeError) as error:
        reason = str(error)
    raise ShapeError(
        f"{format_path(path)} is {describe(node)}, which Arrow cannot hold ({reason}): "
        "leave it out, or send it as arrays"
    )


def _struct(
    node: Any, members: list[tuple[Any, Any]], path: KeyPath, rows: int | None
) -> pa.Array | None:
    is_named = isinstance(node, tuple) and hasattr(node, "_fields")
    keys = node._fields if is_named else [key for key, _ in members]
    names = [str(key).encode(errors="backslashreplace").decode() for key in keys]
    for name, uses in Counter(names).items():
        if uses > 1:
            raise ShapeError(f"{format_path(path)} has {uses} keys that read {name!r}: rename one")
    columns = {
        name: column
        for name, (key, member) in zip(names, members, strict=True)
        if (column := _column(member, (*path, key), rows)) is not None
    }
    return pa.StructArray.from_arrays(list(columns.values()), list(columns)) if columns else None


def _from_array(array: NDArray[Any]) -> pa.Array | None:
    if array.dtype.kind in "OUT":
        return _from_objects(array.tolist())
    flat = np.require(array, array.dtype.newbyteorder("="), ["C", "A"]).reshape(-1)
    element = arrow_type(flat.dtype)
    valid = None
    if pa.types.is_temporal(element) and (missing := np.isnat(flat)).any():
        valid = pa.py_buffer(np.packbits(~missing, bitorder="little"))
    data = pa.foreign_buffer(flat.ctypes.data, flat.nbytes, base=flat)
    storage = getattr(element, "storage_type", element)
    column = pa.Array.from_buffers(storage, flat.size, [valid, data])
    if array.ndim > 1:
        row = pa.list_(storage, math.prod(array.shape[1:]))
        column = pa.Array.from_buffers(row, len(array), [None], children=[column])
    row = tensor_type(flat.dtype, array.shape[1:])
    return row.wrap_array(column) if isinstance(row, pa.BaseExtensionType) else column


def _from_objects(entries: list[Any]) -> pa.Array | None:
    def plain(leaf: Any) -> Any:
        return as_array(leaf).tolist() if is_array(leaf) else leaf

    column = pa.array(map_leaves(plain, entries))
    return None if column.type == pa.struct([]) else column
