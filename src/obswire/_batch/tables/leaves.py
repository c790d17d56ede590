"""Arrow arrays that hold no lists or structs as numpy arrays, and nulls as None."""

import contextlib
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from obswire._batch.collectors import join_atoms
from obswire._batch.tables import notes
from obswire._batch.tables.notes import Note
from obswire._tree.arrays import object_array
from obswire._tree.narrow_floats import widen
from obswire._tree.tree import node_of

_IN_PLACE_OF_VIEWS = {
    pa.string_view().id: pa.large_string(),
    pa.binary_view().id: pa.large_binary(),
}
NUMBERS = {
    pa.from_numpy_dtype(np.dtype(code)).id: np.dtype(code)
    for code in ("i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8")
}
_PYTHONS_OWN = (np.dtype(bool), np.dtype(np.int64), np.dtype(np.float64))


def one_chunk(column: Any) -> pa.Array:
    if not isinstance(column, pa.ChunkedArray):
        return column
    if column.num_chunks == 0:
        return pa.nulls(0, column.type)
    if column.num_chunks > 1 and column.type in (pa.string(), pa.binary()):  # They may pass 2 GiB.
        column = column.cast(pa.large_string() if column.type == pa.string() else pa.large_binary())
    return column.chunk(0) if column.num_chunks == 1 else pa.concat_arrays(column.chunks)


def without_views(array: pa.Array) -> pa.Array:
    """Arrow cannot choose rows of string views, which polars has for all texts."""
    return array if (kind := _plain_type(array.type)) == array.type else array.cast(kind)


def _plain_type(kind: pa.DataType) -> pa.DataType:
    fields = [kind.field(index) for index in range(kind.num_fields)]
    changed = [field.with_type(_plain_type(field.type)) for field in fields]
    if changed == fields:
        return _IN_PLACE_OF_VIEWS.get(kind.id, kind)
    if pa.types.is_fixed_size_list(kind):
        return pa.list_(changed[0], kind.list_size)
    return pa.struct(changed) if pa.types.is_struct(kind) else pa.large_list(changed[0])


def read_leaf(array: pa.Array, note: Note) -> Any:
    """An array that holds no lists or structs."""
    dtype = notes.parse_dtype(note["dtype"]) if "dtype" in note else None
    is_masked = note.get("masked", False)
    if note.get("ints"):
        return object_array([None if text is None else int(text) for text in array.to_pylist()])
    if pa.types.is_decimal(array.type) and not note.get("objects"):
        array = _as_numbers(array)
    if not array.null_count:
        values = _values(array, dtype)
        return np.ma.array(values, mask=False) if is_masked else values
    array = without_views(array)
    values, is_valid = _values(array.drop_null(), dtype), _bools(array.is_valid())
    has_nat = dtype is not None and values.dtype.kind in "mM" and not note.get("objects")
    if not (is_masked or has_nat):
        return with_nones(rows_of(values, len(values)), array)
    filled = np.zeros(len(array), values.dtype)
    if has_nat:
        filled[:] = "NaT"
    filled[is_valid] = values
    return np.ma.array(filled, mask=~is_valid) if is_masked else filled


def _as_numbers(decimals: pa.Array) -> pa.Array:
    """SQL gives decimals for `1.0` and for a sum of ints. Any whose digits would change stay so."""
    with contextlib.suppress(pa.ArrowInvalid):
        if decimals.type.scale <= 0:
            return decimals.cast(pa.int64())
        floats = decimals.cast(pa.string()).cast(pa.float64())  # A direct cast rounds twice.
        if floats.cast(pa.string()).cast(decimals.type).equals(decimals):
            return floats
    return decimals


def _view(array: pa.Array, dtype: np.dtype[Any]) -> NDArray[Any]:
    """The elements' own memory. pyarrow's `to_numpy` would import pandas."""
    data = memoryview(array.buffers()[1] or b"").toreadonly()
    return np.ndarray(len(array), dtype, data, array.offset * dtype.itemsize if len(array) else 0)


def unpack_bits(packed: NDArray[np.uint8], start: int, count: int) -> NDArray[np.bool_]:
    """numpy does this several times as fast as pyarrow."""
    first, skipped = divmod(start, 8)
    bits = np.unpackbits(packed[first:], count=skipped + count, bitorder="little")
    return bits[skipped:].view(np.bool_)


def _bools(array: pa.BooleanArray) -> NDArray[np.bool_]:
    return unpack_bits(np.frombuffer(array.buffers()[1] or b"", np.uint8), array.offset, len(array))


def _values(array: pa.Array, dtype: np.dtype[Any] | None) -> NDArray[Any]:
    """An array without nulls, in the `dtype` of its note if that changes no value."""
    kind = array.type
    if pa.types.is_boolean(kind):
        return _bools(array)
    if pa.types.is_fixed_size_binary(kind) and dtype is not None and not dtype.hasobject:
        stored = widen(dtype).newbyteorder("=")
        if stored.itemsize == kind.byte_width:
            return _view(array, stored).astype(dtype, copy=False)
    if kind.id in NUMBERS:
        values = _view(array, NUMBERS[kind.id])
    elif pa.types.is_timestamp(kind) or pa.types.is_date(kind) or pa.types.is_duration(kind):
        values = array.to_numpy(zero_copy_only=False)
    else:
        entries = array.to_pylist()
        if dtype is None or dtype.kind not in "UT" or not all(type(e) is str for e in entries):
            return object_array(entries)
        return _texts(entries, dtype)
    if dtype is None or dtype == values.dtype or widen(dtype).kind != values.dtype.kind:
        return values
    with np.errstate(all="ignore"):
        cast = values.astype(dtype)
        is_same = np.array_equal(cast.astype(values.dtype), values, equal_nan=True)
    return cast if is_same else values


def _texts(entries: list[str], dtype: np.dtype[Any]) -> NDArray[Any]:
    """An array of `dtype`, or a wider one if a text needs that."""
    if dtype.kind == "T" or not entries:
        return np.array(entries, dtype)
    texts: NDArray[Any] = join_atoms(entries)
    return texts.astype(dtype) if np.can_cast(texts.dtype, dtype) else texts


def with_nones(rows: list[Any], array: pa.Array) -> NDArray[Any]:
    """An object array of the `rows` at which `array` is not null, with None between them."""
    entries = np.full(len(array), None)
    entries[_bools(array.is_valid())] = object_array(rows)
    return entries


def rows_of(value: Any, count: int) -> list[Any]:
    """Each row of a column. Numbers are Python's own where that loses no dtype."""
    if value is None:
        return [None] * count
    if (node := node_of(value)) is None:
        is_plain = value.ndim == 1 and (value.dtype in _PYTHONS_OWN or value.dtype.kind in "UT")
        return list(value.tolist() if is_plain else value)
    columns = [rows_of(child, count) for _, child in node.pairs(value)]
    return [node.build([column[row] for column in columns]) for row in range(count)]
