"""What happens to steps that a table has refused: the table is adapted, or the refusal explained.

Everything that can be wrong with the steps is found before anything changes.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from obswire._errors import ShapeError
from obswire._replay import tables
from obswire._replay.budget import Room
from obswire._replay.layout import Layout
from obswire._replay.native import Nest, Table
from obswire._replay.options import Options
from obswire._replay.schema import (
    Field,
    Rows,
    by_column,
    check_exact,
    columns_under,
    leaf_paths,
    read_rows,
    widened,
)
from obswire._units import format_size
from obswire._values.arrays import as_array, has_rows, is_array
from obswire._values.combine import stack
from obswire._values.dtypes import may_lose
from obswire._values.lent import Lent
from obswire._values.tree import children, format_path, leaves, map_leaves, node_class
from obswire._warnings import warn_caller

_COSTLY_SHARE = 1.25
_COSTLY_BYTES = 2**24


def adapt(
    table: Table | None,
    options: Options,
    generator: np.random.BitGenerator,
    values: Mapping[str, Any],
    batched: bool,
    priorities: NDArray[np.float64] | None,
) -> Table | None:
    """A table that has the steps of `table` and takes all `values`; or None if those have no steps.

    The keys of `values` are what errors call them.
    """
    nest = Nest(None) if table is None else table.layout.nest
    for value in values.values():
        nest = nest.filled(value)
    rows = {name: read_rows(nest, value, name, batched=batched) for name, value in values.items()}
    count = len(next(iter(rows["steps"].values()))) if batched else len(rows)
    if priorities is not None and len(priorities) != count:
        raise ShapeError(
            f"there are {len(priorities):,} priorities for {count:,} steps: give one for each"
        )
    if count == 0:
        return None
    layout = _layout_for(table, options, nest, rows)
    for field, stored in zip(layout.fields, layout.stored, strict=True):
        for name, arrays in rows.items():
            if field.path in arrays:
                check_exact(arrays[field.path], field, stored, name)
    _check_order(table, layout, rows)
    if table is None:
        if batched:
            _warn_if_transposed(values["steps"], count)
        return tables.create(layout, layout.room(), generator)
    return _change_layout(table, layout)


def is_columns(table: Table | None, steps: Any) -> bool:
    """Whether what `extend` was given has a row for each step, rather than an item."""
    if isinstance(steps, list):
        return not _lists_steps(table, steps)
    return node_class(steps.__class__) is not None or is_array(steps)


def _lists_steps(table: Table | None, items: list[Any]) -> bool:
    """Whether `items` are steps, rather than the columns of steps that are themselves lists."""
    if not items or isinstance(items[0], Lent):
        return True
    if table is not None:
        return not _is_nested_like(table.layout.nest, items)
    if _are_alike(items):
        warn_caller(
            f"extend is reading this list as {len(items):,} columns, which make {len(items[0]):,} "
            f"steps. If it lists {len(items):,} steps, pass np.stack(steps). If it does list "
            "columns, pass tuple(columns) to say so."
        )
    return all(node_class(item.__class__) is not None for item in items)


def _are_alike(entries: Sequence[Any]) -> bool:
    return all(map(has_rows, entries)) and len({as_array(entry).shape for entry in entries}) == 1


def _warn_if_transposed(steps: Any, count: int) -> None:
    """Columns that are each a list of arrays most likely have an entry for each step."""
    columns = [column for _, column in children(steps) or ()]
    if not all(type(column) in (list, tuple) and _are_alike(column) for column in columns):
        return
    if len(lengths := set(map(len, columns))) == 1 and (length := lengths.pop()) > 1:
        warn_caller(
            f"extend is reading each column as a container of {length:,} arrays, which make "
            f"{count:,} steps. If the columns list {length:,} steps, stack each of them, or pass "
            "the list of steps."
        )


def _is_nested_like(nest: Nest, value: Any) -> bool:
    if value is None or nest.node is None:
        return node_class(value.__class__) is None
    parts = nest.node.parts(value)
    return parts is not None and all(map(_is_nested_like, nest.parts, parts))


def without_holes(steps: Any, options: Options) -> Any:
    """`steps`, with zeros for None in each column of objects, such as `stack` makes for those."""
    holes = [path for path, leaf in leaves(steps) if _has_holes(leaf)]
    if not holes:
        return steps
    nest = Nest(steps)
    for key in options.order or ():
        for index in columns_under(nest, key, "order").values():
            if index is not None and (path := leaf_paths(nest)[index]) in holes:
                raise ShapeError(f"{format_path(path, 'steps')} has a None, but order needs it")
    return map_leaves(_fill, steps)


def _has_holes(leaf: Any) -> bool:
    is_objects = isinstance(leaf, np.ndarray) and leaf.dtype == object and leaf.ndim == 1
    return is_objects and any(entry is None for entry in leaf)


def _fill(leaf: Any) -> Any:
    if not _has_holes(leaf):
        return leaf
    entries = [map_leaves(lambda x: x if x is None else as_array(x), entry) for entry in leaf]
    model = next((entry for entry in entries if entry is not None), None)
    if model is None:
        return None
    zeros = map_leaves(lambda x: x if x is None else np.zeros_like(x), model)
    return map_leaves(_fill, stack([zeros if entry is None else entry for entry in entries]))


def _layout_for(
    table: Table | None, options: Options, nest: Nest, rows: Mapping[str, Rows]
) -> Layout:
    fields = {} if table is None else {field.path: field for field in table.layout.fields}
    paths = leaf_paths(nest)
    groups = table.layout.groups if table is not None and len(paths) == len(fields) else None
    pins = {paths[i]: dtype for i, dtype in by_column(nest, options.dtypes, "dtypes").items()}
    for name, arrays in rows.items():
        for path, array in arrays.items():
            if path not in fields:
                fields[path] = Field(
                    path, array.shape[1:], pins.get(path, array.dtype), path in pins
                )
            fields[path] = widened(fields[path], array, name)
    return Layout(options, nest, [fields[path] for path in paths], groups)


def _check_order(table: Table | None, layout: Layout, rows: Mapping[str, Rows]) -> None:
    """Raise if a new step lacks its episode or time, or if two steps would have the same ones."""
    if layout.order is None:
        return
    keys = []
    for index in layout.order:
        field = layout.fields[index]
        for name, arrays in rows.items():
            if field.path not in arrays:
                raise ShapeError(f"{format_path(field.path, name)} is None, but order needs it")
        keys.append(
            np.concatenate([a[field.path].ravel().astype(field.dtype) for a in rows.values()])
        )
    if table is not None and table.layout.order is not None:
        held = [_read_all(table, index).ravel() for index in table.layout.order]
        near = np.isin(held[0], keys[0])
        keys = [np.concatenate([old[near], new]) for old, new in zip(held, keys, strict=True)]
    by_step = np.lexsort(keys)
    episodes, times = (key[by_step] for key in keys)
    for at in np.flatnonzero((episodes[1:] == episodes[:-1]) & (times[1:] == times[:-1])):
        raise ValueError(
            f"two steps have episode {episodes[at].item()!r} and time {times[at]}, so order cannot "
            "tell which one follows: give each episode of each actor an id of its own"
        )


def _read_all(table: Table, index: int) -> NDArray[Any]:
    return table.storage.read([table.storage.columns[index]], [np.arange(table.ring.length)])[0]


def _change_layout(table: Table, layout: Layout) -> Table:
    """Give the steps of `table` the leaves and dtypes of `layout`. The oldest leave if need be."""
    indices = {field.path: index for index, field in enumerate(table.layout.fields)}
    changes, wider = [], []
    for field, stored in zip(layout.fields, layout.stored, strict=True):
        if field.path not in indices:
            changes.append(f"adding {field.name}")
            continue
        index = indices[field.path]
        old = table.layout.fields[index]
        if stored != table.layout.stored[index] and may_lose(old.dtype, stored):
            check_exact(_read_all(table, index), field, stored, "an earlier step")
        if field.dtype != old.dtype:
            changes.append(f"widening {field.name} to {field.dtype}")
            wider.append(old)
    in_place = tables.keeps_pools(table, layout)
    room = layout.room(table if in_place else None)
    if wider:
        _warn_if_costly(table, layout, room, ", ".join(changes), wider)
    if in_place:
        return tables.recast(table, layout, room, ", ".join(changes))
    return tables.refill(table, layout, room)


def _warn_if_costly(
    table: Table, layout: Layout, room: Room, change: str, wider: list[Field]
) -> None:
    before, after = table.layout.price.usual, layout.price.usual
    is_compressed = any(group.is_compressed for group in layout.groups)
    loses_steps = room.capacity * _COSTLY_SHARE < table.ring.capacity
    if after < before * _COSTLY_SHARE or not (
        loses_steps or (after - before) * room.capacity >= _COSTLY_BYTES
    ):
        return
    cost = f"a step then takes {format_size(round(after))}, not {format_size(round(before))}"
    if is_compressed:
        cost += ", before compression"
    elif loses_steps:
        cost += f", and max_bytes holds {room.capacity:,} steps, not {table.ring.capacity:,}"
    pins = {_key(field): str(field.dtype) for field in wider}
    warn_caller(
        f"The replay buffer is {change} to hold a new step: {cost}. To prevent that, convert such "
        f"steps first, or make the buffer with dtypes={pins}."
    )


def _key(field: Field) -> Any:
    return field.path[0] if len(field.path) == 1 else field.path
