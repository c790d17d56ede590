"""Adding steps that a table has refused as they are: they are stored in chunks."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from obswire._replay.native import Table
from obswire._replay.survey import Incoming
from obswire._tree.arrays import count_rows, unwrap
from obswire._tree.tree import leaves, map_leaves

Priorities = NDArray[np.float64] | None


def store(table: Table, steps: Incoming, count: int, priorities: Priorities) -> None:
    """Store `steps`, which a survey has found the table to hold."""
    if not steps.batched:
        _check(table.put_each(list(steps.values), priorities))
        return
    table.storage.reserve(count)
    size, done = table.layout.chunk_rows, 0
    for columns in steps.values:
        count = batch_rows(columns)
        own = None if priorities is None else priorities[done : done + count]
        if count > size:
            columns = map_leaves(unwrap, columns)
        for start in range(0, count, size):
            rows = slice(start, start + size)
            chunk = _cut(columns, rows) if count > size else columns
            _check(table.put(chunk, True, None if own is None else own[rows], False))
        done += count


def batch_rows(columns: Any) -> int:
    """The number of steps in a batch whose leaves agree on it."""
    return next((count_rows(leaf) or 0 for _, leaf in leaves(columns) if leaf is not None), 0)


def _cut(columns: Any, rows: slice) -> Any:
    return map_leaves(lambda leaf: None if leaf is None else leaf[rows], columns)


def _check(is_stored: bool) -> None:
    if not is_stored:
        raise RuntimeError("the steps were changed while they were being stored")
