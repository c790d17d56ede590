"""How to read a list in a batch: as a column with an entry per step, or as a container of columns.

Rewards, infos and token ids come as columns. A recurrent state `[h, c]` is a container.
"""

from collections.abc import Iterator, Mapping, Sequence, Set
from enum import Enum, auto
from typing import Any

from obswire._values.arrays import SCALARS, count_rows, dtype_of, has_rows, unwrap
from obswire._values.tree import KeyPath, children, format_path, leaves
from obswire._warnings import warn_caller

Rows = Set[int]
"""The numbers of rows that the other leaves of a batch have. It is empty if there are none."""


class Reading(Enum):
    COLUMN = auto()
    CONTAINER = auto()
    UNSURE = auto()
    """Both make sense. It is taken for a container."""


def rows_beside_lists(batch: Any) -> Rows:
    """The numbers of rows in the columns of `batch` that can be read in only one way."""
    columns = list(_plain_columns(batch, ()))
    if any(not (c is None or isinstance(c, list) or has_rows(c)) for c in columns):
        return set()  # With a scalar in it, this is a single step.
    if rows := {count for column in columns if (count := count_rows(column)) is not None}:
        return rows
    lengths = {len(column) for column in columns if isinstance(column, list)}
    return lengths if len(lengths) == 1 else set()


def _plain_columns(node: Any, path: KeyPath) -> Iterator[Any]:
    if isinstance(node, list):
        if is_plainly_column(node, path):
            yield node
    elif (pairs := children(node)) is not None:
        for key, child in pairs:
            yield from _plain_columns(child, (*path, key))
    else:
        yield node


def needs_rows(node: Any, path: KeyPath = ()) -> bool:
    """Whether `node` holds a list whose reading depends on the rows beside it."""
    if isinstance(node, list):
        return not is_plainly_column(node, path)
    return any(needs_rows(child, (*path, key)) for key, child in children(node) or ())


def is_plainly_column(entries: list[Any], path: KeyPath) -> bool:
    """Whether `entries` is a column whatever lies beside it: it has no arrays, or lists infos."""
    if set(map(type, entries)) <= SCALARS:
        return True
    are_arrays = [has_rows(leaf) for _, leaf in leaves(entries) if leaf is not None]
    if not any(are_arrays):
        return True
    if not all(isinstance(entry, Mapping) for entry in entries):
        return False
    is_named_so = bool(path) and path[-1] in ("info", "infos")
    return is_named_so or not all(are_arrays) or any(len(entry) == 0 for entry in entries)


def may_be_column(lists: Sequence[tuple[list[Any], Rows]], path: KeyPath) -> bool:
    """Whether nothing speaks against reading as columns the lists that batches have at `path`."""
    return all(not rows or len(entries) in rows for entries, rows in lists) or any(
        is_plainly_column(entries, path) for entries, _ in lists
    )


def read(lists: Sequence[tuple[list[Any], Rows]], path: KeyPath, *, strict: bool) -> Reading:
    """How to read the lists that some batches have at `path`. Their order does not matter.

    `strict` says that every column is known to have the batch's rows, as in `Sequences`. A list
    that can be a container is then taken for one without doubt.
    """
    if any(is_plainly_column(entries, path) for entries, _ in lists):
        return Reading.COLUMN
    if not may_be_column(lists, path):
        return Reading.CONTAINER
    if not any(rows for _, rows in lists):
        is_ragged = any(_is_ragged(entries) for entries, _ in lists)
        return Reading.UNSURE if is_ragged else Reading.CONTAINER
    inner = [(_inner_rows(entries), rows) for entries, rows in lists]
    if strict:
        return Reading.CONTAINER if all(own <= rows for own, rows in inner) else Reading.COLUMN
    # The state that a rollout starts from has one row, however long the rollout is.
    could_contain = all(own <= rows or own == {1} for own, rows in inner)
    return Reading.UNSURE if could_contain else Reading.COLUMN


def _inner_rows(entries: list[Any]) -> set[int | None]:
    return {count_rows(leaf) for _, leaf in leaves(entries) if leaf is not None}


def _is_ragged(entries: list[Any]) -> bool:
    """Whether `entries` are arrays that differ in nothing but their length."""
    if not all(map(has_rows, entries)):
        return False
    arrays = [unwrap(entry) for entry in entries]
    kinds = {(dtype_of(array), array.ndim) for array in arrays}
    return len(kinds) == 1 and len(set(map(count_rows, arrays))) > 1


def warn_unsure(path: KeyPath) -> None:
    """Tell the line that called obswire how a list was read."""
    warn_caller(
        f"{format_path(path)} is a list of arrays that could have an entry per step, but was read "
        "as a container of columns, like a state [h, c]. Make it a tuple if that is right, or "
        "else an object array, as with np.fromiter(entries, object).",
    )
