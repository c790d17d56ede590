"""The memory of a replay buffer: making it, widening its dtypes, saving it and loading it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from obswire._errors import ShapeError
from obswire._replay.budget import (
    BUCKET,
    COUNTER_BYTES,
    SLOT,
    Budget,
    Plan,
    Shared,
    admit,
    take_memory,
)
from obswire._replay.native import Column, Nest, Pool, Ring
from obswire._replay.schema import (
    Field,
    common_dtype,
    convert,
    fields_of,
    is_exact,
    linked_fields,
    may_lose,
    read_rows,
)
from obswire._values.tree import format_path

_LEAST_SHARED = 16  # a narrower row costs about as much to refer to as to store again
_MOST_SHARERS = 255


@dataclass(frozen=True)
class Layout:
    """The leaves of a step, and for each pool the indices of those that share it."""

    fields: Sequence[Field]
    groups: Sequence[Sequence[int]]

    @classmethod
    def linking(cls, fields: Sequence[Field], links: Mapping[Any, Any]) -> Self:
        groups = linked_fields(fields, links)
        wide = [group for group in groups if fields[group[0]].nbytes >= _LEAST_SHARED]
        return cls(fields, [group for group in wide if len(group) <= _MOST_SHARERS])

    def pooled(self) -> list[Field]:
        """A row of each pool."""
        rows = []
        for group in self.groups:
            row, *others = (self.fields[index] for index in group)
            for other in others:
                dtype = common_dtype(row.dtype, other.dtype)
                if dtype is None:
                    raise ShapeError(
                        f"next_of joins {format_path(row.path, 'step')} of dtype {row.dtype} to "
                        f"{format_path(other.path, 'step')} of {other.dtype}: give both one dtype"
                    )
                row = replace(row, dtype=dtype)
            rows.append(row)
        return rows

    def pool_of(self) -> dict[int, int]:
        """The index of the pool of each field that has one."""
        return {index: pool for pool, group in enumerate(self.groups) for index in group}

    def stored_dtypes(self) -> list[np.dtype[Any]]:
        pooled, pool_of = self.pooled(), self.pool_of()
        return [
            (pooled[pool_of[i]] if i in pool_of else f).dtype for i, f in enumerate(self.fields)
        ]

    def cells(self) -> list[Field]:
        """What each column itself holds for a step."""
        pool_of = self.pool_of()
        return [Field(f.path, (), SLOT) if i in pool_of else f for i, f in enumerate(self.fields)]

    def plan(self, budget: Budget, buckets: Sequence[int] | None = None) -> Plan:
        pool_of = self.pool_of()
        width = sum(field.nbytes for i, field in enumerate(self.fields) if i not in pool_of)
        pools = zip(self.pooled(), self.groups, strict=True)
        return budget.plan(width, [Shared(row.nbytes, len(group)) for row, group in pools], buckets)


def layout_of(ring: Ring) -> Layout:
    fields = fields_of(read_rows(ring.nest, _no_steps(ring), "steps", batched=True))
    columns = list(enumerate(ring.columns))
    return Layout(fields, [[i for i, c in columns if c.pool is pool] for pool in ring.pools])


def nbytes_of(ring: Ring) -> int:
    """The memory that `ring` has taken. The far end of a pool is only promised until it is used."""
    pools = (
        max(pool.reached, min(pool.limit, ring.capacity)) * pool.width
        + pool.limit * COUNTER_BYTES
        + pool.hints.nbytes
        for pool in ring.pools
    )
    return sum(column.array.nbytes for column in ring.columns) + sum(pools)


def create(nest: Nest, layout: Layout, budget: Budget) -> Ring:
    """An empty ring, as large as `budget` allows."""
    plan = layout.plan(budget)
    cells, rows = _allocate(layout, plan.capacity, plan.slots)
    hints = [np.zeros((buckets, *BUCKET), np.uint32) for buckets in plan.buckets]
    return _assemble(nest, layout, cells, rows, hints, 0)


def widen(ring: Ring, layout: Layout, budget: Budget) -> None:
    """Give `ring` the dtypes of `layout`, and drop the oldest steps if `budget` then holds fewer.

    Only the arrays whose dtype changes are copied. All that can be refused is refused first.
    """
    for column, field, dtype in zip(
        ring.columns, layout.fields, layout.stored_dtypes(), strict=True
    ):
        if dtype != column.store.array.dtype and may_lose(column.dtype, dtype):
            check_exact(ring.read(column), field, dtype, "an earlier step")
    plan = layout.plan(budget, [len(pool.hints) for pool in ring.pools])
    capacity = min(plan.capacity, ring.capacity)
    slots = [min(count, pool.limit) for count, pool in zip(plan.slots, ring.pools, strict=True)]
    wanted = zip(
        ring.columns + ring.pools,
        layout.cells() + layout.pooled(),
        [capacity] * len(ring.columns) + slots,
        strict=True,
    )
    changes = {rows: (row, count) for rows, row, count in wanted if row.dtype != rows.array.dtype}
    wider = ", ".join(f"{format_path(r.path, 'step')} to {r.dtype}" for r, _ in changes.values())
    needed = sum(row.nbytes * count for row, count in changes.values())
    admit(needed, f"widening {wider}", "give every step the dtypes of the first")
    arrays = {rows: _empty(row, count) for rows, (row, count) in changes.items()}
    take_memory([array[:capacity] for array in arrays.values()])
    ring.shrink(capacity, slots)
    for pool in ring.pools:
        if pool in arrays:
            pool.recast(arrays[pool])
    for column, field in zip(ring.columns, layout.fields, strict=True):
        column.recast(arrays.get(column), field.dtype)


def check_exact(rows: NDArray[Any], field: Field, dtype: np.dtype[Any], whose: str) -> None:
    if not is_exact(rows, dtype):
        raise ShapeError(
            f"{format_path(field.path, 'step')} must be stored as {dtype} to hold every step, "
            f"which would change a value of dtype {rows.dtype} in {whose}: give it one dtype"
        )


def save(ring: Ring) -> dict[str, Any]:
    """What `load` needs, as built-in types and views of the ring's arrays."""
    return {
        "like": _no_steps(ring),
        "capacity": ring.capacity,
        "columns": [ring.runs(column) for column in ring.columns],
        "pools": [
            {
                "columns": group,
                "slots": pool.limit,
                "rows": pool.array[: pool.reached],
                "hints": pool.hints,
            }
            for pool, group in zip(ring.pools, layout_of(ring).groups, strict=True)
        ],
    }


def load(saved: Mapping[str, Any]) -> Ring:
    nest, pools = Nest(saved["like"]), saved["pools"]
    fields = fields_of(read_rows(nest, saved["like"], "steps", batched=True))
    layout = Layout(fields, [pool["columns"] for pool in pools])
    cells, rows = _allocate(layout, saved["capacity"], [pool["slots"] for pool in pools])
    length = sum(map(len, saved["columns"][0]))
    for array, runs in zip(cells, saved["columns"], strict=True):
        np.concatenate(runs, out=array[:length])
    for array, pool in zip(rows, pools, strict=True):
        array[: len(pool["rows"])] = pool["rows"]
    return _assemble(nest, layout, cells, rows, [pool["hints"] for pool in pools], length)


def _no_steps(ring: Ring) -> Any:
    """A batch of zero steps, which shows their nesting, shapes and dtypes."""
    return ring.take([])


def _empty(row: Field, count: int) -> NDArray[Any]:
    return np.empty((count, *row.shape), row.dtype)


def _allocate(
    layout: Layout, capacity: int, slots: Sequence[int]
) -> tuple[list[NDArray[Any]], list[NDArray[Any]]]:
    """The arrays of the columns, and those of the pools."""
    pools = list(zip(layout.pooled(), slots, strict=True))
    needed = capacity * sum(cell.nbytes for cell in layout.cells())
    needed += sum((row.nbytes + COUNTER_BYTES) * count for row, count in pools)
    fix = "lower steps or max_bytes"
    if pools:
        fix += " (without max_bytes, next_of must allow for steps that share nothing)"
    admit(needed, f"a replay buffer of {capacity:,} such steps", fix)
    cells = [_empty(cell, capacity) for cell in layout.cells()]
    rows = [_empty(row, count) for row, count in pools]
    take_memory([array[:capacity] for array in cells + rows])
    return cells, rows


def _assemble(
    nest: Nest,
    layout: Layout,
    cells: Sequence[NDArray[Any]],
    rows: Sequence[NDArray[Any]],
    hints: Sequence[NDArray[Any]],
    length: int,
) -> Ring:
    pools = list(map(Pool, rows, hints, map(len, layout.groups)))
    pool_of = {index: pools[pool] for index, pool in layout.pool_of().items()}
    columns = [Column(cells[i], f.dtype, pool_of.get(i)) for i, f in enumerate(layout.fields)]
    return Ring(nest, columns, pools, convert, length)
