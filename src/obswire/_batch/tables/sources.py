"""What counts as a table: pyarrow's own, data frames, and anything that gives an Arrow stream."""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from obswire._batch.lent import Lent
from obswire._batch.tables.columns import NotedColumn, column_names, leaf_column, struct_of
from obswire._errors import ShapeError
from obswire._tree.arrays import is_array

_SMALL_CHUNK_BYTES = 2**16


def is_table(value: Any) -> bool:
    """A `Batch` and a pandas series give Arrow streams too, but are read as values."""
    has_stream = hasattr(type(value), "__arrow_c_stream__")
    return has_stream and not (isinstance(value, Lent) or is_array(value))


def is_in_memory(source: Any) -> bool:
    """Whether `source` has all its rows at hand, which a stream need not."""
    is_frame = _is_frame(source, "pandas") or _is_frame(source, "polars")
    return is_frame or isinstance(source, pa.Table | pa.RecordBatch)


def whole_table(source: Any) -> pa.Table:
    """All the rows of `source`, for which `is_table` holds."""
    if isinstance(source, pa.Table):
        return source
    if isinstance(source, pa.RecordBatch):
        return pa.Table.from_batches([source])
    if _is_frame(source, "pandas"):
        return _from_pandas(source)
    return pa.RecordBatchReader.from_stream(source).read_all()


def pieces_of(source: Any) -> Iterator[list[pa.RecordBatch]]:
    """The rows of `source`: all at once if it is in memory, and of a stream one batch at a time."""
    if isinstance(source, pa.RecordBatch):
        yield [source]
    elif is_in_memory(source):
        table = whole_table(source)
        batches = table.to_batches()
        if len(batches) > 1 and table.get_total_buffer_size() < len(batches) * _SMALL_CHUNK_BYTES:
            batches = table.combine_chunks().to_batches()  # That costs less than a look at each.
        yield batches
    else:
        is_reader = isinstance(source, pa.RecordBatchReader)  # Its errors then keep their classes.
        for batch in source if is_reader else pa.RecordBatchReader.from_stream(source):
            yield [batch]


def _is_frame(source: Any, library: str) -> bool:
    return isinstance(source, getattr(sys.modules.get(library), "DataFrame", ()))


def _from_pandas(frame: Any) -> pa.Table:
    """pyarrow's own conversion would turn NaN into null, and refuse cells of several axes."""
    index = frame.index
    levels = [(name, index.get_level_values(at)) for at, name in enumerate(index.names)]
    pairs = [*frame.items(), *(pair for pair in levels if pair[0] not in (None, *frame.columns))]
    try:
        names = column_names(name for name, _ in pairs)
    except ValueError as error:
        raise ShapeError(f"the data frame makes no table, since {error}") from None
    members = {}
    for name, (_, series) in zip(names, pairs, strict=True):
        try:
            members[name] = _from_series(series)
        except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
            raise ShapeError(f"table[{name!r}] cannot be read: {error}") from None
    struct, _ = struct_of(members, {})
    return pa.table({}) if struct is None else pa.Table.from_struct_array(struct)


def _from_series(series: Any) -> NotedColumn:
    if not isinstance(series.dtype, np.dtype):
        array = pa.array(series)
        return NotedColumn(
            array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array, {}
        )
    values = series.to_numpy()
    if not values.dtype.hasobject:
        return leaf_column(values)
    is_nan = np.array([isinstance(cell, float) for cell in values], bool)
    are_numbers = all(isinstance(cell, int | float | None) for cell in values)
    missing = np.asarray(series.isna()) & ~(is_nan & are_numbers)  # Among texts, NaN is no number.
    array, note = leaf_column(np.where(missing, None, values))
    note.pop("objects", None)  # A frame has no other way to hold an axis.
    return NotedColumn(array, note)
