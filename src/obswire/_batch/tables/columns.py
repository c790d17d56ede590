"""One leaf as an Arrow column, with the note that brings it back."""

import math
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from obswire._batch.tables.notes import Note, spell_dtype, to_metadata
from obswire._tree import leaf_kinds
from obswire._tree.arrays import as_array, has_rows, is_array, is_jagged, is_masked, is_tensor
from obswire._tree.arrow_types import arrow_type
from obswire._tree.narrow_floats import widen
from obswire._tree.tree import Form, Node, node_of


class NotedColumn(NamedTuple):
    """`array` is None for a container without leaves: not every reader takes an empty struct."""

    array: pa.Array | None
    note: Note


def column_names(keys: Iterable[Any]) -> list[str]:
    """Raises `ValueError` if two keys would have one name."""
    names = [str(key).encode(errors="backslashreplace").decode() for key in keys]
    for name, uses in Counter(names).items():
        if uses > 1:
            raise ValueError(f"it has {uses} keys that read {name!r}: rename one")
    return names


def container_note(node: Node) -> Note:
    """Containers with named fields need none, since they come back as dicts."""
    if node.form is Form.SEQUENCE and not hasattr(node.kind, "_fields"):
        return {"container": "list" if issubclass(node.kind, list) else "tuple"}
    return _keys_note(node.names)


def _keys_note(keys: Iterable[Any]) -> Note:
    numbers = [int(key) for key in keys if type(key) is int or isinstance(key, np.integer)]
    return {"int_keys": numbers} if numbers else {}


def struct_of(
    members: dict[str, NotedColumn], note: Note, missing: NDArray[np.bool_] | None = None
) -> NotedColumn:
    """The column of a container, which is null in the `missing` rows."""
    fields, arrays, omitted = [], [], []
    for position, (name, (array, its_note)) in enumerate(members.items()):
        if array is None:
            omitted.append([position, name, its_note])
        else:
            fields.append(pa.field(name, array.type, metadata=to_metadata(its_note)))
            arrays.append(array)
    note = note | {"omitted": omitted} if omitted else note
    struct = (
        pa.StructArray.from_arrays(arrays, fields=fields, mask=_mask(missing)) if arrays else None
    )
    return NotedColumn(struct, note)


def lists_of(values: pa.Array, lengths: Any, missing: NDArray[np.bool_] | None = None) -> pa.Array:
    """`values` cut into lists of these `lengths`, with no copy."""
    offsets = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
    return pa.LargeListArray.from_arrays(offsets, values, mask=_mask(missing))


def _mask(missing: NDArray[np.bool_] | None) -> pa.Array | None:
    return pa.array(missing) if missing is not None and missing.any() else None


def leaf_column(leaf: Any, is_one_row: bool = False) -> NotedColumn:
    """The column for an array, a jagged tensor or a list of rows; or for any leaf as one row."""
    if isinstance(leaf, list) or is_jagged(leaf):
        rows = leaf if isinstance(leaf, list) else list(leaf.unbind())
        array, note = _from_entries([rows] if is_one_row else rows)
        are_arrays = not is_one_row and any(map(has_rows, rows))  # Their lengths may differ.
        return NotedColumn(array, note | {"objects": True} if are_arrays else note)
    values = _as_numpy(leaf)
    if is_one_row and values.dtype.kind == "O" and not values.ndim:
        return _from_entries([values.item()])
    values = values[None] if is_one_row else values
    array, note = _from_array(values.reshape(-1))
    if values.ndim == 1 or array is None:
        return NotedColumn(array, note)
    if values.dtype.kind in "OUT" or 0 in values.shape[1:]:  # Parquet has no list of size 0.
        return NotedColumn(_nested(array, values.shape), note | {"shape": values.shape[1:]})
    if pa.types.is_temporal(array.type):  # Where Parquet changes the unit, it drops the shape.
        note = note | {"shape": values.shape[1:]}
    row = pa.list_(array.type, math.prod(values.shape[1:]))
    rows = pa.Array.from_buffers(row, len(values), [None], children=[array])
    return NotedColumn(pa.fixed_shape_tensor(array.type, values.shape[1:]).wrap_array(rows), note)


def _as_numpy(leaf: Any) -> NDArray[Any]:
    if is_masked(leaf):
        return leaf  # type: ignore[no-any-return]
    array = as_array(leaf.to_dense() if is_tensor(leaf) else leaf)
    if is_tensor(leaf) and array.dtype.hasobject:
        raise TypeError(f"no array has dtype {leaf.dtype}")
    return array


def _nested(flat: pa.Array, shape: Sequence[int]) -> pa.Array:
    """The elements of an array of `shape`, as a list for each axis after the first."""
    for axis in reversed(range(1, len(shape))):
        flat = lists_of(flat, np.full(math.prod(shape[:axis]), shape[axis]))
    return flat


def _from_array(values: NDArray[Any]) -> NotedColumn:
    """The column for a 1-d array. It is not copied if Arrow lays its dtype out as numpy does."""
    dtype = values.dtype
    note: Note = {"masked": True} if is_masked(values) else {}
    if dtype.kind == "O":
        array, more = _from_entries(values.tolist())
        return NotedColumn(array, more | {"objects": True})
    if dtype.kind in "UT":
        _check_unicode(values)
        texts = pa.array(values.tolist(), pa.string())
        if isinstance(texts, pa.ChunkedArray):  # They are over 2 GiB.
            texts = texts.cast(pa.large_string()).combine_chunks()
        return NotedColumn(texts, note | {"dtype": spell_dtype(dtype)})
    flat = np.require(np.asarray(values), widen(dtype).newbyteorder("="), ["C", "A"])
    element = pa.bool_() if dtype.kind == "b" else arrow_type(flat.dtype)
    missing = np.ma.getmaskarray(values) if is_masked(values) else np.False_
    if is_time := pa.types.is_temporal(element):
        missing = missing | np.isnat(flat)
    if is_time or flat.dtype != dtype or not pa.types.is_primitive(element):
        note["dtype"] = spell_dtype(dtype)
    valid = pa.py_buffer(np.packbits(~missing, bitorder="little")) if missing.any() else None
    stored = np.packbits(flat, bitorder="little") if dtype.kind == "b" else flat
    data = pa.foreign_buffer(stored.ctypes.data, stored.nbytes, base=stored)
    return NotedColumn(pa.Array.from_buffers(element, flat.size, [valid, data]), note)


def _check_unicode(texts: NDArray[Any]) -> None:
    """numpy does not check its text, and a damaged message could make it raise SystemError."""
    if texts.dtype.kind == "U" and texts.size and texts.itemsize:
        codes = np.frombuffer(texts.tobytes(), np.dtype("u4").newbyteorder(texts.dtype.byteorder))
        if codes.max() > sys.maxunicode:
            raise ValueError("its text is not Unicode")


def _from_entries(entries: list[Any]) -> NotedColumn:
    """The column for one object in each row. None is null, and arrays keep their dtype."""
    present = [entry for entry in entries if entry is not None]
    classes = set(map(type, present))
    if classes == {int} and not -(2**63) <= min(present) <= max(present) < 2**63:
        digits = [None if entry is None else str(entry) for entry in entries]
        return NotedColumn(_inferred(digits), {"ints": True})
    if classes <= {bool, int, float, str, bytes}:
        return NotedColumn(_inferred(entries), {})
    if len(classes) == 1 and (kind := leaf_kinds.BY_CLASS.get(type(present[0]))):
        data = [None if entry is None else kind.to_bytes(entry) for entry in entries]
        return NotedColumn(pa.array(data, pa.binary(kind.dtype.itemsize)).view(kind.arrow_type), {})
    missing = np.array([entry is None for entry in entries])
    if all(is_array(entry) or isinstance(entry, np.generic) for entry in present):
        if (column := _from_like_arrays(present, missing)) is not None:
            return column
    elif (column := _from_containers(entries, present, missing)) is not None:
        return column
    if all(isinstance(entry, list | tuple) or has_rows(entry) for entry in present):
        rows = [[] if entry is None else _rows_of(entry) for entry in entries]
        values, note = _from_entries(list(chain.from_iterable(rows)))
        values = pa.nulls(sum(map(len, rows))) if values is None else values
        return NotedColumn(lists_of(values, list(map(len, rows)), missing), note)
    plain = [
        _as_numpy(e).tolist() if is_array(e) or isinstance(e, np.generic) else e for e in entries
    ]
    return NotedColumn(_inferred(plain), {})


def _inferred(entries: list[Any]) -> pa.Array:
    array = pa.array(entries)
    if isinstance(array, pa.ChunkedArray):  # Texts or bytes of over 2 GiB.
        large = pa.large_string() if pa.types.is_string(array.type) else pa.large_binary()
        return array.cast(large).combine_chunks()
    return array


def _rows_of(entry: Any) -> list[Any]:
    if isinstance(entry, list | tuple) or is_jagged(entry):
        return list(entry.unbind() if is_jagged(entry) else entry)
    return entry.tolist() if is_masked(entry) else list(_as_numpy(entry))


def _from_like_arrays(present: list[Any], missing: NDArray[np.bool_]) -> NotedColumn | None:
    """None unless the entries have one dtype, and differ at most in their first axis."""
    if any(is_jagged(entry) or is_masked(entry) for entry in present):
        return None
    arrays = [
        as_array(entry) if isinstance(entry, np.generic) else _as_numpy(entry) for entry in present
    ]
    sized = [array for array in arrays if array.shape != (0,)] or arrays  # `np.array([])` fits any.
    if len({(array.dtype, array.ndim, array.shape[1:]) for array in sized}) > 1:
        return None
    if sized[0].ndim == 0:
        if len(sized) < len(arrays):
            return None
        values, note = _from_array(np.stack(arrays))
        rows = pa.array(np.cumsum(~missing) - 1, mask=missing)
        return NotedColumn(None if values is None else values.take(rows), note)
    joined, lengths = np.concatenate(sized), np.zeros(len(missing), np.int64)
    lengths[~missing] = list(map(len, arrays))
    values, note = _from_array(joined.reshape(-1))
    values = pa.nulls(joined.size) if values is None else values
    return NotedColumn(lists_of(_nested(values, joined.shape), lengths, missing), note)


def _from_containers(
    entries: list[Any], present: list[Any], missing: NDArray[np.bool_]
) -> NotedColumn | None:
    """A struct with each key that any entry has. None if they are not all such containers."""
    nodes = [node_of(entry) for entry in present]
    contents, kinds = [], set()
    for entry, node in zip(present, nodes, strict=True):
        if node is None or isinstance(entry, list):
            return None
        kinds.add(len(entry) if type(entry) is tuple else None)
        contents.append(dict(zip(node.names, (part for _, part in node.pairs(entry)), strict=True)))
    if len(kinds) > 1:  # Tuples of several lengths are lists.
        return None
    keys = list(dict.fromkeys(chain.from_iterable(contents)))
    given = iter(contents)
    rows = [{} if entry is None else next(given) for entry in entries]
    members = [_from_entries([row.get(key) for row in rows]) for key in keys]
    note = _keys_note(keys) if kinds == {None} else {"container": "tuple"}
    return struct_of(dict(zip(column_names(keys), members, strict=True)), note, missing)
