"""Reading the batches of a stream quickly, since they all have one schema.

`read_table` reads the first. If all that it gave are plain arrays of a batch's own numbers, their
places are remembered, and later batches are only looked up there.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from obswire._batch.native import arrays_at
from obswire._batch.tables import notes
from obswire._batch.tables.leaves import NUMBERS
from obswire._batch.tables.reading import read_table
from obswire._tree.native import TreeSpec, spec_of
from obswire._tree.tree import leaves

_MOST_SCHEMAS = 8
_DTYPES = NUMBERS | {pa.bool_().id: np.dtype(bool)}
_OFFSET_BYTES = {pa.FixedSizeListArray: 0, pa.ListArray: 4, pa.LargeListArray: 8}

ArrowPath = tuple[tuple[int, int, int], ...]
"""For each struct or list on the way to some numbers: the index of the child to go to, the child's
rows for each row of its parent, and the bytes of one list offset, or 0 if there are none."""


class Place(NamedTuple):
    path: ArrowPath
    dtype: np.dtype[Any]
    row_shape: tuple[int, ...]


class _Shortcut(NamedTuple):
    spec: TreeSpec
    places: tuple[Place, ...]

    def read(self, batch: pa.RecordBatch) -> Any:
        """None if only `read_table` can read `batch`, or say what is wrong with it."""
        try:
            batch.validate()  # The C interface does not give the sizes of buffers.
        except pa.ArrowException:
            return None
        arrays = arrays_at(batch, self.places) if batch.is_cpu else None
        return None if arrays is None else self.spec.unflatten(arrays)


_recent: tuple[tuple[pa.Schema, _Shortcut | None], ...] = ()  # Never changed, so threads share it.


def read_batch(batch: pa.RecordBatch) -> Any:
    """`read_table(batch, as_steps=True)`, for a batch that has rows."""
    global _recent
    schema = batch.schema
    for known, shortcut in _recent:
        if schema.equals(known, True):
            value = shortcut and shortcut.read(batch)
            return read_table(batch, as_steps=True) if value is None else value
    value = read_table(batch, as_steps=True)
    _recent = ((schema, _shortcut_to(value, batch)), *_recent[: _MOST_SCHEMAS - 1])
    return value


def _shortcut_to(value: Any, batch: pa.RecordBatch) -> _Shortcut | None:
    """One that finds `value` in `batch`, if there is any."""
    arrays, places = [leaf for _, leaf in leaves(value)], []
    try:
        for array, (path, dtype) in zip(arrays, _numbers(batch.to_struct_array(), ()), strict=True):
            is_plain = type(array) is np.ndarray and array.dtype == dtype
            if not is_plain or array.size != len(batch) * math.prod(size for _, size, _ in path):
                return None
            places.append(Place(path, dtype, array.shape[1:]))
        shortcut = _Shortcut(spec_of(value), tuple(places))
    except ValueError:
        return None
    if (found := shortcut.read(batch)) is None:
        return None
    return shortcut if all(map(_is_same, arrays, (leaf for _, leaf in leaves(found)))) else None


def _numbers(array: pa.Array, path: ArrowPath) -> Iterator[tuple[ArrowPath, np.dtype[Any]]]:
    """Each array of numbers or bools in `array`. Raises `ValueError` at anything else."""
    if isinstance(array, pa.FixedShapeTensorArray):
        array = array.storage
    if array.type.id in _DTYPES:
        yield path, _DTYPES[array.type.id]
    elif type(array) in _OFFSET_BYTES and len(inner := array.flatten()):
        step = 0, len(inner) // len(array), _OFFSET_BYTES[type(array)]
        yield from _numbers(inner, (*path, step))
    elif isinstance(array, pa.StructArray) and array.type.num_fields:
        for index, (field, child) in enumerate(zip(array.type, array.flatten(), strict=True)):
            if "dtype" in notes.from_metadata(field.metadata):
                raise ValueError("whether a noted dtype applies depends on the values")
            yield from _numbers(child, (*path, (index, 1, 0)))
    else:
        raise ValueError(f"{array.type} is not read as plain numbers")


def _is_same(array: Any, other: Any) -> bool:
    if array.dtype == bool:  # Bits are unpacked, so these are copies.
        return bool(array.flags.c_contiguous and np.array_equal(array, other))
    return bool(array.__array_interface__ == other.__array_interface__)
