"""What counts as a table: pyarrow's own, data frames, and anything that gives an Arrow stream."""

import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from obswire._batch.lent import Lent
from obswire._batch.tables.columns import NotedColumn, column_names, leaf_column, struct_of
from obswire._errors import ShapeError
from obswire._tree.arrays import describe, is_array

_SMALL_CHUNK_BYTES = 2**16
# What gives its rows only by a method of its own: the class, and how to get an Arrow stream of it.
_UNOPENED: dict[tuple[str, str], Callable[[Any], Any]] = {
    ("pyarrow.dataset", "Dataset"): lambda dataset: dataset.scanner().to_reader(),
    ("pyarrow.dataset", "Scanner"): lambda scanner: scanner.to_reader(),
    ("pyarrow.parquet", "ParquetFile"): lambda file: pa.RecordBatchReader.from_batches(
        file.schema_arrow, file.iter_batches()
    ),
    ("polars", "LazyFrame"): lambda frame: frame.collect(),
}


def is_table(value: Any) -> bool:
    """A `Batch` and a pandas series give Arrow streams too, but are read as values."""
    if hasattr(type(value), "__arrow_c_stream__"):
        return not (isinstance(value, Lent) or is_array(value))
    return type(value) is not dict and any(_is_instance(value, *kind) for kind in _UNOPENED)


def refuse_path(value: Any, name: str) -> None:
    """A text is iterable, and would otherwise be read letter by letter."""
    if isinstance(value, str | bytes | os.PathLike):
        raise TypeError(
            f"{name} is {describe(value)}. If it names Parquet files, give "
            "pyarrow.parquet.read_table(path) or pyarrow.dataset.dataset(path)"
        )


def is_in_memory(source: Any) -> bool:
    """Whether `source` has all its rows at hand, which a stream need not."""
    is_frame = any(_is_instance(source, library, "DataFrame") for library in ("pandas", "polars"))
    return is_frame or isinstance(source, pa.Table | pa.RecordBatch)


def whole_table(source: Any) -> pa.Table:
    """All the rows of `source`, for which `is_table` holds."""
    if isinstance(source, pa.Table):
        return source
    if isinstance(source, pa.RecordBatch):
        return pa.Table.from_batches([source])
    if _is_instance(source, "pandas", "DataFrame"):
        return _from_pandas(source)
    return _reader_of(source).read_all()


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
        yield from ([batch] for batch in _reader_of(source))


def _reader_of(source: Any) -> pa.RecordBatchReader:
    for kind, open_stream in _UNOPENED.items():
        if _is_instance(source, *kind):
            source = open_stream(source)
    is_reader = isinstance(source, pa.RecordBatchReader)  # Its errors then keep their classes.
    return source if is_reader else pa.RecordBatchReader.from_stream(source)


def _is_instance(source: Any, module: str, name: str) -> bool:
    """Without importing that module."""
    return isinstance(source, getattr(sys.modules.get(module), name, ()))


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
