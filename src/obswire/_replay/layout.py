"""How a table holds steps of one schema: what each column and pool keeps, and at what price."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from obswire._errors import CapacityError, ShapeError
from obswire._replay.budget import PoolPrice, Price, Room
from obswire._replay.groups import Group, find_groups
from obswire._replay.native import CompressedPool, Links, Nest, SumTree, Table
from obswire._replay.options import Options
from obswire._replay.schema import Field, columns_under

NEVER = 2**63 - 1
"""The `next_review` of a table whose room does not depend on how well its steps compress."""
_SLOT = np.dtype(np.uint32)
_MOST_LINKED = 2**31 - 1
_MOST_RECENT = 16


class Layout:
    """The leaves of a step, and the groups of them that keep their frames in pools.

    Each group that is not compressed has a pool of its own. Those that are share one last pool,
    so that no memory is set aside for one that turns out to compress better than another.

    Attributes:
        order: The indices of the episode's and the time's leaves, or None.
        pools: For each pool, its groups.
        cells: For each leaf, what its column holds for a step: the leaf, or its frames' slots.
        stored: For each leaf, the dtype of its stored bytes.
    """

    def __init__(
        self,
        options: Options,
        nest: Nest,
        fields: Sequence[Field],
        groups: Sequence[Group] | None = None,
    ) -> None:
        self.options, self.nest, self.fields = options, nest, fields
        self._columns: dict[Any, list[int]] = {}
        self.order = None if options.order is None else self._find_order(*options.order)
        if groups is None:
            groups = find_groups(nest, fields, options, plain=self.order or ())
        self.groups = groups
        self.pools = [[group] for group in groups if not group.is_compressed]
        self._compressed = [group for group in groups if group.is_compressed]
        self.pools += [self._compressed] if self._compressed else []
        self.cells = list(fields)
        self.stored = [field.dtype for field in fields]
        for group in groups:
            for index in group.axes:
                shape = (group.frames_in(index, fields),) if group.is_stacked else ()
                self.cells[index] = Field(fields[index].path, shape, _SLOT)
                self.stored[index] = group.frame(fields).dtype
        self.price = self._price()

    def columns(self, key: Any, option: str) -> list[int]:
        """The indices of the leaves below `key`. `option` is what an error blames."""
        if key not in self._columns:
            found = columns_under(self.nest, key, option).values()
            self._columns[key] = [index for index in found if index is not None]
        return self._columns[key]

    def _find_order(self, episode: Any, time: Any) -> tuple[int, int]:
        return (
            self._find_scalar(episode, "iuUS", "episode must be one int or string"),
            self._find_scalar(time, "iu", "time must be one int"),
        )

    def _find_scalar(self, key: Any, kinds: str, rule: str) -> int:
        found = self.columns(key, "order")
        if len(found) != 1:
            what = f"{len(found)} leaves" if found else "None"
            raise ShapeError(f"order names {key!r}, where a step has {what}, but a step's {rule}")
        field = self.fields[found[0]]
        if prod(field.shape) != 1 or field.dtype.kind not in kinds or not field.dtype.isnative:
            raise ShapeError(
                f"order names {field.name}, which has dtype {field.dtype} and shape {field.shape}, "
                f"but a step's {rule}"
            )
        return found[0]

    def scratch(self) -> tuple[int, int]:
        """The size of the widest compressed frame, and how many are kept decoded."""
        widest = max(group.frame(self.fields).nbytes for group in self._compressed)
        frames = sum(group.step_frames(self.fields) for group in self._compressed)
        return widest, min(frames, _MOST_RECENT)

    def _price(self) -> Price:
        step, fixed = sum(cell.nbytes for cell in self.cells), 0
        if self.order is not None:
            step += Links.STEP_BYTES
        if self.options.alpha is not None:
            step, fixed = step + SumTree.LEAF_BYTES, SumTree.FIXED_BYTES
        if self._compressed:
            fixed += CompressedPool.scratch_bytes(*self.scratch())
        for group in self.groups:
            for index, axis in group.axes.items():
                # Frames that lie along an inner axis are separated in a scratch leaf.
                if axis is not None and prod(self.fields[index].shape[:axis]) > 1:
                    fixed += replace(self.fields[index], dtype=self.stored[index]).nbytes
        return Price(step, fixed, [self._pool_price(groups) for groups in self.pools])

    def _pool_price(self, groups: Sequence[Group]) -> PoolPrice:
        """A step is expected to add one frame to each group, and that frame not to compress."""
        sizes = [group.frame(self.fields).nbytes for group in groups]
        width, slots = sizes[0], [1]
        if groups[0].is_compressed:
            width, slots = CompressedPool.BLOCK_BYTES, list(map(CompressedPool.blocks, sizes))
        most = sum(
            n * group.step_frames(self.fields) for n, group in zip(slots, groups, strict=True)
        )
        # Given a number of steps, the worst case of these pools is far more than they will need.
        varies = groups[0].is_compressed or groups[0].is_stacked
        return PoolPrice(width, sum(slots), most, varies and self.options.steps is not None)

    def room(self, table: Table | None = None) -> Room:
        """What the budget buys. A `table` that keeps its pools shows how well steps compress."""
        price, buckets = self.price, None
        if table is not None:
            buckets = [len(pool.hints) for pool in table.storage.pools]
            if self._compressed and table.ring.length:
                *others, pool = price.pools
                # Rows are cheaper than blocks, so the ring gets a little more than its share; but
                # never more than the pool, or data that stops compressing would flush it.
                seen = 0.95 * table.storage.pools[-1].slab.live / table.ring.length
                usual = min(max(seen, min(price.step / pool.slot_bytes, pool.usual)), pool.most)
                price = replace(price, pools=[*others, replace(pool, usual=usual)])
        room = price.room(self.options.steps, self.options.max_bytes, buckets)
        if self.order is not None and room.capacity > _MOST_LINKED:
            raise CapacityError(
                f"order cannot link {room.capacity:,} steps, only {_MOST_LINKED:,}: lower steps"
            )
        return room

    def first_review(self, first_id: int) -> int:
        is_needed = self._compressed and self.options.max_bytes is not None
        return first_id + 1 if is_needed else NEVER

    def review(self, table: Table) -> tuple[int, Room | None]:
        """Divide `max_bytes` anew between rows and compressed data, if one of them has run out.

        Returns the id of the step before which to look again, and the new room or None.
        """
        ring, slab = table.ring, table.storage.pools[-1].slab
        lacks_rows = ring.length == ring.capacity
        lacks_blocks = slab.live + self.price.pools[-1].most > 0.98 * slab.limit
        better = None
        if lacks_rows or lacks_blocks:
            room = self.room(table)
            enough = min(1.02 * ring.capacity, self.options.steps or NEVER)
            gains_rows = room.capacity > ring.capacity and room.capacity >= enough
            gains_blocks = room.limits[-1] > 1.02 * slab.limit
            better = (
                room if (lacks_rows and gains_rows) or (lacks_blocks and gains_blocks) else None
            )
        wait = max(16, ring.length // 8)
        free_rows = (ring.capacity if better is None else better.capacity) - ring.length
        if free_rows > 0 and not lacks_blocks:
            wait = min(wait, free_rows)
        return ring.first_id + ring.length + wait, better
