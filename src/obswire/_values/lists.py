"""The one rule for the lists in a batch.

A list holds either *rows*, one for each step, or *columns*, as a state `[h, c]` does. The reading
that gives every leaf the same number of rows is taken, and if both do, that is a `ShapeError`.

Where both would do, the entries can still settle it. A list without arrays, or of infos, holds
rows. Arrays that differ in kind or past their first axis are columns. So are the entries of a
tuple, unless the whole batch looks like `zip(*steps)` or `tuple(steps)`, or it is a replay's first.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from obswire._errors import ShapeError
from obswire._values.arrays import SCALARS, count_rows, describe, dtype_of, has_rows, unwrap
from obswire._values.dtypes import list_as_array
from obswire._values.lent import Lent
from obswire._values.tree import (
    Form,
    KeyPath,
    children,
    format_path,
    is_flat,
    leaves,
    map_children,
    node_class,
    node_of,
)

Counts = set[int] | None
"""The numbers of rows that a part can have. None is any number, as for a part with no leaves."""


class Reading(NamedTuple):
    """How a batch is read."""

    rows: int
    """Its number of rows. If its leaves disagree, this is the first one's."""
    row_lists: dict[KeyPath, Any]
    """The lists and tuples that hold rows, by their paths."""


class Steps(NamedTuple):
    """What `read_steps` found: columns with a row for each step, or else an iterable of steps."""

    value: Any
    is_columns: bool


def read_steps(steps: Any, like: Any = None) -> Steps:
    """The one reading of whatever `ReplayBuffer.extend` was given.

    The result has no list left to interpret. If `is_columns`, its leaves are arrays and its lists
    are containers. Otherwise it is a list or an iterator of what `append` takes. No array is
    copied: columns among which is a list of arrays, dicts or None are cut into steps.

    Example:
        >>> read_steps({"obs": np.zeros((2, 4)), "reward": [1.0, 0.0]}).is_columns
        True
        >>> read_steps({"obs": [np.zeros(1), None], "reward": [1.0, 0.0]}).value
        [{'obs': array([0.]), 'reward': 1.0}, {'obs': None, 'reward': 0.0}]

    Args:
        like: A step that the buffer holds, or None. Only its nesting counts, so any object that is
            no container can stand for a leaf. A None in it says nothing about that part.

    Raises:
        ShapeError: There are two readings, or a list has not as many rows as the other leaves.
            What else is wrong with the steps is left for the buffer to find.
    """
    steps = steps.value if isinstance(steps, Lent) else steps
    if node_class(steps.__class__) is None:
        return Steps(steps, is_columns=hasattr(steps, "shape") or has_rows(steps))
    if is_list(steps) and _is_plainly_steps(steps, like):
        return Steps(list(steps), is_columns=False)
    count, row_lists = _Reader(steps, "steps", is_dense=True).read(None, like)
    if () in row_lists:
        return Steps(list(steps), is_columns=False)
    if not row_lists:
        return Steps(steps, is_columns=True)

    def densify(part: Any, model: Any, path: KeyPath) -> Any:
        if path in row_lists:
            if not part or not _is_numbers(part, model):
                return part
            del row_lists[path]
            return list_as_array(part, format_path(path, "steps"))
        if children(part) is None:
            return part
        return map_children(lambda k, child: densify(child, _child(model, k), (*path, k)), part)

    columns = densify(steps, like, ())
    if not row_lists:
        return Steps(columns, is_columns=True)
    return Steps(split_rows(columns, Reading(count, row_lists), "steps"), is_columns=False)


def read_batch(batch: Any, count: int | None = None, root: str = "value") -> Reading:
    """How to read `batch`, which has `count` rows if that is known. Errors call it `root`.

    Raises:
        ShapeError: There are two readings. If there is none, the caller finds the leaf at fault.
    """
    return _Reader(batch, root, is_dense=False).read(count, None)


def likely_counts(batch: Any) -> set[int]:
    """The numbers of rows for which all leaves of `batch` agree, with no unlikely reading."""
    return (
        _Reader(batch, "value", is_dense=False).counts(batch, None, (), only_likely=True) or set()
    )


def split_rows(batch: Any, reading: Reading, root: str, path: KeyPath = ()) -> list[Any]:
    """The value of each row of `batch`, made of views."""
    count = reading.rows
    if batch is None:
        return [None] * count
    has_entries = path in reading.row_lists
    if not has_entries and (node := node_of(batch)) is not None:
        parts = [split_rows(part, reading, root, (*path, key)) for key, part in node.pairs(batch)]
        return [node.build([part[row] for part in parts]) for row in range(count)]
    if (len(batch) if has_entries else count_rows(batch)) != count:
        raise ShapeError(
            f"{format_path(path, root)} is {describe(batch)}, but {count} rows are needed: give "
            "every leaf a first axis of that length, as `ow.stack` does"
        )
    return list(unwrap(batch))


def is_list(part: Any) -> bool:
    """Whether the rule applies to `part`. The fields of a namedtuple are always columns."""
    return isinstance(part, list | tuple) and not hasattr(part, "_fields")


def is_empty(part: Any) -> bool:
    """Whether `part` has no rows. Then its shape and dtype say nothing, as in `np.array([])`."""
    return len(part) == 0 if is_list(part) else count_rows(part) == 0


def is_plainly_rows(entries: Sequence[Any], path: KeyPath) -> bool:
    """Whether `entries` are rows whatever lies beside them: they have no arrays, or are infos."""
    if isinstance(entries, tuple):
        return any(e is not None and children(e) is None and not has_rows(e) for e in entries)
    kinds = set(map(type, entries))
    if kinds <= SCALARS:
        return True
    are_arrays = (has_rows(leaf) for _, leaf in leaves(entries) if leaf is not None)
    if not all(issubclass(kind, Mapping) for kind in kinds):
        return not any(are_arrays)
    if (path and path[-1] in ("info", "infos")) or not all(map(len, entries)):
        return True
    return not (next(are_arrays, False) and all(are_arrays))


def is_zipped(batch: Any) -> bool:
    """Whether `batch` looks like `zip(*steps)` or `tuple(steps)`, so that tuples may hold rows."""
    if is_flat(batch):
        return False
    parts = [part for _, part in children(batch) or () if part is not None]
    if np.ndarray in map(type, parts):
        return False
    if type(batch) is tuple and all(children(part) is not None for part in parts):
        return True
    columns = [column for part in parts for column in outer_parts(part)]
    are_tuples = len(columns) > 1 and all(type(column) is tuple for column in columns)
    return are_tuples and len(set(map(len, columns))) == 1


def outer_parts(part: Any) -> Iterator[Any]:
    """The lists, tuples and leaves of `part` that lie in no other list or tuple, except None."""
    if not is_list(part) and (pairs := children(part)) is not None:
        for _, child in pairs:
            yield from outer_parts(child)
    elif part is not None:
        yield part


def are_alike(entries: Sequence[Any], *, is_dense: bool = False) -> bool:
    """Whether `entries` look like rows: nested alike, with arrays that differ only in length.

    With `is_dense` the question is whether they can be stacked, which takes equal shapes.
    """
    found: defaultdict[KeyPath, set[object]] = defaultdict(set)

    def visit(part: Any, path: KeyPath) -> None:
        if (container := node_class(part.__class__)) is not None:
            found[path].add((container.form, len(part) if isinstance(part, list | tuple) else 0))
            for key, child in container.pairs(part):
                visit(child, (*path, key))
        elif has_rows(part):
            shape = tuple(unwrap(part).shape)
            found[path].add(shape if is_dense else (shape[1:], dtype_of(part).kind))
        elif part is not None:
            found[path].add(())

    for entry in entries:
        visit(entry, ())
    keys = [set(entry) for entry in entries if isinstance(entry, Mapping)]
    share_keys = is_dense or not keys or bool(set.intersection(*keys))
    return share_keys and all(len(kinds) == 1 for kinds in found.values())


def two_readings(entries: Sequence[Any], name: str, *, is_dense: bool = False) -> ShapeError:
    """The error for `entries` that can be rows as well as columns."""
    size, kind = len(entries), "tuple" if isinstance(entries, tuple) else "list"
    rows = "ow.stack(entries)" if is_dense else "ow.stack(entries) or np.fromiter(entries, object)"
    more = " Appending one step first settles it too." if is_dense else ""
    return ShapeError(
        f"{name} is a {kind} of length {size} that has two readings: as rows, where each entry "
        "is a step, or as a container of columns, like a state (h, c). For rows, write "
        f"{rows}. For columns, write a namedtuple or a dict.{more}"
    )


class _Reader:
    """Finds the numbers of rows that a batch can have, and how its lists are read for one."""

    def __init__(self, batch: Any, root: str, *, is_dense: bool) -> None:
        """`is_dense` says that rows must have equal shapes."""
        self._batch, self._root, self._is_dense = batch, root, is_dense
        self._is_zipped = is_zipped(batch)
        # A tuple of numbers beside the others leaves no doubt that `zip` made them all.
        self._is_plainly_zipped = self._is_zipped and any(
            is_list(column) and is_plainly_rows(column, ())
            for _, part in children(batch) or ()
            for column in outer_parts(part)
        )

    def read(self, count: int | None, like: Any) -> Reading:
        if count is None:
            counts = self.counts(self._batch, like, (), only_likely=True)
            if counts == set():
                counts = self.counts(self._batch, like, (), only_likely=False)
        else:
            counts = {count}
        if not counts:
            parts = list(outer_parts(self._batch))
            lengths = [*map(count_rows, parts), *(len(part) for part in parts if is_list(part))]
            counts = {next((length for length in lengths if length is not None), 0)}
        readings = [dict(self._row_lists(self._batch, like, (), each)) for each in counts]
        for reading in readings:
            for path, entries in reading.items():
                if not all(path in other for other in readings):
                    raise self._two_readings(entries, path)
        return Reading(min(counts), readings[0])

    def _two_readings(self, entries: Sequence[Any], path: KeyPath) -> ShapeError:
        return two_readings(entries, format_path(path, self._root), is_dense=self._is_dense)

    def counts(self, part: Any, like: Any, path: KeyPath, *, only_likely: bool) -> Counts:
        if part is None:
            return None
        if children(part) is None:
            return set() if (count := count_rows(part)) is None else {count}
        counts = self._counts_as_columns(part, like, path, only_likely=only_likely)
        if counts is None or not is_list(part) or not self._can_be_rows(part, like, path):
            return counts
        if only_likely and not (is_plainly_rows(part, path) or self._is_likely_rows(part)):
            return counts
        return counts | {len(part)}

    def _counts_as_columns(
        self, part: Any, like: Any, path: KeyPath, *, only_likely: bool = False
    ) -> Counts:
        if is_list(part):
            is_unlike = like is not None and not _is_sequence(like, len(part))
            if is_unlike or (is_plainly_rows(part, path) and not _is_hollow(part, like)):
                return set()
        counts = None
        for key, child in children(part) or ():
            more = self.counts(child, _child(like, key), (*path, key), only_likely=only_likely)
            if more is not None:
                counts = more if counts is None else counts & more
        return counts

    def _can_be_rows(self, entries: Sequence[Any], like: Any, path: KeyPath) -> bool:
        if like is not None and not all(_is_nested_like(entry, like) for entry in entries):
            return False
        may_be_uneven = not self._is_dense and (self._is_zipped or isinstance(entries, list))
        if may_be_uneven or (isinstance(entries, list) and is_plainly_rows(entries, path)):
            return True
        return are_alike(entries, is_dense=self._is_dense)

    def _is_likely_rows(self, entries: Sequence[Any]) -> bool:
        return (self._is_zipped or isinstance(entries, list)) and are_alike(entries)

    def _row_lists(
        self, part: Any, like: Any, path: KeyPath, count: int
    ) -> Iterator[tuple[KeyPath, Any]]:
        if is_list(part):
            counts = self._counts_as_columns(part, like, path)
            fits_rows = len(part) == count and self._can_be_rows(part, like, path)
            if fits_rows and path and self._is_plainly_zipped:
                holds_rows = True
            elif counts is None or count in counts:
                is_likely = fits_rows and self._is_likely_rows(part)
                # A replay keeps the nesting of its first steps, so there a tuple gets no benefit
                # of the doubt.
                is_first = fits_rows and self._is_dense and like is None and are_alike(part)
                if (is_likely or is_first) and counts is not None:
                    raise self._two_readings(part, path)
                holds_rows = is_likely and count > 0  # Only a tuple of None gets this far.
            else:
                holds_rows = fits_rows or not (counts or self._is_container(part, like, path))
            if holds_rows:
                yield path, part
                return
        for key, child in children(part) or ():
            yield from self._row_lists(child, _child(like, key), (*path, key), count)

    def _is_container(self, entries: Sequence[Any], like: Any, path: KeyPath) -> bool:
        """How to take `entries` that fit no reading, so that the error names the right part."""
        is_unlike = like is not None and not _is_sequence(like, len(entries))
        is_tuple = isinstance(entries, tuple) and not self._is_zipped
        return not is_unlike and (is_tuple or not is_plainly_rows(entries, path))


def _is_plainly_steps(items: Sequence[Any], like: Any) -> bool:
    """Whether `items` are steps whatever the rule says: a list of steps is how to write them."""
    if not items or isinstance(items[0], Lent):
        return True
    if like is not None and not _is_sequence(like, len(items)):
        return True
    if isinstance(items, tuple) or not all(children(item) is not None for item in items):
        return False
    if like is not None:
        return _is_nested_like(items[0], like)
    # Only `list(zip(*steps))` is no list of steps: each of its items has rows, and they differ.
    are_columns = all(is_list(item) and are_alike(item, is_dense=True) for item in items)
    return not are_columns or are_alike(items, is_dense=True)


def _is_sequence(part: Any, length: int) -> bool:
    return isinstance(part, list | tuple) and len(part) == length


def _is_hollow(entries: Sequence[Any], like: Any) -> bool:
    """Whether `entries` are a container of None that the steps held have too."""
    return like is not None and all(entry is None for entry in entries)


def _child(like: Any, key: Any) -> Any:
    return dict(children(like) or ()).get(key)


def _is_nested_like(step: Any, like: Any) -> bool:
    """Keys may differ, since they may be optional. A list of numbers can stand for an array."""
    if step is None or like is None:
        return True
    container, model = node_class(step.__class__), node_class(like.__class__)
    if container is None or model is None:
        return container is model or (is_list(step) and _is_numbers(step, like))
    if container.form is not model.form:
        return False
    if container.form is Form.SEQUENCE and len(step) != len(like):
        return False
    return all(_is_nested_like(part, _child(like, key)) for key, part in container.pairs(step))


def _is_numbers(rows: Sequence[Any], like: Any) -> bool:
    """Whether `rows` are scalars, or lists of them, that make one array."""
    if children(like) is not None:
        return False
    nested = list if like is None else list | tuple
    return all(
        _is_numbers(row, like) and len(row) > 0
        if isinstance(row, nested)
        else row is not None and children(row) is None and not has_rows(row)
        for row in rows
    )
