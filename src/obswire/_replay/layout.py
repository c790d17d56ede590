"""How a table holds steps of one schema: what each column and pool keeps, and at what cost."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from obswire._errors import CapacityError, ShapeError
from obswire._replay import ids
from obswire._replay.budget import Cost, PoolCost, Room
from obswire._replay.fields import Field
from obswire._replay.groups import FrameGroup, find_groups
from obswire._replay.native import CompressedPool, StepLinks, Structure, SumTree, Table
from obswire._replay.options import Options
from obswire._replay.structure import FLAG, column_parts, find, walk

NEVER = 2**63 - 1
"""The `next_rebalance` of a table whose room does not depend on how well its steps compress."""
_SLOT = np.dtype(np.uint32)
_MOST_LINKED = 2**31 - 1
_MOST_RECENT = 16
_LEAST_CHECKED = 2**12
_CHUNK_SHARE = 16
_CHUNK_BYTES = range(2**16, 2**26)


def chunk_rows(options: Options, shapes: Sequence[tuple[int, ...]], step_bytes: int) -> int:
    """How many steps with such leaves to copy at once, in a small share of `max_bytes`."""
    share = (options.max_bytes or NEVER) // _CHUNK_SHARE
    nbytes = min(max(share, _CHUNK_BYTES.start), _CHUNK_BYTES.stop)
    # A conversion may go through 64-bit numbers, or through an object for each leaf.
    return max(1, nbytes // max(1, step_bytes, sum(8 * prod(shape) + 16 for shape in shapes)))


class TableLayout:
    """The leaves of a step, and the groups of them that keep their frames in pools.

    Each group that is not compressed has a pool of its own. Those that are share one last pool,
    so that no memory is set aside for one that turns out to compress better than another.

    Attributes:
        order: The indices of the episode's leaves and last the time's, or None.
        pools: For each pool, its groups.
        cells: For each leaf, what its column holds for a step: the leaf, or its frames' slots.
        stored: For each leaf, the dtype of its stored bytes.
        fills: For each leaf, the value to store for None, or None.
        is_dense: Whether a batch of steps is just the columns, nested.
        ends, plans: What `windows` has worked out for this layout.
    """

    def __init__(
        self,
        options: Options,
        structure: Structure,
        fields: Sequence[Field],
        groups: Sequence[FrameGroup] | None = None,
    ) -> None:
        self.options, self.structure, self.fields = options, structure, fields
        for option in ("dtypes", "fill"):
            for key in getattr(options, option):
                find(structure, key, option)
        self.order = None if options.order is None else self._find_order(options.order_keys)
        encoded = [index for index, field in enumerate(fields) if field.dtype in ids.DTYPES]
        if groups is None:
            groups = find_groups(structure, fields, options, plain=[*(self.order or ()), *encoded])
        self.groups = groups
        self.pools = [[group] for group in groups if not group.is_compressed]
        self._compressed = [group for group in groups if group.is_compressed]
        self.pools += [self._compressed] if self._compressed else []
        self.is_compressed = bool(self._compressed)
        self.cells = list(fields)
        self.stored = [field.dtype for field in fields]
        for group in groups:
            for index in group.axes:
                shape = (group.frames_in(index, fields),) if group.is_stacked else ()
                self.cells[index] = Field(fields[index].path, shape, _SLOT)
                self.stored[index] = group.frame(fields).dtype
        self.cost = self._cost()
        self.fills = [
            None if path[-1:] == (FLAG,) else part.settings.fill
            for path, part in column_parts(structure).items()
        ]
        self.is_dense = not encoded and not any(
            part.is_null or part.is_nullable for _, part in walk(structure)
        )
        step_bytes = sum(
            prod(f.shape) * s.itemsize for f, s in zip(fields, self.stored, strict=True)
        )
        self.chunk_rows = chunk_rows(options, [field.shape for field in fields], step_bytes)
        self.ends: dict[Any, list[int]] = {}
        self.plans: dict[Any, Any] = {}

    @cached_property
    def like(self) -> Any:
        """A batch of no steps, which shows their nesting."""
        return self.structure.unflatten(np.empty((0, *f.shape), f.dtype) for f in self.fields)

    @property
    def most_checked(self) -> int:
        """How many steps of one call are checked for repeats: all that can stay in the table."""
        bought = (self.options.max_bytes or NEVER) // max(1, self.cost.step)
        return min(max(min(self.options.steps or NEVER, bought), _LEAST_CHECKED), _MOST_LINKED)

    def _find_order(self, keys: Sequence[Any]) -> list[int]:
        rule = "episode must be one int or string, or a UUID, under each of its keys"
        episode = [self._find_key(key, "iuUS", ids.DTYPES, rule) for key in keys[:-1]]
        return [*episode, self._find_key(keys[-1], "iu", (), "time must be one int")]

    def _find_key(self, key: Any, kinds: str, dtypes: Sequence[np.dtype[Any]], rule: str) -> int:
        found = find(self.structure, key, "order").leaf_columns
        if len(found) != 1:
            what = f"{len(found)} leaves" if found else "None"
            raise ShapeError(f"order names {key!r}, where a step has {what}, but a step's {rule}")
        field = self.fields[found[0]]
        is_id = field.dtype in dtypes or (field.dtype.kind in kinds and field.dtype.isnative)
        if prod(field.shape) != 1 or not is_id:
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

    def _cost(self) -> Cost:
        step, fixed = sum(cell.nbytes for cell in self.cells), 0
        if self.order is not None:
            step += StepLinks.STEP_BYTES
        if self.options.alpha is not None:
            step, fixed = step + SumTree.LEAF_BYTES, SumTree.FIXED_BYTES
        if self._compressed:
            fixed += CompressedPool.scratch_bytes(*self.scratch())
        for group in self.groups:
            for index, axis in group.axes.items():
                # Frames that lie along an inner axis are separated in a scratch leaf.
                if axis is not None and prod(self.fields[index].shape[:axis]) > 1:
                    fixed += replace(self.fields[index], dtype=self.stored[index]).nbytes
        return Cost(step, fixed, [self._pool_cost(groups) for groups in self.pools])

    def _pool_cost(self, groups: Sequence[FrameGroup]) -> PoolCost:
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
        return PoolCost(width, sum(slots), most, varies and self.options.steps is not None)

    def room(self, table: Table | None = None, buckets: Sequence[int] | None = None) -> Room:
        """What the budget buys. A `table` that keeps its pools shows how well steps compress."""
        cost = self.cost
        if table is not None:
            buckets = [len(pool.hints) for pool in table.storage.pools]
            if self._compressed and table.ring.length:
                *others, pool = cost.pools
                # Rows are cheaper than blocks, so the ring gets a little more than its share; but
                # never more than the pool, or data that stops compressing would flush it.
                seen = 0.95 * table.storage.pools[-1].slab.live / table.ring.length
                usual = min(max(seen, min(cost.step / pool.slot_bytes, pool.usual)), pool.most)
                cost = replace(cost, pools=[*others, replace(pool, usual=usual)])
        room = cost.room(self.options.steps, self.options.max_bytes, buckets)
        if self.order is not None and room.capacity > _MOST_LINKED:
            raise CapacityError(
                f"order cannot link {room.capacity:,} steps, only {_MOST_LINKED:,}: lower steps"
            )
        return room

    def first_rebalance(self, next_id: int) -> int:
        is_needed = self._compressed and self.options.max_bytes is not None
        return next_id + 1 if is_needed else NEVER

    def rebalance(self, table: Table) -> tuple[int, Room | None]:
        """Divide `max_bytes` anew between rows and compressed data, if one of them has run out.

        Returns the id of the step before which to look again, and the new room or None.
        """
        ring, slab = table.ring, table.storage.pools[-1].slab
        lacks_rows = ring.length == ring.capacity
        lacks_blocks = slab.live + self.cost.pools[-1].most > 0.98 * slab.limit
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
