"""Drawing from several buffers as from one: what each must tell, and how their draws are joined."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from obswire._replay import draws, values, windows
from obswire._replay.buffer import ReplayBuffer
from obswire._replay.options import Options
from obswire._replay.windows import NStep
from obswire._tree.tree import map_leaves

_PROBES = 2048  # Steps that are tried, to estimate the share at which a sequence begins.
_LEAST_FOUND = 256


class Masses(NamedTuple):
    """A buffer's priorities in short. A step's mass is `priority ** alpha`, or 1 without alpha.

    Attributes:
        least: The least mass above 0, on which importance weights are based.
        highest: The highest priority so far, or -1.
    """

    total: float = 0.0
    least: float = math.inf
    highest: float = -1.0


def masses_of(buffer: ReplayBuffer) -> Masses:
    with buffer._lock:
        if buffer._table is None:
            return Masses()
        if (prioritized := buffer._table.prioritized) is None:
            return Masses(len(buffer), 1.0)
        tree = prioritized.tree
        return Masses(tree.total, tree.least if tree.total else math.inf, prioritized.highest)


def raise_highest(buffer: ReplayBuffer, highest: float) -> None:
    """Make the default priority at least `highest`, which another buffer has been given."""
    with buffer._lock:
        if buffer._table is not None and (prioritized := buffer._table.prioritized) is not None:
            prioritized.highest = max(prioritized.highest, highest)


def sequence_mass(buffer: ReplayBuffer, length: int, n_step: NStep | None) -> float:
    """The total mass of the steps at which `length` steps in a row begin.

    In a large buffer where many do, it is estimated from a sample.
    """
    total = masses_of(buffer).total
    with buffer._lock:
        table = buffer._table
        if table is None or table.links is None or not total:
            return 0.0
        keys = windows.ENDS if n_step is None else n_step.ends
        ends = tuple(table.storage.columns[i] for i in windows.end_columns(table.layout, keys))
        if len(buffer) > 8 * _PROBES:
            lengths = table.links.lengths(draws.pick(table, _PROBES), length, ends)
            if (found := int(np.count_nonzero(lengths == length))) >= _LEAST_FOUND:
                return total * found / _PROBES
        return float(table.selector.masses(table.links.window_starts(length, ends)).sum())


def steps_among(buffer: ReplayBuffer, ids: range | None, most_bytes: int) -> tuple[Any, range]:
    """A batch of the oldest steps among `ids`, or None if none is held; and the ids after those.

    With None for `ids`, they are those of the steps held now.
    """
    with buffer._lock:
        if (table := buffer._table) is None:
            return None, range(0)
        first = table.ring.first_id
        ids = (
            range(first, first + len(buffer))
            if ids is None
            else range(max(first, ids.start), ids.stop)
        )
        count = max(1, most_bytes // max(1, sum(field.nbytes for field in table.layout.fields)))
        indices = np.arange(len(ids[:count])) + (ids.start - first)
        return values.take(table, indices) if ids else None, ids[count:]


def join_unlike(
    parts: Sequence[Any], rows: NDArray[np.int64], options: Options, lengths: values.Lengths = None
) -> Any:
    """Those `rows` of the batches `parts`, end to end, nested as one buffer would have drawn them.

    It is for buffers that differ in which parts have been None, or which optional keys have come.
    For sequences, `rows` has two axes, as the parts do, and `lengths` says where padding begins.
    """
    if rows.ndim > 1:
        parts = [map_leaves(_end_to_end, part) for part in parts]
    joined = ReplayBuffer(steps=rows.size, fill=options.fill, optional=options.optional)
    joined._extend_by_batches(list(parts), None)
    return values.take(joined._filled_table(), rows, lengths)


def _end_to_end(leaf: Any) -> Any:
    return None if leaf is None else leaf.reshape(len(leaf) * leaf.shape[1], *leaf.shape[2:])
