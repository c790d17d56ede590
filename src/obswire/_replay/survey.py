"""Checking steps, and finding the layout that holds them. Nothing here changes a table.

No check copies more than a chunk of the steps at once, so that `max_bytes` holds for any input.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from obswire._errors import ShapeError
from obswire._replay import ids, tables
from obswire._replay.fields import Field, cannot_hold, check_exact, fill_array, plain_array, widened
from obswire._replay.layout import TableLayout, chunk_rows
from obswire._replay.native import Keys, Structure, Table
from obswire._replay.options import Options
from obswire._replay.settings import PartSettings
from obswire._replay.structure import FLAG, Merger, column_parts, leaves_at
from obswire._tree.arrays import count_rows, describe, dtype_of, is_jagged, is_tensor, unwrap
from obswire._tree.dtypes import may_lose
from obswire._tree.tree import KeyPath, format_path

_LONG_TEXT = 1024


class Incoming(NamedTuple):
    """Steps to add: each of `values` is one, or if `batched`, has rows of them.

    Errors call the value at `i` by `label.format(i)`.
    """

    values: Sequence[Any]
    label: str
    batched: bool = False

    def named(self) -> Iterator[tuple[str, Any]]:
        return ((self.label.format(i), value) for i, value in enumerate(self.values))


def survey(
    table: Table | None, options: Options, steps: Incoming
) -> tuple[TableLayout | None, int]:
    """The layout for the steps of `table` and `steps` together, and how many `steps` there are.

    The layout is that of `table` if that will do, and None if `steps` has none.

    Raises:
        ShapeError, TypeError, ValueError: As for `ReplayBuffer.append`.
    """
    found = _Survey(None if table is None else table.layout, options)
    count = 0
    for name, value in steps.named():
        found.add(name, value, steps.batched)
        count += found.count_rows(name) if steps.batched else 1
    if count == 0:
        return None, 0
    layout = found.layout(steps.label.format(0))
    if table is None or layout is not table.layout:
        layout.room()  # This refuses a step that is larger than the budget.
    for field, stored in zip(layout.fields, layout.stored, strict=True):
        if any(may_lose(dtype, stored) for dtype in found.dtypes[field.path]):
            for name, rows in _rows_of(field, layout, steps):
                if rows is not None:
                    check_exact(rows, field, stored, name)
    if table is not None and layout is not table.layout:
        _check_held_values(table, layout)
    if layout.order is not None:
        _check_order(table, layout, layout.order, steps, count)
    return layout, count


class _Survey:
    """The structure and the fields that hold the steps of `earlier`, and those added since."""

    def __init__(self, earlier: TableLayout | None, options: Options) -> None:
        self._earlier, self._options = earlier, options
        self._structure = None if earlier is None else earlier.structure
        self._fields = {} if earlier is None else {field.path: field for field in earlier.fields}
        self._settings = PartSettings.of_step(options)
        self._lengths: dict[KeyPath, int] = {}
        self.dtypes: defaultdict[KeyPath, set[np.dtype[Any]]] = defaultdict(set)

    def add(self, name: str, value: Any, batched: bool) -> None:
        self._lengths.clear()
        merger = Merger(name, partial(self._add_leaf, name), self._lengths.__setitem__)
        self._structure = merger.merge(self._structure, self._settings, value, (), batched)
        if value is None or self._structure.is_nullable:
            raise _nothing_in(name)

    def count_rows(self, name: str) -> int:
        if not self._lengths:
            raise _nothing_in(name)
        (first, count), *others = self._lengths.items()
        for path, length in others:
            if length != count:
                raise ShapeError(
                    f"{format_path(path, name)} has {length} rows, but {format_path(first, name)} "
                    f"has {count}: give each a row for every step"
                )
        return count

    def layout(self, name: str) -> TableLayout:
        structure, earlier = self._structure, self._earlier
        if structure is None or structure.size == 0:
            raise _nothing_in(name)
        fields = [self._field(path, part) for path, part in column_parts(structure).items()]
        if earlier is not None and structure is earlier.structure:
            if fields == earlier.fields:
                return earlier
            return TableLayout(self._options, structure, fields, earlier.groups)
        return TableLayout(self._options, structure, fields)

    def _field(self, path: KeyPath, part: Structure) -> Field:
        if path and path[-1] is FLAG:
            return Field(path, (), np.dtype(bool))
        field, fill = self._fields[path], part.settings.fill
        if fill is None:
            return field
        return widened(field, fill_array(field, fill)[np.newaxis], f"the fill for {field.name}")

    def _add_leaf(
        self, name: str, path: KeyPath, settings: PartSettings, leaf: Any, batched: bool
    ) -> None:
        field = self._fields.get(path)
        if field and not batched and type(leaf) is np.ndarray and _is_leaf_of(field, leaf):
            self.dtypes[path].add(leaf.dtype)
            return
        if batched and (count := count_rows(leaf)) is not None:
            self._lengths[path] = count
            if (
                count == 0
            ):  # An empty column, such as `np.array([])`, has no shape or dtype to show.
                return
        where = format_path(path, name)
        for rows in _chunks(leaf, where, self._options, settings.is_key, batched):
            field = field or Field.of(path, rows.shape[1:], rows.dtype, settings)
            is_too_long = isinstance(leaf, str) and rows.itemsize > field.dtype.itemsize
            if field.is_pinned and is_too_long and len(rows) == 0:
                raise cannot_hold(field, rows.dtype, where)
            field = self._fields[path] = widened(field, rows, where)
            self.dtypes[path].add(rows.dtype)


def _is_leaf_of(field: Field, array: NDArray[Any]) -> bool:
    return array.dtype == field.dtype and array.shape == field.shape


def _nothing_in(name: str) -> ShapeError:
    return ShapeError(f"{name} holds no arrays or numbers, so there is nothing to store")


def _chunks(
    leaf: Any, where: str, options: Options, is_key: bool, batched: bool
) -> Iterator[NDArray[Any]]:
    """`leaf` as arrays with a row for each step. Long text shows its dtype, and has no rows."""
    if isinstance(leaf, str) and len(leaf) > _LONG_TEXT and not (batched or leaf.endswith("\0")):
        yield np.empty(0, f"U{len(leaf)}")
        return
    pieces: Any = [leaf]
    if batched and (count := count_rows(leaf := unwrap(leaf))) and not is_jagged(leaf):
        size = chunk_rows(options, [leaf.shape[1:]], leaf[:1].nbytes)
        pieces = (leaf[start : start + size] for start in range(0, count, size))
    for piece in pieces:
        array = plain_array(piece, is_key)
        if array is None and isinstance(leaf, int):
            raise TypeError(f"{where} needs over 128 bits: give it as a string")
        if array is None and is_tensor(leaf) and dtype_of(leaf).hasobject:
            raise TypeError(
                f"{where} has dtype {leaf.dtype}, which no array can hold: convert it, as with "
                "dequantize"
            )
        if array is None and isinstance(piece, np.ndarray) and any(e is None for e in piece.flat):
            raise TypeError(
                f"{where} has None, or a table's null, inside a step's array: fill in a number. "
                "pandas writes NaN as null, and its own `read_parquet` gives NaN again"
            )
        if array is None:
            raise TypeError(
                f"{where} is {describe(leaf)} that is not plain data of a fixed size, so it cannot "
                "be kept within a budget: leave it out, or make it numbers"
            )
        if batched and array.ndim == 0:
            raise ShapeError(
                f"{where} is {describe(leaf)}, but extend needs an array with a row for each step: "
                "use append for one step"
            )
        yield array if batched else array[np.newaxis]


def _rows_of(
    field: Field, layout: TableLayout, steps: Incoming
) -> Iterator[tuple[str, NDArray[Any] | None]]:
    """The rows that `steps` have for `field` in order, each with the name of its value."""
    for name, value in steps.named():
        for leaf in leaves_at(layout.structure, value, field.path, steps.batched):
            if leaf is None:
                yield name, None
                continue
            if isinstance(leaf, str):
                yield name, np.array([str.__str__(leaf)])
                continue
            has_rows = steps.batched and np.ndim(leaf) > len(field.shape)
            for rows in _chunks(leaf, name, layout.options, field.is_key, has_rows):
                yield name, rows


def _check_held_values(table: Table, layout: TableLayout) -> None:
    indices = {field.path: index for index, field in enumerate(table.layout.fields)}
    for field, stored in zip(layout.fields, layout.stored, strict=True):
        index = indices.get(field.path)
        if index is None or stored == table.layout.stored[index]:
            continue
        if may_lose(table.layout.fields[index].dtype, stored):
            for (rows,) in tables.chunks(table, [index], layout.chunk_rows):
                check_exact(rows, field, stored, "an earlier step")


def _check_order(
    table: Table | None, layout: TableLayout, order: Sequence[int], steps: Incoming, count: int
) -> None:
    """Raise if a new step lacks its episode or time, or if two steps would have the same ones."""
    fields = [layout.fields[index] for index in order]
    arrays = [_last_keys(field, layout, steps, count) for field in fields]
    new = Keys(arrays)
    repeat = new.first_repeat()
    if table is not None and table.layout.order is not None:
        for chunk in tables.chunks(table, table.layout.order, layout.chunk_rows):
            if repeat < 0:
                held = [
                    ids.cast(rows, field.dtype) for rows, field in zip(chunk, fields, strict=True)
                ]
                repeat = new.first_shared(Keys(held))
    if repeat >= 0:
        rows = [array[repeat : repeat + 1] for array in arrays]
        *episode, time = [(ids.decode(r) if r.dtype in ids.DTYPES else r).item() for r in rows]
        raise ValueError(
            f"two steps have episode {episode if episode[1:] else episode[0]!r} and time {time}, "
            "so order cannot tell which one follows: give each episode an id of its own, or name "
            'it by several keys, as in order=(["run", "actor", "episode"], "t")'
        )


def _last_keys(field: Field, layout: TableLayout, steps: Incoming, count: int) -> NDArray[Any]:
    """One key of those `steps` that the table could hold at once, which are the last ones."""
    keys = np.empty(min(count, layout.most_checked), field.dtype)
    end = len(keys) - count
    for name, rows in _rows_of(field, layout, steps):
        if rows is None:
            raise ShapeError(f"{format_path(field.path, name)} is None, but order needs it")
        end += len(rows)
        if end > 0:
            kept = rows.ravel()[-end:]
            keys[end - len(kept) : end] = ids.cast(kept, field.dtype)
    return keys
