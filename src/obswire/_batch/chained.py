"""The rule for lists in `concat`, which chains rows into one list and joins columns one by one.

A list has the same reading in every item. Since `concat` lets leaves differ in their rows, a list
may go by any of them, and arrays of one row, such as a starting state, always fit as columns.
"""

from collections.abc import Sequence, Set
from typing import Any, NamedTuple

from obswire._batch import lists
from obswire._tree.arrays import count_rows
from obswire._tree.tree import KeyPath, leaves


class _Reader(lists.Reader):
    def counts_as_columns(self, part: Any, path: KeyPath) -> lists.Counts:
        counts = super().counts_as_columns(part, path)
        if not (isinstance(part, list) and counts and 1 in counts):
            return counts
        is_state = all(count_rows(leaf) in (1, None) for _, leaf in leaves(part))
        return None if is_state else counts


class Readings(NamedTuple):
    """What a list can hold."""

    rows: bool
    columns: bool


class Context(NamedTuple):
    """What the rest of an item tells about its lists."""

    counts: Set[int] = frozenset()
    """The numbers of rows that the item may have. It is empty if nothing tells."""
    reader: lists.Reader = _Reader()

    def readings(self, entries: Sequence[Any], path: KeyPath) -> Readings:
        rows = self.reader.may_be_rows(entries, path)
        columns = self.reader.may_be_columns(entries, path)
        if not (rows and columns and entries and self.counts):
            return Readings(rows, columns)
        inner = self.reader.counts_as_columns(entries, path)
        return Readings(len(entries) in self.counts, inner is None or bool(inner & self.counts))


def context_of(batch: Any) -> Context:
    parts = list(lists.outer_parts(batch))
    if not any(map(lists.is_list, parts)):
        return Context()
    if lists.is_zipped(batch):
        return Context(reader=_Reader(zipped_at=()))
    if isinstance(batch, tuple):
        parts = [part for entry in batch for part in lists.outer_parts(entry)]
    if len(parts) < 2:
        return Context()
    sizes = [len(part) if lists.is_plainly_rows(part) else count_rows(part) for part in parts]
    return Context(_Reader().counts(batch, ()) or {size for size in sizes if size is not None})


def exact_context(steps: Any, count: int, path: KeyPath) -> Context:
    """The context of `steps` at `path`, in which every leaf is known to have `count` rows."""
    return Context({count}, lists.Reader(zipped_at=path if lists.is_zipped(steps) else None))
