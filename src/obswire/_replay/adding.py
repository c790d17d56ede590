"""Adding steps that a table has refused as they are: they are stored in chunks."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from obswire._replay.native import Table
from obswire._replay.survey import Incoming
from obswire._tree.arrays import unwrap
from obswire._tree.tree import map_leaves

Priorities = NDArray[np.float64] | None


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


def _cut(columns: Any, rows: slice) -> Any:
    return map_leaves(lambda leaf: None if leaf is None else leaf[rows], columns)


def _check(is_stored: bool) -> None:
    if not is_stored:
        raise RuntimeError("the steps were changed while they were being stored")
