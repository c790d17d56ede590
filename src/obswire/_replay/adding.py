"""Adding steps that a table has refused as they are: they are stored in chunks."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from obswire._replay.native import Table
from obswire._replay.survey import Incoming
from obswire._values.arrays import object_array, unwrap
from obswire._values.lists import is_list
from obswire._values.tree import children, map_children, map_leaves

Priorities = NDArray[np.float64] | None
_MOST_PADDED = 2**14  # characters


def store(table: Table, steps: Incoming, count: int, priorities: Priorities) -> None:
    """Store `steps`, which a survey has found the table to hold."""
    if not steps.batched:
        _check(table.put_each(list(steps.values), priorities))
        return
    table.storage.reserve(count)
    size, (columns,) = table.layout.chunk_rows, steps.values
    if count > size:
        columns = map_leaves(unwrap, columns)
    for start in range(0, count, size):
        rows = slice(start, start + size)
        chunk = _cut(columns, rows) if count > size else columns
        _check(table.put(chunk, True, None if priorities is None else priorities[rows], False))


def with_text_unpadded(columns: Any, is_outermost: bool = True) -> Any:
    """`columns`, with an object array for each list of text that would be a large string array."""
    if is_list(columns) and columns and isinstance(columns[0], str):
        longest = max(len(entry) for entry in columns if isinstance(entry, str))
        is_large = longest * len(columns) > _MOST_PADDED
        return object_array(list(columns)) if is_large else columns
    is_rows = isinstance(columns, list) or (is_list(columns) and not is_outermost)
    if is_rows or (pairs := children(columns)) is None:
        return columns
    changed = {key: new for key, old in pairs if (new := with_text_unpadded(old, False)) is not old}
    return map_children(changed.get, columns) if changed else columns


def _cut(columns: Any, rows: slice) -> Any:
    return map_leaves(lambda leaf: None if leaf is None else leaf[rows], columns)


def _check(is_stored: bool) -> None:
    if not is_stored:
        raise RuntimeError("the steps were changed while they were being stored")
