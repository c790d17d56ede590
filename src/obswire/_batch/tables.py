"""Values as Arrow tables with one row per step."""

import math
import sys
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from obswire._batch import lists
from obswire._batch.sequences import Sequences, replace_sequences
from obswire._errors import ShapeError
from obswire._tree import leaf_kinds
from obswire._tree.arrays import (
    as_array,
    count_rows,
    describe,
    is_array,
    is_jagged,
    is_masked,
    is_tensor,
    unwrap,
)
from obswire._tree.arrow_types import arrow_type
from obswire._tree.narrow_floats import widen
from obswire._tree.tree import Attribute, KeyPath, children, format_path, map_leaves, node_of

SEQUENCE_ID, SEQUENCE_STEP, SEQUENCE_STATE = "sequence_id", "sequence_step", "sequence_state"
"""The columns that `Sequences` add to those of their steps. Stored tables have these names."""


class _Leaf(NamedTuple):
    """What becomes one column: an array, a list with an entry per step, a scalar or None."""

    path: KeyPath
    value: Any


class _Built(_Leaf):
    """A leaf whose value is its Arrow column already."""


_Layout = _Leaf | dict[str, "_Layout"]


def to_table(value: Any) -> pa.Table:
    """`value` as a table with one row per step.

    Keys name the columns, nested containers are structs, and a lone leaf is the column "value".
    A value with a scalar leaf is a single step, and gives one row. Contiguous arrays of a dtype
    that Arrow has are not copied, and the table keeps them alive. Bools are packed into bits.

    Raises:
        ShapeError: The leaves differ in their number of rows, Arrow cannot hold one, or a
            list has two readings.
    """
    if hasattr(value, "__arrow_c_stream__"):
        return value if isinstance(value, pa.Table) else pa.table(value)
    layout = _layout(value, (), _row_lists(value))
    column = _column(layout, _count_rows(layout))
    if column is None:
        return pa.table({})
    if pa.types.is_struct(column.type) and column.null_count == 0:
        return pa.Table.from_struct_array(column)
    return pa.table({"value": column})


def _row_lists(value: Any) -> Collection[KeyPath]:
    """The lists that become one column each. In a single step, those that cannot be columns."""
    value = replace_sequences(lambda _, part: np.broadcast_to(0, part._count_steps()), value)
    parts = dict(_plain_parts(value, ()))
    if lists.is_zipped(value) or not any(map(lists.is_scalar, parts.values())):
        return lists.read_batch(value).row_lists
    return [path for path, part in parts.items() if isinstance(part, list)]


def _plain_parts(part: Any, path: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
    """The leaves of `part`, with each list that plainly holds rows as one leaf.

    A list such as `[obs, reward]` does not, since no column holds both an array and a number.
    """
    is_rows = lists.is_plainly_rows(part) and not (
        any(map(lists.is_scalar, part)) and lists.has_array(part)
    )
    if not is_rows and (pairs := children(part)) is not None:
        for key, child in pairs:
            yield from _plain_parts(child, (*path, key))
    else:
        yield path, part


def _sequences_layout(sequences: Sequences, path: KeyPath) -> _Layout:
    """The columns of the steps, and then those of the boundaries and the state."""
    lengths = as_array(sequences.seq_lens).astype(np.int64)
    at, total = (*path, Attribute("steps")), int(lengths.sum())
    found = lists.read_batch(sequences.steps, total, format_path(at)).row_lists
    steps = _layout(sequences.steps, at, [(*at, *each) for each in found])
    if not isinstance(steps, dict):
        steps = {} if steps.value is None else {"value": steps}
    _refuse_reserved(steps.keys() & {SEQUENCE_ID, SEQUENCE_STEP, SEQUENCE_STATE}, at)
    ids = np.repeat(np.arange(len(lengths)), lengths)
    steps[SEQUENCE_ID] = _Leaf(at, ids)
    steps[SEQUENCE_STEP] = _Leaf(at, np.arange(total) - (lengths.cumsum() - lengths)[ids])
    at = (*path, Attribute("state"))
    state = _column(_layout(sequences.state, at, ()), len(lengths))
    if state is not None and sequences.state is not None:
        # A list with one entry at a sequence's first step, and none at its others, copies nothing.
        # Nulls at the other steps would each take the room of a whole state.
        offsets = np.concatenate([[0], ids + 1])
        steps[SEQUENCE_STATE] = _Built(at, pa.LargeListArray.from_arrays(offsets, state))
    return steps


def _refuse_reserved(names: Collection[str], path: KeyPath) -> None:
    if names:
        raise ShapeError(
            f"{format_path(path)} has the keys {sorted(names)}, by which a table marks the "
            "boundaries and the state of Sequences: rename them"
        )


def _layout(value: Any, path: KeyPath, row_lists: Collection[KeyPath]) -> _Layout:
    """The columns of `value`, nested by their names."""
    if path in row_lists and value:
        return _Leaf(path, list(value))
    if isinstance(value, Sequences):
        return _sequences_layout(value, path)
    if (node := node_of(value)) is None:
        return _Leaf(path, unwrap(value))
    names = [str(name).encode(errors="backslashreplace").decode() for name in node.names]
    for name, uses in Counter(names).items():
        if uses > 1:
            raise ShapeError(f"{format_path(path)} has {uses} keys that read {name!r}: rename one")
    if SEQUENCE_ID in names and SEQUENCE_STEP in names:
        _refuse_reserved([SEQUENCE_ID, SEQUENCE_STEP], path)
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
        path: len(value) if isinstance(value, list | pa.Array) else count_rows(value)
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
    if isinstance(layout, _Built):
        return pa.LargeListArray.from_arrays([0, len(value)], value) if rows is None else value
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
    element = pa.bool_() if flat.dtype.kind == "b" else arrow_type(flat.dtype)
    missing = np.ma.getmaskarray(array).reshape(-1) if is_masked(array) else np.False_
    if pa.types.is_temporal(element):
        missing = missing | np.isnat(flat)
    valid = pa.py_buffer(np.packbits(~missing, bitorder="little")) if missing.any() else None
    stored = np.packbits(flat, bitorder="little") if flat.dtype.kind == "b" else flat
    data = pa.foreign_buffer(stored.ctypes.data, stored.nbytes, base=stored)
    column = pa.Array.from_buffers(element, flat.size, [valid, data])
    if array.ndim > 1:
        row = pa.list_(element, math.prod(array.shape[1:]))
        column = pa.Array.from_buffers(row, len(array), [None], children=[column])
        return pa.fixed_shape_tensor(element, array.shape[1:]).wrap_array(column)
    return column


def _from_objects(entries: list[Any]) -> pa.Array | None:
    classes = set(map(type, entries)) - {type(None)}
    if len(classes) == 1 and (kind := leaf_kinds.BY_CLASS.get(classes.pop())):
        data = [None if entry is None else kind.to_bytes(entry) for entry in entries]
        return pa.array(data, pa.binary(kind.dtype.itemsize)).view(kind.arrow_type)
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
