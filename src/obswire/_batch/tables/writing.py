"""`to_arrow`: which parts of a value are columns, and how many rows they have."""

import base64
from collections.abc import Collection, Iterator
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from obswire._batch import lists
from obswire._batch.lent import Lent
from obswire._batch.sequences import Sequences, replace_sequences
from obswire._batch.tables import notes
from obswire._batch.tables.columns import (
    NotedColumn,
    column_names,
    container_note,
    leaf_column,
    lists_of,
    struct_of,
)
from obswire._batch.tables.notes import (
    LONE_LEAF,
    SEQUENCE_COLUMNS,
    SEQUENCE_EMPTIES,
    SEQUENCE_ID,
    SEQUENCE_STATE,
    SEQUENCE_STEP,
    Note,
)
from obswire._batch.tables.sources import is_table, whole_table
from obswire._errors import ShapeError
from obswire._tree.arrays import as_array, count_rows, describe, unwrap
from obswire._tree.tree import Attribute, KeyPath, children, format_path, node_of

_Members = dict[str, NotedColumn]


class Tabular:
    """The base of what holds steps but is not itself a batch of them: a draw or a replay."""

    __slots__ = ()

    def _as_columns(self) -> tuple[Any, dict[str, Any]]:
        """Its steps, whose lists are all containers; and further columns by their names."""
        raise NotImplementedError


class HasTransitions(Tabular):
    """The base of a `Rollout`, which a table and a replay take as its `transitions()`."""

    __slots__ = ()

    def transitions(self) -> dict[str, Any]:
        raise NotImplementedError

    def _as_columns(self) -> tuple[Any, dict[str, Any]]:
        return self.transitions(), {}


def to_arrow(value: Any) -> pa.Table:
    """A value, a `Batch`, a `Rollout`, a `Draw` or a replay, as a table with one row per step.

    Keys name the columns, nested containers are structs, and a lone leaf is the column "value".
    A value with a scalar leaf is a single step, and gives one row. Contiguous arrays of a dtype
    that Arrow has are not copied, and the table keeps them alive. Bools are packed into bits.

    Example:
        >>> ow.to_arrow({"obs": np.zeros((32, 4)), "reward": np.ones(32)}).shape
        (32, 2)

    Raises:
        ShapeError: The leaves differ in their number of rows, Arrow cannot hold one, or a
            list has two readings.
    """
    value = value.value if isinstance(value, Lent) else value
    if is_table(value):
        return whole_table(value)
    further: dict[str, Any] = {}
    row_lists: Collection[KeyPath] = ()
    if isinstance(value, Tabular):
        value, further = value._as_columns()
    else:
        row_lists = _row_lists(value)
    members, note = _Walk(row_lists, _count_rows(value, row_lists)).outermost(value, ())
    _refuse_names(members.keys() & further.keys(), ())
    members |= {name: leaf_column(leaf) for name, leaf in further.items()}
    struct, note = struct_of(members, note)
    table = pa.table({}) if struct is None else pa.Table.from_struct_array(struct)
    return table.replace_schema_metadata(notes.to_metadata(note)) if note else table


def _row_lists(value: Any) -> Collection[KeyPath]:
    """The lists that become one column each. In a single step, those that cannot be columns."""
    value = replace_sequences(lambda _, part: np.broadcast_to(0, part._count_steps()), value)
    parts = dict(_plain_parts(value, ()))
    if lists.is_zipped(value) or not any(map(lists.is_scalar, parts.values())):
        return lists.read_batch(value).row_lists
    return [path for path, part in parts.items() if isinstance(part, list)]


def _plain_parts(part: Any, path: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
    """The leaves of `part`, with each list that plainly holds rows as one leaf.

    A list such as `[obs, reward]` does not, since no column holds both an array and a number.
    """
    is_rows = lists.is_plainly_rows(part) and not (
        any(map(lists.is_scalar, part)) and lists.has_array(part)
    )
    if not is_rows and (pairs := children(part)) is not None:
        for key, child in pairs:
            yield from _plain_parts(child, (*path, key))
    else:
        yield path, part


def _columns_of(
    part: Any, path: KeyPath, row_lists: Collection[KeyPath]
) -> Iterator[tuple[KeyPath, Any]]:
    """The parts that must have a row for each step."""
    is_column = isinstance(part, Sequences) or (path in row_lists and part)
    if not is_column and (pairs := children(part)) is not None:
        for key, child in pairs:
            yield from _columns_of(child, (*path, key), row_lists)
    elif part is not None:
        yield path, part


def _count_rows(value: Any, row_lists: Collection[KeyPath]) -> int | None:
    """The number of steps in a batch, or None for a single step."""
    lengths: dict[KeyPath, int | None] = {}
    sequences: dict[KeyPath, Sequences] = {}
    for path, part in _columns_of(value, (), row_lists):
        if isinstance(part, Sequences):
            lengths[path], sequences[path] = part._count_steps(), part
        else:
            lengths[path] = len(part) if path in row_lists else count_rows(part)
    if not lengths or None in lengths.values():
        return None
    for (at, part), path in product(sequences.items(), lengths):
        is_beside = path not in sequences and lengths[path] == len(part)
        if is_beside and (as_array(part.seq_lens) != 1).any():
            raise ShapeError(
                f"{format_path(path)} has a row for each of the sequences in {format_path(at)}, "
                "but a table has one for each step: make it their state, as in "
                "Sequences(steps, state, seq_lens), or put it among their steps"
            )
    first, rows = next(iter(lengths.items()))
    for path, length in lengths.items():
        if length != rows:
            raise ShapeError(
                f"{format_path(path)} has {length} rows, but {format_path(first)} has {rows}: "
                "a table needs one row per step in every leaf, so send recurrent state in "
                "Sequences, and give a single step a first axis of 1"
            )
    return rows


def _refuse_names(names: Collection[str], path: KeyPath) -> None:
    if names:
        raise ShapeError(
            f"{format_path(path)} has the keys {sorted(names)}, which a table needs for columns "
            "of its own: rename them"
        )


class _Walk(NamedTuple):
    """Makes the columns of a batch of `rows` steps, or of a single step if that is None."""

    row_lists: Collection[KeyPath]
    rows: int | None

    def outermost(self, value: Any, path: KeyPath) -> tuple[_Members, Note]:
        """As `members`, where a leaf too becomes a column with a name."""
        found = self.members(value, path)
        return found or ({LONE_LEAF: self.column(value, path)}, {"container": "leaf"})

    def members(self, value: Any, path: KeyPath) -> tuple[_Members, Note] | None:
        """The columns in a container, and its note. None for a leaf."""
        if (path in self.row_lists and value) or (node := node_of(value)) is None:
            return None
        if isinstance(value, Sequences):
            members, note = _sequences_members(value, path)
            if self.rows is None:
                members = {name: _in_one_row(column) for name, column in members.items()}
            return members, note
        try:
            names = column_names(node.names)
        except ValueError as error:
            raise ShapeError(f"{format_path(path)} makes no table, since {error}") from None
        if SEQUENCE_ID in names and SEQUENCE_STEP in names:
            _refuse_names([SEQUENCE_ID, SEQUENCE_STEP], path)
        columns = [self.column(child, (*path, key)) for key, child in node.pairs(value)]
        return dict(zip(names, columns, strict=True)), container_note(node)

    def column(self, value: Any, path: KeyPath) -> NotedColumn:
        if (found := self.members(value, path)) is not None:
            return struct_of(*found)
        if value is None:
            return NotedColumn(pa.nulls(1 if self.rows is None else self.rows), {})
        leaf = list(value) if path in self.row_lists else unwrap(value)
        try:
            return leaf_column(leaf, is_one_row=self.rows is None)
        except (pa.ArrowException, TypeError, ValueError, OverflowError, IndexError) as error:
            reason = str(error)
        raise ShapeError(
            f"{format_path(path)} is {describe(leaf)}, which Arrow cannot hold ({reason}): "
            "leave it out, or send it as arrays"
        )


def _in_one_row(column: NotedColumn) -> NotedColumn:
    array, note = column
    if array is None:
        return column
    note = note | {"shape": [len(array), *note["shape"]]} if "shape" in note else note
    return NotedColumn(lists_of(array, [len(array)]), note)


def _sequences_members(sequences: Sequences, path: KeyPath) -> tuple[_Members, Note]:
    """The columns of the steps, and then those of the boundaries and the state."""
    lengths, starts = as_array(sequences.seq_lens).astype(np.int64), sequences._starts()
    at, total = (*path, Attribute("steps")), int(starts[-1])
    found = lists.read_batch(sequences.steps, total, format_path(at)).row_lists
    members, note = _Walk([(*at, *each) for each in found], total).outermost(sequences.steps, at)
    _refuse_names(members.keys() & set(SEQUENCE_COLUMNS), at)
    ids = np.repeat(np.arange(len(lengths)), lengths)
    positions = np.arange(total) - starts[ids]
    members |= {SEQUENCE_ID: leaf_column(ids), SEQUENCE_STEP: leaf_column(positions)}
    empty_ids = np.flatnonzero(lengths == 0)
    empties = {SEQUENCE_ID: leaf_column(empty_ids)}
    if sequences.state is not None:
        at = (*path, Attribute("state"))
        state, state_note = _Walk((), len(lengths)).column(sequences.state, at)
        if state is not None:
            empties[SEQUENCE_STATE] = NotedColumn(state.take(empty_ids), state_note)
            # A list with one entry at a sequence's first step, and none at its others, copies
            # nothing. Nulls at the other steps would each take the room of a whole state.
            state = lists_of(state.filter(lengths > 0) if len(empty_ids) else state, positions == 0)
        members[SEQUENCE_STATE] = NotedColumn(state, state_note)
    members[SEQUENCE_EMPTIES] = _empties_column(
        struct_of(empties, {}).array, starts[empty_ids], total
    )
    return members, note


def _empties_column(empties: pa.Array, next_rows: Any, total: int) -> NotedColumn:
    """Each empty sequence is listed in the row that follows it, or else in the last row.

    Every table of `Sequences` has this column, so that all files of a data set have one schema.
    """
    if total or not len(empties):
        counts = np.bincount(np.minimum(next_rows, total - 1), minlength=total)
        return NotedColumn(lists_of(empties, counts), {})
    batch, sink = pa.RecordBatch.from_struct_array(empties), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as stream:
        stream.write_batch(batch)
    note = {"without_rows": base64.b64encode(sink.getvalue()).decode()}
    return NotedColumn(lists_of(empties[:0], []), note)
