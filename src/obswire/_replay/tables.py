"""Making a table, counting its memory, and giving its steps another layout."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from obswire._replay.budget import BUCKET, Room, admit, take_memory
from obswire._replay.groups import MOST_SHARERS
from obswire._replay.layout import Layout
from obswire._replay.native import (
    Column,
    CompressedPool,
    Links,
    Pool,
    Prioritized,
    Ring,
    Rows,
    Selector,
    Slab,
    Storage,
    Table,
)
from obswire._replay.schema import Field, convert
from obswire._values.tree import KeyPath

_SEGMENT_BYTES = 2**25  # From this size on, malloc gives freed memory back to the system.
_CHUNK_BYTES = 2**22
_FIX = "lower steps or max_bytes"


def create(
    layout: Layout,
    room: Room,
    generator: np.random.BitGenerator,
    *,
    start: int = 0,
    first_id: int = 0,
    highest: float = -1.0,
    next_review: int | None = None,
) -> Table:
    """An empty table that has taken its memory. Its first step will be in row `start`."""
    pools = list(zip(layout.price.pools, room.limits, strict=True))
    needed = layout.price.total(room, [0 if pool.is_lazy else limit for pool, limit in pools])
    fix = _FIX
    if layout.options.max_bytes is None and not all(pool.is_lazy for pool, _ in pools):
        fix += " (without max_bytes, next_of must allow for steps that share nothing)"
    admit(needed, f"a replay buffer of {room.capacity:,} such steps", fix)
    ring = Ring(room.capacity, 0, start, first_id)
    cells = [Rows(_empty(cell, room.capacity)) for cell in layout.cells]
    made = [_pool(layout, room, index) for index in range(len(pools))]
    arrays = [rows.array for rows in cells]
    for pool, slots in zip(made, _taken(layout, room), strict=True):
        arrays += [pool.hints, *pool.slab.runs(slots)]
    take_memory(arrays)
    alpha = layout.options.alpha
    selector = (
        Selector(ring, generator) if alpha is None else Prioritized(ring, generator, alpha, highest)
    )
    if next_review is None:
        next_review = layout.first_review(first_id)
    return _assemble(layout, ring, cells, made, selector, next_review)


def room_of(table: Table) -> Room:
    pools = table.storage.pools
    return Room(table.ring.capacity, [p.slab.limit for p in pools], [len(p.hints) for p in pools])


def nbytes_of(table: Table) -> int:
    """The memory that `table` has taken. The far end of a pool counts only once it is used."""
    room = room_of(table)
    reached = [pool.slab.reached for pool in table.storage.pools]
    return table.layout.price.total(room, list(map(max, reached, _taken(table.layout, room))))


def keeps_pools(table: Table, layout: Layout) -> bool:
    """Whether the frames in the pools of `table` are just what `layout` would store."""

    def contents(layout: Layout) -> list[list[tuple[KeyPath, int | None, np.dtype[Any]]]]:
        return [
            [(layout.fields[i].path, axis, layout.stored[i]) for i, axis in group.axes.items()]
            for groups in layout.pools
            for group in groups
        ]

    return contents(table.layout) == contents(layout)


def recast(table: Table, layout: Layout, room: Room, purpose: str) -> Table:
    """A table of `layout` that takes over the pools of `table`, and every unchanged column."""
    old = dict(zip(table.layout.cells, table.storage.columns, strict=True))
    changed = [cell for cell in layout.cells if cell not in old]
    admit(sum(cell.nbytes for cell in changed) * room.capacity, purpose, f"use dtypes=, or {_FIX}")
    arrays = {cell: _empty(cell, room.capacity) for cell in changed}
    take_memory(list(arrays.values()))
    table.resize(room.capacity, room.limits)
    earlier = {cell.path: column.cells.array for cell, column in old.items()}
    for cell, array in arrays.items():
        if cell.path in earlier:
            array[:] = earlier[cell.path]
    cells = [old[cell].cells if cell in old else Rows(arrays[cell]) for cell in layout.cells]
    pools = table.storage.pools
    return _assemble(layout, table.ring, cells, pools, table.selector, table.next_review)


def refill(table: Table, layout: Layout, room: Room) -> Table:
    """A new table of `layout`, with the newest steps of `table` that fit, under the same ids."""
    ring, prioritized = table.ring, table.prioritized
    new = create(
        layout,
        room,
        table.selector.generator,
        first_id=ring.first_id,
        highest=-1.0 if prioritized is None else prioritized.highest,
    )
    columns, paths = table.storage.columns, [field.path for field in table.layout.fields]
    count = max(1, _CHUNK_BYTES // max(1, sum(field.nbytes for field in layout.fields)))
    for start in range(0, ring.length, count):
        indices = np.arange(start, min(start + count, ring.length))
        leaves = dict(zip(paths, table.storage.read(columns, [indices] * len(paths)), strict=True))
        new.refill([leaves.get(field.path) for field in layout.fields])
    if prioritized is not None and new.prioritized is not None:
        new.prioritized.restore(prioritized.save())
    return new


def _taken(layout: Layout, room: Room) -> list[int]:
    """For each pool, the slots whose memory is taken at once."""
    return [
        0 if pool.is_lazy else limit if groups[0].is_compressed else min(limit, room.capacity)
        for pool, groups, limit in zip(layout.price.pools, layout.pools, room.limits, strict=True)
    ]


def _empty(cell: Field, count: int) -> NDArray[Any]:
    return np.empty((count, *cell.shape), cell.dtype)


def _pool(layout: Layout, room: Room, index: int) -> Pool:
    group = layout.pools[index][0]
    admit_more = partial(admit, purpose="room for more frames in this replay buffer", fix=_FIX)
    slab = Slab(layout.price.pools[index].width, room.limits[index], _SEGMENT_BYTES, admit_more)
    hints = np.empty((room.buckets[index], *BUCKET), np.uint32)
    if group.is_compressed:
        return CompressedPool(slab, hints, *layout.scratch())
    # A `next_obs` is done once its `obs` has come, and its hint can then make way for others.
    return Pool(slab, hints, MOST_SHARERS if group.is_stacked else len(group.axes))


def _assemble(
    layout: Layout,
    ring: Ring,
    cells: Sequence[Rows],
    pools: Sequence[Pool],
    selector: Selector,
    next_review: int,
) -> Table:
    places = {
        index: (pool, axis)
        for pool, groups in zip(pools, layout.pools, strict=True)
        for group in groups
        for index, axis in group.axes.items()
    }
    columns = []
    for index, (field, stored) in enumerate(zip(layout.fields, layout.stored, strict=True)):
        like, convert_leaf = np.empty((0, *field.shape), stored), partial(convert, field, stored)
        pool, axis = places.get(index, (None, None))
        columns.append(
            Column(cells[index], like, field.dtype, convert_leaf, field.is_pinned, pool, axis)
        )
    storage = Storage(ring, layout.nest, columns, pools)
    order = layout.order
    links = None if order is None else Links(ring, columns[order[0]], columns[order[1]])
    return Table(layout, storage, links, selector, next_review)
