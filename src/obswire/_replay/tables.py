"""Making a table, counting its memory, and reading it in chunks."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from obswire._replay.budget import BUCKET, Growth, Room, admit, take_memory
from obswire._replay.fields import Field, convert, fill_bytes
from obswire._replay.groups import MOST_SHARERS
from obswire._replay.layout import TableLayout
from obswire._replay.native import (
    Column,
    CompressedPool,
    Pool,
    Prioritized,
    Ring,
    Rows,
    Selector,
    Slab,
    StepLinks,
    Storage,
    Table,
)

_SEGMENT_BYTES = 2**25  # From this size on, malloc gives freed memory back to the system.
_HUGE_PAGES_IN_SEGMENT = 16  # Writing one byte may take a whole one, of 2 MiB.


def create(
    layout: TableLayout,
    room: Room,
    generator: np.random.BitGenerator,
    *,
    start: int = 0,
    first_id: int = 0,
    highest: float = -1.0,
    is_bare: bool = False,
) -> Table:
    """An empty table that has taken its memory. Its first step will be in row `start`.

    One that `is_bare` has no links or priorities until `complete` adds them.
    """
    fix = "lower steps or max_bytes"
    if layout.options.max_bytes is None and not all(pool.is_lazy for pool in layout.cost.pools):
        fix += " (without max_bytes, next_of must allow for steps that share nothing)"
    purpose = f"a replay buffer of {room.capacity:,} such steps"
    spare = admit(bytes_to_take(layout, room), purpose, fix)
    growth = Growth(spare, _SEGMENT_BYTES // _HUGE_PAGES_IN_SEGMENT)
    ring = Ring(room.capacity, 0, start, first_id)
    cells = [Rows(empty_column(cell, room.capacity)) for cell in layout.cells]
    made = [_pool(layout, room, index, growth) for index in range(len(layout.pools))]
    arrays = [rows.array for rows in cells]
    for pool, slots in zip(made, _taken(layout, room), strict=True):
        arrays += [pool.hints, *pool.slab.runs(slots)]
    take_memory(arrays)
    storage = new_storage(layout, ring, cells, made)
    table = Table(
        layout, storage, None, Selector(ring, generator), layout.first_rebalance(first_id)
    )
    if not is_bare:
        complete(table, generator, highest)
    return table


def complete(table: Table, generator: np.random.BitGenerator, highest: float) -> None:
    """Give a bare table its links and a tree for its priorities, if its options ask for them."""
    ring, alpha = table.ring, table.layout.options.alpha
    selector = table.selector if alpha is None else Prioritized(ring, generator, alpha, highest)
    table.attach(new_links(table.layout, ring, table.storage), selector)


def bytes_to_take(layout: TableLayout, room: Room) -> int:
    """The memory that the machine must have for a new table."""
    pools = zip(layout.cost.pools, room.limits, strict=True)
    return layout.cost.total(room, [0 if pool.is_lazy else limit for pool, limit in pools])


def room_of(table: Table) -> Room:
    pools = table.storage.pools
    return Room(table.ring.capacity, [p.slab.limit for p in pools], [len(p.hints) for p in pools])


def nbytes_of(table: Table) -> int:
    """The memory that `table` has taken. The far end of a pool counts only once it is used."""
    room = room_of(table)
    reached = [pool.slab.reached for pool in table.storage.pools]
    return table.layout.cost.total(room, list(map(max, reached, _taken(table.layout, room))))


def chunk_indices(start: int, stop: int, size: int) -> Iterator[NDArray[np.int64]]:
    return (np.arange(at, min(at + size, stop), dtype=np.int64) for at in range(start, stop, size))


def chunks(table: Table, indices: Sequence[int], size: int) -> Iterator[list[NDArray[Any]]]:
    """The columns at `indices` for every step, oldest first, in `size` rows at a time."""
    columns = [table.storage.columns[index] for index in indices]
    for steps in chunk_indices(0, table.ring.length, size):
        yield table.storage.read(columns, [steps] * len(columns))


def _taken(layout: TableLayout, room: Room) -> list[int]:
    """For each pool, the slots whose memory is taken at once."""
    return [
        0 if pool.is_lazy else limit if groups[0].is_compressed else min(limit, room.capacity)
        for pool, groups, limit in zip(layout.cost.pools, layout.pools, room.limits, strict=True)
    ]


def empty_column(cell: Field, count: int) -> NDArray[Any]:
    return np.empty((count, *cell.shape), cell.dtype)


def _pool(layout: TableLayout, room: Room, index: int, growth: Growth) -> Pool:
    group, cost = layout.pools[index][0], layout.cost.pools[index]
    slab = Slab(cost.width, room.limits[index], _SEGMENT_BYTES, growth.admit)
    if cost.is_lazy:
        growth.lazy_slabs.add(slab)
    hints = np.empty((room.buckets[index], *BUCKET), np.uint32)
    if group.is_compressed:
        return CompressedPool(slab, hints, *layout.scratch())
    # A `next_obs` is done once its `obs` has come, and its hint can then make way for others.
    return Pool(slab, hints, MOST_SHARERS if group.is_stacked else len(group.axes))


def new_storage(
    layout: TableLayout, ring: Ring, cells: Sequence[Rows], pools: Sequence[Pool]
) -> Storage:
    places = {
        index: (pool, axis)
        for pool, groups in zip(pools, layout.pools, strict=True)
        for group in groups
        for index, axis in group.axes.items()
    }
    columns = []
    for index, (field, stored) in enumerate(zip(layout.fields, layout.stored, strict=True)):
        like = np.empty((0, *field.shape), stored)
        convert_leaf = partial(convert, field, stored, layout.chunk_rows)
        fill = partial(fill_bytes, field, stored, layout.fills[index])
        pool, axis = places.get(index, (None, None))
        columns.append(
            Column(cells[index], like, field.dtype, convert_leaf, fill, field.is_pinned, pool, axis)
        )
    may_evict = layout.options.max_bytes is not None
    return Storage(ring, layout.structure, columns, pools, layout.chunk_rows, may_evict)


def new_links(layout: TableLayout, ring: Ring, storage: Storage) -> StepLinks | None:
    if layout.order is None:
        return None
    return StepLinks(ring, [storage.columns[index] for index in layout.order], layout.most_checked)
