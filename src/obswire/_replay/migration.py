"""Giving the steps of a table another layout: a wider dtype, or a part that they did not have."""

import contextlib
import signal
import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from obswire._errors import CapacityError, ShapeError
from obswire._replay import ids, tables
from obswire._replay.budget import Room, admit, take_memory
from obswire._replay.fields import Field, fill_bytes
from obswire._replay.layout import TableLayout
from obswire._replay.native import Rows, Selector, StepLinks, SumTree, Table
from obswire._replay.structure import FLAG, option_key, walk
from obswire._tree.tree import KeyPath
from obswire._units import format_size
from obswire._warnings import warn_caller

_ROUNDS = 16  # Steps move in this many rounds, and the budget is exceeded by two rounds' worth.
_LEAST_KEPT_BY_WIDENING = 0.75
_LEAST_KEPT_BY_ADDING = 0.5  # Unlike a wider dtype, a new part or a longer id is no mistake.
_COSTLY_SHARE = 1.25
_COSTLY_BYTES = 2**24
_FIX = "use dtypes=, or lower steps or max_bytes"


class TooWide(ShapeError, CapacityError):
    """A step is so much larger than the others that many of those would have to leave."""


def migrate(table: Table, layout: TableLayout) -> Table:
    """A table of `layout` with the newest steps of `table` that fit, under the same ids.

    It uses `table` up. An error comes before anything has changed.
    """
    old = {field.path: field for field in table.layout.fields}
    wider = [f for f in layout.fields if f.path in old and f.dtype != old[f.path].dtype]
    changes = [f"widening {field.name} to {field.dtype}" for field in wider]
    changes += [f"adding {field.name}" for field in layout.fields if field.path not in old]
    change = ", ".join(changes)
    pins = {option_key(f.path): str(old[f.path].dtype) for f in wider if not f.is_key}
    keeps_pools = _pool_contents(table.layout) == _pool_contents(layout)
    room = layout.room(table if keeps_pools else None)
    _check_cost(table, layout, room, change, pins)
    max_bytes = layout.options.max_bytes
    if keeps_pools and (max_bytes is None or _spare(table, layout, room) <= _slack(max_bytes)):
        return _replace_columns(table, layout, room, change)
    return _move_steps(table, layout, room, change)


@contextlib.contextmanager
def interrupts_deferred() -> Iterator[None]:
    """Hold back Ctrl-C and `ray.cancel`, which would leave the steps in two tables."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    caught: list[Any] = []
    signal.signal(signal.SIGINT, lambda *arguments: caught.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if caught:
            handler(*caught[0])


def _slack(max_bytes: int) -> int:
    return 2 * max_bytes // _ROUNDS


def _check_cost(
    table: Table, layout: TableLayout, room: Room, change: str, pins: dict[Any, str]
) -> None:
    """Refuse a change for which many steps would leave, and warn of one that takes much room."""
    before, after, held = table.layout.cost.usual, layout.cost.usual, table.ring.length
    cost = f"a step takes {format_size(round(after))}, not {format_size(round(before))}"
    cost += " before compression" if layout.is_compressed else ""
    fix = f"convert such steps first, or make the buffer with dtypes={pins}"
    kept = _steps_that_fit(table, layout, room)
    if kept < held * (_LEAST_KEPT_BY_WIDENING if pins else _LEAST_KEPT_BY_ADDING):
        if not pins:
            fix = "begin with such a step, or extend a larger buffer with this one"
        raise TooWide(
            f"this step needs the replay buffer to drop about {held - kept:,} of its {held:,} "
            f"steps, since after {change}, {cost}: {fix}"
        )
    holds_fewer = not layout.is_compressed and room.capacity * _COSTLY_SHARE < table.ring.capacity
    is_costly = holds_fewer or (after - before) * room.capacity >= _COSTLY_BYTES
    if pins and is_costly and after >= before * _COSTLY_SHARE:
        if holds_fewer:
            cost += f", and max_bytes holds {room.capacity:,} steps, not {table.ring.capacity:,}"
        warn_caller(f"The replay buffer is {change}, so {cost}. To prevent that, {fix}.")


def _steps_that_fit(table: Table, layout: TableLayout, room: Room) -> int:
    """How many steps `layout` holds, if they share and compress as those of `table` do."""
    old, new, max_bytes = table.layout.cost, layout.cost, layout.options.max_bytes
    if max_bytes is None or not old.pools or not table.ring.length:
        return room.capacity
    pools = zip(table.storage.pools, old.pools, strict=True)
    pooled = sum(pool.slab.live * cost.slot_bytes for pool, cost in pools) / table.ring.length
    each = new.step + pooled * (new.usual - new.step) / (old.usual - old.step)
    fit = max(1, int((max_bytes - new.fixed) / each))
    return fit if layout.is_compressed else min(fit, room.capacity)


def _pool_contents(layout: TableLayout) -> list[list[tuple[KeyPath, int | None, np.dtype[Any]]]]:
    return [
        [(layout.fields[i].path, axis, layout.stored[i]) for i, axis in group.axes.items()]
        for groups in layout.pools
        for group in groups
    ]


def _new_cells(table: Table, layout: TableLayout) -> list[Field]:
    return [cell for cell in layout.cells if cell not in table.layout.cells]


def _spare(table: Table, layout: TableLayout, room: Room) -> int:
    """The bytes that exist twice while `_replace_columns` runs."""
    each = sum(cell.nbytes for cell in _new_cells(table, layout))
    each += 0 if table.links is None else StepLinks.STEP_BYTES
    each += 0 if table.prioritized is None else 2 * SumTree.LEAF_BYTES
    return each * room.capacity


def _true_flags(earlier: TableLayout) -> set[KeyPath]:
    """The flags that are true for every earlier step, should they be new."""
    return {(*path, FLAG) for path, part in walk(earlier.structure) if not part.is_null}


def _replace_columns(table: Table, layout: TableLayout, room: Room, change: str) -> Table:
    """The new table takes over the pools of `table`, and every column that stays as it is."""
    new_cells = _new_cells(table, layout)
    admit(sum(cell.nbytes for cell in new_cells) * room.capacity, change, _FIX)
    arrays = {cell: tables.empty_column(cell, room.capacity) for cell in new_cells}
    take_memory(list(arrays.values()))
    table.resize(room.capacity, room.limits)
    old = {
        cell.path: column.cells
        for cell, column in zip(table.layout.cells, table.storage.columns, strict=True)
    }
    true_flags, cells = _true_flags(table.layout), []
    for cell, fill in zip(layout.cells, layout.fills, strict=True):
        if (array := arrays.get(cell)) is None:
            cells.append(old[cell.path])
            continue
        if cell.path in old:
            earlier = old[cell.path].array
            array[:] = ids.cast(earlier, cell.dtype) if cell.dtype == ids.INT128 else earlier
        elif cell.path in true_flags:
            array[:] = True
        elif fill is not None and cell.nbytes:
            array[:] = np.ndarray(cell.shape, cell.dtype, fill_bytes(cell, cell.dtype, fill))
        cells.append(Rows(array))
    storage = tables.new_storage(layout, table.ring, cells, table.storage.pools)
    links = tables.new_links(layout, table.ring, storage)
    return Table(layout, storage, links, table.selector, table.next_rebalance)


def _move_steps(old: Table, layout: TableLayout, room: Room, change: str) -> Table:
    """The steps move in rounds, and after each the old table gives its memory to the new one."""
    ring, generator, prioritized = old.ring, old.selector.generator, old.prioritized
    max_bytes = layout.options.max_bytes
    if max_bytes is None:
        new = tables.create(layout, room, generator, first_id=ring.first_id, is_bare=True)
    else:
        needed = tables.bytes_to_take(layout, room)
        admit(needed + min(needed, _slack(max_bytes)) - tables.nbytes_of(old), change, _FIX)
        least = _within(layout, 0, room)
        first = least.room(buckets=room.buckets)
        new = tables.create(least, first, generator, first_id=ring.first_id, is_bare=True)
    new.storage.reserve(1)  # With `max_bytes`, nothing after this can be refused memory.
    masses = None if prioritized is None else prioritized.save()
    highest = -1.0 if prioritized is None else prioritized.highest
    del prioritized
    left, each = ring.length, ring.length // _ROUNDS + 1
    while left:
        if max_bytes is not None:
            old.attach(None, Selector(ring, generator))
            _keep_newest(old, left)
            budget = max_bytes + _slack(max_bytes) - tables.nbytes_of(old)
            _resize(new, _within(layout, min(budget, max_bytes), room))
        start = ring.length - left
        left -= min(each, left)
        for indices in tables.chunk_indices(start, ring.length - left, layout.chunk_rows):
            new.put_columns(_read_as(layout, old, indices))
    if max_bytes is not None:
        _keep_newest(old, 1)
        _resize(new, layout)
    tables.complete(new, generator, highest)
    if new.prioritized is not None and masses is not None:
        new.prioritized.restore(masses)
    return new


def _within(layout: TableLayout, max_bytes: int, room: Room) -> TableLayout:
    """`layout` with a smaller budget, which is enough for one step."""
    options = replace(layout.options, max_bytes=max(max_bytes, layout.cost.least(room.buckets)))
    smaller = TableLayout(options, layout.structure, layout.fields, layout.groups)
    smaller.chunk_rows = layout.chunk_rows  # The table keeps this when its budget grows.
    return smaller


def _resize(table: Table, layout: TableLayout) -> None:
    room = layout.room(table)
    table.resize(room.capacity, room.limits)
    table.layout = layout
    table.next_rebalance = layout.first_rebalance(table.ring.first_id + table.ring.length)


def _keep_newest(table: Table, count: int) -> None:
    """Drop all other steps, and give back the memory that these do not need."""
    table.resize(count, tables.room_of(table).limits)
    pools = zip(table.storage.pools, table.layout.cost.pools, strict=True)
    table.resize(count, [max(pool.slab.live, cost.most) for pool, cost in pools])


def _read_as(layout: TableLayout, table: Table, indices: NDArray[Any]) -> list[NDArray[Any] | None]:
    """Steps of `table`, as the columns of `layout`."""
    columns: Sequence[Any] = table.storage.columns
    arrays = table.storage.read(columns, [indices] * len(columns))
    known = dict.fromkeys(_true_flags(table.layout), np.ones(len(indices), bool))
    known |= {field.path: rows for field, rows in zip(table.layout.fields, arrays, strict=True)}
    return [known.get(field.path) for field in layout.fields]
