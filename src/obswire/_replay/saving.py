"""A table as built-in types and arrays, for pickles. docs/replay.md describes the formats."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from obswire._replay import tables
from obswire._replay.budget import Room
from obswire._replay.groups import Group
from obswire._replay.layout import NEVER, Layout
from obswire._replay.native import Nest, Pool, Ring, Table
from obswire._replay.options import Options
from obswire._replay.schema import Field, by_column, leaf_paths
from obswire._values.tree import leaves

FORMAT = 2


def save(table: Table) -> dict[str, Any]:
    """What `load` needs. The large arrays are views of the table's own."""
    layout, ring, prioritized = table.layout, table.ring, table.prioritized
    return {
        "like": table.storage.take(np.arange(0)),
        "leaves": [(field.shape, field.dtype) for field in layout.fields],
        "groups": [{"axes": dict(g.axes), "compressed": g.is_compressed} for g in layout.groups],
        "capacity": ring.capacity,
        "start": ring.start,
        "first_id": ring.first_id,
        "next_review": table.next_review,
        "columns": [ring.runs(column.cells.array) for column in table.storage.columns],
        "pools": [_save_pool(pool) for pool in table.storage.pools],
        "masses": None if prioritized is None else prioritized.save(),
        "highest": -1.0 if prioritized is None else prioritized.highest,
    }


def _save_pool(pool: Pool) -> dict[str, Any]:
    used = np.flatnonzero(pool.hints[:, 0, 0]).astype(np.uint32)
    return {
        "slots": pool.slab.limit,
        "rows": pool.slab.runs(pool.slab.reached),
        "buckets": len(pool.hints),
        "hints": (used, pool.hints[used]),
    }


def load(saved: Mapping[str, Any], options: Options, generator: np.random.BitGenerator) -> Table:
    nest = Nest(saved["like"])
    pinned = by_column(nest, options.dtypes, "dtypes")
    fields = [
        Field(path, shape, dtype, index in pinned)
        for index, (path, (shape, dtype)) in enumerate(
            zip(leaf_paths(nest), saved["leaves"], strict=True)
        )
    ]
    groups = [Group(group["axes"], group["compressed"]) for group in saved["groups"]]
    pools = saved["pools"]
    room = Room(saved["capacity"], [p["slots"] for p in pools], [p["buckets"] for p in pools])
    ring = Ring(room.capacity, sum(map(len, saved["columns"][0])), saved["start"], 0)
    table = tables.create(
        Layout(options, nest, fields, groups),
        room,
        generator,
        start=saved["start"],
        first_id=saved["first_id"],
        highest=saved["highest"],
        next_review=saved["next_review"],
    )
    for column, runs in zip(table.storage.columns, saved["columns"], strict=True):
        for target, run in zip(ring.runs(column.cells.array), runs, strict=True):
            target[...] = run
    for pool, state in zip(table.storage.pools, pools, strict=True):
        pool.slab.restore(state["rows"])
        used, hints = state["hints"]
        pool.hints[used] = hints
    table.restore(ring.length, saved["masses"])
    return table


def from_format_1(saved: Mapping[str, Any]) -> dict[str, Any]:
    """The same table in today's format. It keeps its room, so that no step is lost."""
    older, newer = saved["columns"][0]
    return {
        "like": saved["like"],
        "leaves": [(x.shape[1:], x.dtype) for _, x in leaves(saved["like"]) if x is not None],
        "groups": [
            {"axes": dict.fromkeys(p["columns"]), "compressed": False} for p in saved["pools"]
        ],
        "capacity": saved["capacity"],
        "start": saved["capacity"] - len(older) if len(newer) else 0,
        "first_id": 0,
        "next_review": NEVER,
        "columns": saved["columns"],
        "pools": [
            {
                "slots": pool["slots"],
                "rows": [pool["rows"]],
                "buckets": len(pool["hints"]),
                "hints": (slice(None), pool["hints"]),
            }
            for pool in saved["pools"]
        ],
        "masses": None,
        "highest": -1.0,
    }
