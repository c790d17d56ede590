"""`from_arrow`: columns as arrays, and structs as containers."""

import base64
import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from obswire._batch.collectors import join_atoms
from obswire._batch.joining import concat_columns
from obswire._batch.lent import Lent
from obswire._batch.sequences import Sequences
from obswire._batch.tables import notes
from obswire._batch.tables.leaves import one_chunk, read_leaf, rows_of, with_nones, without_views
from obswire._batch.tables.notes import (
    LONE_LEAF,
    SEQUENCE_EMPTIES,
    SEQUENCE_ID,
    SEQUENCE_STATE,
    SEQUENCE_STEP,
    Note,
)
from obswire._batch.tables.sources import is_table, refuse_path, whole_table
from obswire._batch.tables.writing import to_arrow
from obswire._errors import ShapeError
from obswire._tree import leaf_kinds
from obswire._tree.arrays import describe, object_array
from obswire._tree.tree import KeyPath, format_path, map_leaves

_PANDAS_INDEX = re.compile(r"__index_level_\d+__")
_LISTS = (pa.ListArray, pa.LargeListArray, pa.ListViewArray, pa.LargeListViewArray)
_ERRORS = (pa.ArrowException, ValueError, TypeError, LookupError, SyntaxError, OverflowError)


def from_arrow(table: Any) -> Any:
    """The inverse of `to_arrow`: a dict of arrays with a row for each step, or `Sequences`.

    It takes a pyarrow table, record batch or data set, a pandas or polars frame, or any Arrow
    stream; or a list or iterator of those, which it joins. Lists of equal length are an axis. A
    column with nulls, lists of several lengths or texts is an object array, in which a null is
    None. Numbers in a single chunk are read-only views.

    Example:
        >>> ow.from_arrow(pa.table({"obs": [[0.0, 1.0]] * 3}))["obs"].shape
        (3, 2)

    Raises:
        ShapeError: A column cannot be read. The error names it.
    """
    refuse_path(table, "table")
    if isinstance(table, Iterable) and not (is_table(table) or isinstance(table, Lent | Mapping)):
        return concat_columns([_read_whole(each, f"table[{n}]") for n, each in enumerate(table)])
    return _read_whole(table, "table")


def _read_whole(table: Any, name: str) -> Any:
    if not (is_table(table) or isinstance(table, Lent)):
        refuse_path(table, name)
        raise TypeError(
            f"{name} is {describe(table)}: give a table, a data frame or an Arrow stream"
        )
    return read_table(to_arrow(table) if isinstance(table, Lent) else whole_table(table))


def read_table(table: pa.Table | pa.RecordBatch, *, as_steps: bool = False) -> Any:
    """With `as_steps`, sequences stay plain rows, with their ids and positions as columns."""
    schema = table.schema
    members = [
        (field, column)
        for field, column in zip(schema, table.columns, strict=True)
        if not _PANDAS_INDEX.fullmatch(field.name)
    ]
    try:
        return _Place((), as_steps).container(members, notes.from_metadata(schema.metadata))
    except _ERRORS as error:
        raise _unreadable(error, ()) from None


def _unreadable(error: Exception, path: KeyPath) -> ShapeError:
    if isinstance(error, ShapeError):
        return error
    return ShapeError(f"{format_path(path, 'table')} cannot be read: {error}")


class _Place(NamedTuple):
    """Reads the column at `path`."""

    path: KeyPath
    as_steps: bool

    def container(self, members: Sequence[tuple[pa.Field, Any]], note: Note) -> Any:
        columns = {field.name: (field, column) for field, column in members}
        if len(columns) < len(members):
            ((name, uses),) = Counter(field.name for field, _ in members).most_common(1)
            raise ValueError(f"it has {uses} columns that are named {name!r}: rename one")
        has_sequences = all(
            name in columns and pa.types.is_integer(columns[name][0].type)
            for name in (SEQUENCE_ID, SEQUENCE_STEP)
        )
        empties = columns.pop(SEQUENCE_EMPTIES, None) if has_sequences else None
        state = columns.pop(SEQUENCE_STATE, None) if has_sequences else None
        if state is not None and self.as_steps:
            raise ShapeError(
                f"{format_path((*self.path, SEQUENCE_STATE), 'table')} has a row for each "
                "sequence, but a replay holds only steps: drop that column"
            )
        pairs = [(name, self.member(*column)) for name, column in columns.items()]
        for position, name, its_note in note.get("omitted", ()):
            if name not in columns and not (self.as_steps and name == SEQUENCE_STATE):
                pairs.insert(position, (name, self.container([], its_note)))
        parts = dict(pairs)
        if self.as_steps or not has_sequences:
            return _built(parts, note)
        ids, positions = parts.pop(SEQUENCE_ID), parts.pop(SEQUENCE_STEP)
        leafless_state = parts.pop(SEQUENCE_STATE, None)
        lengths, states = self.sequences(ids, positions, state, empties)
        return Sequences(_built(parts, note), leafless_state if state is None else states, lengths)

    def member(self, field: pa.Field, column: Any) -> Any:
        path = (*self.path, field.name)
        try:
            note = notes.from_metadata(field.metadata)
            array, place = one_chunk(column), _Place(path, self.as_steps)
            if not note.get("objects"):
                return _with_shape(place.column(array, note, field), note.get("shape"))
            shape = (len(array), *note.pop("shape", ()))
            for _ in shape[1:]:
                array = array.flatten()
            return object_array(rows_of(place.column(array, note), len(array))).reshape(shape)
        except _ERRORS as error:
            raise _unreadable(error, path) from None

    def column(self, array: pa.Array, note: Note, field: pa.Field | None = None) -> Any:
        """`note` is that of the innermost values, if `array` holds lists."""
        kind = array.type
        if pa.types.is_null(kind):
            return None
        if pa.types.is_primitive(kind):
            return read_leaf(array, note)
        if pa.types.is_dictionary(kind):
            return self.column(without_views(array.dictionary).take(array.indices), note)
        if pa.types.is_run_end_encoded(kind):
            from pyarrow import compute

            return self.column(compute.run_end_decode(array), note)
        if isinstance(kind, pa.BaseExtensionType):
            return self.extension(array, note)
        is_list = isinstance(array, (*_LISTS, pa.FixedSizeListArray)) and not pa.types.is_map(kind)
        if not (is_list or pa.types.is_struct(kind)):
            return read_leaf(array, note)
        if array.null_count:
            present = without_views(array).drop_null()
            return with_nones(rows_of(self.column(present, note, field), len(present)), array)
        if is_list:
            return self.lists(array, note, _ray_tensor_shape(field))
        return self.container(list(zip(kind, array.flatten(), strict=True)), note)

    def extension(self, array: pa.ExtensionArray, note: Note) -> Any:
        kind, storage = array.type, array.storage
        for leaf_kind in leaf_kinds.LEAF_KINDS:
            if kind == leaf_kind.arrow_type:
                data = storage.to_pylist()
                return object_array([None if d is None else leaf_kind.from_bytes(d) for d in data])
        if kind == pa.bool8():
            return self.column(storage.cast(pa.bool_()), note)
        shape = getattr(kind, "shape", None)  # Arrow's tensors have one, and so do Ray Data's.
        if shape is None or None in shape or pa.types.is_struct(storage.type):
            return self.column(storage, note)
        rows = self.lists(
            present := storage.drop_null() if array.null_count else storage, note, shape
        )
        if order := getattr(kind, "permutation", None):
            rows = rows.transpose(0, *(axis + 1 for axis in order))
        return with_nones(rows_of(rows, len(present)), storage) if array.null_count else rows

    def lists(self, array: pa.Array, note: Note, shape: Sequence[int] | None) -> Any:
        """Lists without nulls. With a `shape`, each holds the elements of one such tensor."""
        if is_fixed := isinstance(array, pa.FixedSizeListArray):
            size = array.type.list_size  # A slice takes a tenth of the time that `flatten` does.
            inner = array.values.slice(array.offset * size, len(array) * size)
        else:
            size, inner = 0, array.flatten()
        values = self.column(inner, note)
        values = np.full(len(inner), None) if values is None else values
        if len(array) and not is_fixed:
            lengths = array.value_lengths().to_numpy()
            if (lengths != (size := int(lengths[0]))).any():
                bounds = pairwise([0, *lengths.cumsum().tolist()])
                return object_array([_cut(values, slice(*each)) for each in bounds])
        if shape is not None and (size == math.prod(shape) or not len(array)):
            return values.reshape(len(array), *shape)
        return map_leaves(lambda leaf: _with_axis(leaf, len(array), size), values)

    def sequences(self, ids: Any, positions: Any, state: Any, empties: Any) -> tuple[Any, Any]:
        """The lengths and the state, from the arrays and the columns that `Sequences` add."""
        is_plain = ids.dtype.kind != "O" and positions.dtype.kind != "O"
        is_first = positions == 0
        starts = np.flatnonzero(is_first)
        owners = is_first.cumsum() - 1
        if (
            not is_plain
            or (len(ids) and not is_first[0])
            or not (
                np.array_equal(positions, np.arange(len(ids)) - starts[owners])
                and np.array_equal(ids, ids[starts][owners])
            )
        ):
            raise ShapeError(
                f"{format_path((*self.path, SEQUENCE_STEP), 'table')} does not count from 0 in "
                "each sequence: keep the rows of each together and in order, or drop that column "
                "to read plain steps"
            )
        lengths, states = np.diff(starts, append=len(ids)), None
        name = SEQUENCE_STATE
        try:
            if state is not None:
                listed = one_chunk(state[1])
                if not np.array_equal(listed.value_lengths().fill_null(0).to_numpy(), is_first):
                    raise ValueError("it needs one entry at a sequence's first step, and no others")
                states = listed.flatten()
            name = SEQUENCE_EMPTIES
            if empties is not None:
                lengths, states = _with_empties(lengths, states, ids, owners, *empties)
        except (*_ERRORS, AttributeError) as error:
            raise _unreadable(error, (*self.path, name)) from None
        return lengths, None if state is None else self.member(state[0], states)


def _with_empties(
    lengths: NDArray[np.int64],
    states: pa.Array | None,
    ids: NDArray[np.int64],
    owners: NDArray[np.int64],
    field: pa.Field,
    column: Any,
) -> tuple[NDArray[np.int64], pa.Array | None]:
    """Put each empty sequence before the one in whose row it is listed, or after it by its id."""
    found, places = [], [np.arange(len(lengths), dtype=float)]
    if stream := notes.from_metadata(field.metadata).get("without_rows"):
        batch = pa.ipc.open_stream(base64.b64decode(stream)).read_next_batch()
        batch.validate(full=True)
        found.append(batch.to_struct_array())
        places.append(np.full(len(batch), -1.0))
    listed = one_chunk(column)
    if not pa.types.is_null(listed.type) and len(entries := listed.flatten()):
        rows = np.repeat(np.arange(len(ids)), listed.value_lengths().fill_null(0).to_numpy())
        is_after = entries.field(SEQUENCE_ID).to_numpy() > ids[rows]
        found.append(entries)
        places.append(owners[rows] + np.where(is_after, 0.25, -0.25))
    if not found:
        return lengths, states
    order = np.concatenate(places).argsort(kind="stable")
    if states is not None:
        states = without_views(states)
        more = [each.field(SEQUENCE_STATE).cast(states.type) for each in found]
        states = pa.concat_arrays([states, *more]).take(order)
    return np.pad(lengths, (0, len(order) - len(lengths)))[order], states


def _built(parts: dict[str, Any], note: Note) -> Any:
    """The container that `note` describes, if `parts` still have its keys; or else a dict."""
    kind = note.get("container")
    if kind == "leaf" and list(parts) == [LONE_LEAF]:
        return parts[LONE_LEAF]
    if kind in ("tuple", "list") and list(parts) == list(map(str, range(len(parts)))):
        return tuple(parts.values()) if kind == "tuple" else list(parts.values())
    numbers = {str(key): key for key in note.get("int_keys", ())}
    return {numbers.get(name, name): part for name, part in parts.items()} if numbers else parts


def _ray_tensor_shape(field: pa.Field | None) -> list[int] | None:
    """The shape of a tensor of Ray Data's, in a process that has not registered its type."""
    metadata = (field and field.metadata) or {}
    is_tensor = metadata.get(b"ARROW:extension:name", b"").startswith(b"ray.data.arrow_tensor")
    serialized = metadata.get(b"ARROW:extension:metadata", b"")
    return json.loads(serialized) if is_tensor and serialized.startswith(b"[") else None


def _cut(value: Any, rows: slice) -> Any:
    return map_leaves(lambda leaf: None if leaf is None else leaf[rows], value)


def _with_shape(value: Any, shape: list[int] | None) -> Any:
    """Flat rows get the `shape` of their note, and so do lists that hold nothing to show theirs."""
    if shape is None or not isinstance(value, np.ndarray) or (value.size and value.ndim != 2):
        return value
    fits = value.size == len(value) * math.prod(shape)
    return value.reshape(len(value), *shape) if fits else value


def _with_axis(leaf: Any, count: int, size: int) -> Any:
    """Texts become a text array here, since a replay takes objects only one to a step."""
    if leaf is None:
        return None
    if leaf.dtype.kind == "O" and leaf.ndim == 1 and set(map(type, leaf)) == {str}:
        leaf = join_atoms(leaf.tolist())
    return leaf.reshape(count, size, *leaf.shape[1:])
