"""The rule for the lists and tuples in a batch, as docs/training-batches.md states it.

A list holds either *rows*, one for each step, or *columns*, as a state `[h, c]` does. Types say
which readings are possible. Of those, the one that gives every leaf the same number of rows is
taken, and if both do, that is an error. Lengths never break a tie, so no way to write a batch is
right at one size and silently different at another.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from obswire._errors import ShapeError
from obswire._tree.arrays import SCALARS, count_rows, describe, has_rows, unwrap
from obswire._tree.tree import KeyPath, children, format_path, leaves, node_of

Counts = set[int] | None
"""The numbers of rows that a part can have. None is any number, as for a part with no leaves."""


class Reading(NamedTuple):
    """How a batch is read."""

    rows: int
    """Its number of rows. If its leaves disagree, this is the first one's."""
    row_lists: dict[KeyPath, Any]
    """The lists and tuples that hold rows, by their paths."""


def is_list(part: Any) -> bool:
    """Whether `part` is a list or a tuple. A namedtuple is neither: it is always a container."""
    return isinstance(part, list | tuple) and not hasattr(part, "_fields")


def is_empty(part: Any) -> bool:
    """Whether `part` has no rows. Then its shape and dtype say nothing, as in `np.array([])`."""
    return len(part) == 0 if is_list(part) else count_rows(part) == 0


def is_scalar(part: Any) -> bool:
    """Whether `part` is a leaf that cannot be a column, such as a number or a text."""
    return part is not None and children(part) is None and not has_rows(part)


def has_array(part: Any) -> bool:
    return any(has_rows(leaf) for _, leaf in leaves(part))


def has_scalar(part: Any) -> bool:
    """Whether `part` is a scalar, or has one outside its lists."""
    if isinstance(part, list):
        return False
    pairs = children(part)
    return is_scalar(part) if pairs is None else any(has_scalar(child) for _, child in pairs)


def is_plainly_rows(part: Any) -> bool:
    """Whether `part` is a list that cannot hold columns, whatever lies beside it."""
    if not isinstance(part, list):
        return False
    if SCALARS.issuperset(map(type, part)) or any(map(has_scalar, part)):
        return True
    are_infos = all(isinstance(entry, Mapping) for entry in part) and not all(map(len, part))
    return are_infos or not has_array(part)


def outer_parts(part: Any) -> Iterator[Any]:
    """The lists, tuples and leaves of `part` that lie in no other list or tuple, except None."""
    if not is_list(part) and (pairs := children(part)) is not None:
        for _, child in pairs:
            yield from outer_parts(child)
    elif part is not None:
        yield part


def tuples_in(batch: Any) -> list[tuple[Any, ...]]:
    """The parts of `batch` if every one is a tuple. Otherwise there are none."""
    tuples = []
    for _, child in children(batch) or ():
        for part in outer_parts(child):
            if not isinstance(part, tuple):
                return []
            tuples.append(part)
    return tuples


def is_zipped(batch: Any) -> bool:
    """Whether `batch` is `zip(*steps)`: every part is a tuple, and one of them holds numbers."""
    if not any(part and all(map(is_scalar, part)) for part in tuples_in(batch)):
        return False
    return not isinstance(batch, list) or has_array(batch)


def may_have_rows(part: Any, count: int) -> bool:
    """Whether any reading of the lists and tuples in `part` gives it `count` rows."""
    if part is None or (is_list(part) and len(part) == count):
        return True
    if (pairs := children(part)) is None:
        return count_rows(part) == count
    return all(may_have_rows(child, count) for _, child in pairs)


@dataclass
class Reader:
    """Finds the numbers of rows that a batch can have, and how its lists are read for one."""

    root: str = "value"
    """What errors call the batch."""
    zipped_at: KeyPath | None = None
    """The path of the batch, if it is `zip(*steps)`."""
    shown: Mapping[KeyPath, bool | None] = field(default_factory=dict)
    """Whether the list at a path held rows in earlier batches. This settles two readings."""

    def may_be_rows(self, part: Any, path: KeyPath) -> bool:
        if self.zipped_at is not None:
            return is_list(part) and path != self.zipped_at
        return isinstance(part, list)

    def may_be_columns(self, part: Any, path: KeyPath) -> bool:
        if self.zipped_at is not None:
            return not is_list(part) or path == self.zipped_at
        return not (is_plainly_rows(part) and part)

    def counts(self, part: Any, path: KeyPath) -> Counts:
        if part is None:
            return None
        if children(part) is None:
            return set() if (count := count_rows(part)) is None else {count}
        counts = self.counts_as_columns(part, path)
        if counts is not None and self.may_be_rows(part, path):
            return counts | {len(part)}
        return counts

    def counts_as_columns(self, part: Any, path: KeyPath) -> Counts:
        if not self.may_be_columns(part, path):
            return set()
        counts = None
        for key, child in children(part) or ():
            if (more := self.counts(child, (*path, key))) is not None:
                counts = more if counts is None else counts & more
            if counts == set():
                break
        return counts

    def read(self, batch: Any, count: int | None) -> Reading:
        counts = self.counts(batch, ()) if count is None else {count}
        if not counts:
            parts = list(outer_parts(batch))
            lengths = [*map(count_rows, parts), *(len(part) for part in parts if is_list(part))]
            counts = {next((length for length in lengths if length is not None), 0)}
        readings = [dict(self._row_lists(batch, (), each)) for each in counts]
        for reading in readings:
            for path, entries in reading.items():
                if not all(path in other for other in readings):
                    raise self.two_readings(entries, path)
        return Reading(min(counts), readings[0])

    def _row_lists(self, part: Any, path: KeyPath, count: int) -> Iterator[tuple[KeyPath, Any]]:
        if is_list(part) and self._holds_rows(part, path, count):
            yield path, part
        else:
            for key, child in children(part) or ():
                yield from self._row_lists(child, (*path, key), count)

    def _holds_rows(self, entries: Sequence[Any], path: KeyPath, count: int) -> bool:
        """If no reading fits, this is the one by which the caller's error names the right part."""
        if not self.may_be_columns(entries, path):
            return True
        if len(entries) != count or not self.may_be_rows(entries, path):
            return False
        counts = self.counts_as_columns(entries, path)
        if not entries or (counts is not None and count not in counts):
            return True
        if (held_rows := self.shown.get(path)) is None:
            raise self.two_readings(entries, path)
        return held_rows

    def two_readings(self, entries: Sequence[Any], path: KeyPath) -> ShapeError:
        return ShapeError(
            f"{format_path(path, self.root)} is {describe(entries)} that has two readings: as "
            "rows, where each entry is a step, or as a container of columns, like a state (h, c). "
            + self.advice()
        )

    def advice(self) -> str:
        return (
            "For rows, write ow.stack(entries) or np.fromiter(entries, object). For columns, "
            "write a tuple or a dict."
        )


def read_batch(
    batch: Any,
    count: int | None = None,
    root: str = "value",
    shown: Mapping[KeyPath, bool | None] | None = None,
) -> Reading:
    """How to read `batch`, which has `count` rows if that is known. Errors call it `root`.

    Raises:
        ShapeError: There are two readings. If there is none, the caller finds the leaf at fault.
    """
    return Reader(root, () if is_zipped(batch) else None, shown or {}).read(batch, count)


def tuple_advice(batch: Any, path: KeyPath) -> str:
    """What to add to an error about the leaf at `path`, if that lies in a tuple."""
    for key in path:
        if is_list(batch) and isinstance(batch, tuple):
            return ". A tuple is a container of columns: if its entries are rows, write a list"
        batch = dict(children(batch) or ()).get(key)
    return ""


def split_rows(batch: Any, reading: Reading, root: str) -> list[Any]:
    """The value of each row of `batch`, made of views."""
    return _split(batch, (), batch, reading, root)


def _split(part: Any, path: KeyPath, batch: Any, reading: Reading, root: str) -> list[Any]:
    count = reading.rows
    if part is None:
        return [None] * count
    has_entries = path in reading.row_lists
    if not has_entries and (node := node_of(part)) is not None:
        pairs = node.pairs(part)
        columns = [_split(child, (*path, key), batch, reading, root) for key, child in pairs]
        return [node.build([column[row] for column in columns]) for row in range(count)]
    if (len(part) if has_entries else count_rows(part)) != count:
        raise ShapeError(
            f"{format_path(path, root)} is {describe(part)}, but {count} rows are needed: give "
            f"every leaf a first axis of that length, as `ow.stack` does"
            + tuple_advice(batch, path)
        )
    return list(unwrap(part))
