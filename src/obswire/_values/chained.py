"""The rule for lists as `concat` applies it: to several batches, whose leaves may differ in rows.

Rows are chained into one list. Columns are joined one by one.
"""

from collections.abc import Sequence, Set
from typing import Any, NamedTuple

from obswire._values import lists
from obswire._values.arrays import count_rows
from obswire._values.tree import KeyPath, children, format_path, leaves


class Context(NamedTuple):
    """What the rest of a batch tells about one of its lists."""

    counts: Set[int] = frozenset()
    """The numbers of rows that the batch may have. It is empty if nothing tells."""
    is_zipped: bool = False


Seen = Sequence[tuple[Sequence[Any], Context]]
"""The list that each batch has at one path."""


def context_of(batch: Any) -> Context:
    if isinstance(batch, list) or not any(map(lists.is_list, lists.outer_parts(batch))):
        return Context()
    parts = [part for _, child in children(batch) or () for part in lists.outer_parts(child)]
    counts = set() if len(parts) < 2 else lists.likely_counts(batch) or _plain_counts(parts)
    return Context(counts, lists.is_zipped(batch))


def _plain_counts(parts: list[Any]) -> set[int]:
    """The counts of those `parts` that can be read in only one way."""
    counts = {count for part in parts if (count := count_rows(part)) is not None}
    lengths = {len(p) for p in parts if lists.is_list(p) and lists.is_plainly_rows(p, ())}
    return counts or (lengths if len(lengths) == 1 else set())


def may_be_rows(seen: Seen, path: KeyPath) -> bool:
    """Whether nothing speaks against chaining the lists."""
    if any(isinstance(part, list) and lists.is_plainly_rows(part, path) for part, _ in seen):
        return True
    return all(_may_be_rows(part, context) for part, context in seen)


def _may_be_rows(part: Sequence[Any], context: Context) -> bool:
    if not lists.is_list(part) or (context.counts and len(part) not in context.counts):
        return False
    if isinstance(part, list) or context.is_zipped:
        return True
    is_supported = bool(context.counts) or lists.is_plainly_rows(part, ())
    return is_supported and lists.are_alike(part) and _inner_counts(part) != set()


def are_rows(seen: Seen, path: KeyPath, *, was_empty: bool) -> bool:
    """How to read lists that can be joined as columns. `was_empty` is whether a batch had `[]`.

    Raises:
        ShapeError: They can as well be chained.
    """
    if not may_be_rows(seen, path):
        return False
    if any(isinstance(part, list) and lists.is_plainly_rows(part, path) for part, _ in seen):
        return True
    if any(isinstance(part, tuple) and not context.is_zipped for part, context in seen):
        if all(_fit_as_columns(part, context) for part, context in seen):
            return False
    # The state that a rollout starts from has one row, however long the rollout is.
    elif not all(not c.counts or _fit_as_columns(p, c) or _inner_counts(p) == {1} for p, c in seen):
        return True
    elif not all(lists.are_alike(part) for part, _ in seen):
        return False
    elif was_empty:
        return True
    raise lists.two_readings(seen[0][0], format_path(path))


def holds_only_columns(batch: Any) -> bool:
    """Whether the lists of `batch` are columns, whatever the other batches are like."""
    context = context_of(batch)

    def visit(part: Any, path: KeyPath) -> bool:
        if lists.is_list(part) and may_be_rows([(part, context)], path):
            return False
        return all(visit(child, (*path, key)) for key, child in children(part) or ())

    return visit(batch, ())


def _fit_as_columns(entries: Sequence[Any], context: Context) -> bool:
    if _inner_counts(entries) <= context.counts:
        return True
    # The columns may be lists of rows themselves.
    return bool(lists.likely_counts(dict(enumerate(entries))) & context.counts)


def _inner_counts(entries: Sequence[Any]) -> set[int | None]:
    return {count_rows(leaf) for _, leaf in leaves(entries) if leaf is not None}
