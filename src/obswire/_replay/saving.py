"""A buffer as a header and a stream of bytes. docs/internals/replay-format.md has the formats."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import NDArray

from obswire._replay import tables
from obswire._replay.budget import Room
from obswire._replay.fields import Field
from obswire._replay.groups import FrameGroup
from obswire._replay.layout import NEVER, TableLayout
from obswire._replay.native import Pool, Ring, Structure, Table
from obswire._replay.options import Options
from obswire._replay.processes import Guard
from obswire._replay.settings import PartSettings
from obswire._replay.streams import ArraySink, ArraySource, Stream, as_bytes
from obswire._replay.structure import FLAG, Merger, column_parts, walk
from obswire._tree.tree import leaves

FORMAT = 3


def save(table: Table | None, options: Options, guard: Guard) -> Stream:
    """The buffer as it is now. The caller has its lock, and writers wait for the stream to end."""
    header = {
        "format": FORMAT,
        "options": dict(vars(options)),
        **guard.save_random(),
        "store": None if table is None else _describe(table),
    }
    source = ArraySource([] if table is None else _arrays(table, table.ring))
    guard.saves[:] = [*(save for save in guard.saves if not save.is_released), source]
    return Stream(Loader, header, source)


def _describe(table: Table) -> dict[str, Any]:
    layout, ring, prioritized = table.layout, table.ring, table.prioritized
    return {
        "like": layout.like,
        "nullable": [i for i, (_, part) in enumerate(walk(layout.structure)) if part.is_nullable],
        "leaves": [(field.shape, field.dtype) for field in layout.fields],
        "groups": [{"axes": dict(g.axes), "compressed": g.is_compressed} for g in layout.groups],
        "capacity": ring.capacity,
        "length": ring.length,
        "start": ring.start,
        "first_id": ring.first_id,
        "next_review": table.next_rebalance,
        "pools": [_describe_pool(pool) for pool in table.storage.pools],
        "highest": -1.0 if prioritized is None else prioritized.highest,
    }


def _describe_pool(pool: Pool) -> dict[str, Any]:
    used = np.flatnonzero(pool.hints[:, 0, 0]).astype(np.uint32)
    return {
        "slots": pool.slab.limit,
        "used": pool.slab.reached,
        "buckets": len(pool.hints),
        "hints": (used, pool.hints[used]),
    }


def _arrays(table: Table, ring: Ring) -> list[NDArray[Any]]:
    """Views of all the bytes in the stream, in order."""
    arrays = [run for column in table.storage.columns for run in ring.runs(column.cells.array)]
    arrays += [run for pool in table.storage.pools for run in pool.slab.runs(pool.slab.reached)]
    return arrays + ([] if table.prioritized is None else ring.runs(table.prioritized.tree.leaves))


class Loader(ArraySink):
    """The parts of a buffer, whose table fills as the stream arrives. Pickles name this class."""

    def __init__(self, header: Mapping[str, Any]) -> None:
        _check_format(header["format"])
        self.options = Options.checked(**header["options"])
        self.guard = Guard(None)
        self.guard.load_random(header)
        self._table, self._length, arrays = None, 0, []
        if (saved := header["store"]) is not None:
            self._table = _empty_table(saved, self.options, self.guard.generator)
            self._length = saved["length"]
            arrays = _arrays(self._table, Ring(saved["capacity"], self._length, saved["start"], 0))
        super().__init__(arrays)

    def finish(self) -> Table | None:
        if not self.is_full:
            raise ValueError("the steps are damaged: they have too few bytes")
        table, self._table = self._table, None
        if table is not None:
            table.restore(self._length)
        return table


def _check_format(number: int) -> None:
    if number not in range(1, FORMAT + 1):
        raise ValueError(
            f"this replay buffer was saved in format {number}, and this release of "
            f"obswire reads formats up to {FORMAT}: upgrade obswire"
        )


def _empty_table(
    saved: Mapping[str, Any], options: Options, generator: np.random.BitGenerator
) -> Table:
    structure = Merger("like").merge(None, PartSettings.of_step(options), saved["like"], (), False)
    structure = _with_nullable(structure, saved["nullable"], count())
    columns = zip(column_parts(structure).items(), saved["leaves"], strict=True)
    fields = [
        Field(path, shape, dtype)
        if path[-1:] == (FLAG,)
        else Field.of(path, shape, dtype, part.settings)
        for (path, part), (shape, dtype) in columns
    ]
    groups = [FrameGroup(group["axes"], group["compressed"]) for group in saved["groups"]]
    pools = saved["pools"]
    table = tables.create(
        TableLayout(options, structure, fields, groups),
        Room(saved["capacity"], [p["slots"] for p in pools], [p["buckets"] for p in pools]),
        generator,
        start=saved["start"],
        first_id=saved["first_id"],
        highest=saved["highest"],
    )
    table.next_rebalance = saved["next_review"]
    for pool, state in zip(table.storage.pools, pools, strict=True):
        pool.slab.restore(state["used"])
        used, hints = state["hints"]
        pool.hints[used] = hints
    return table


def _with_nullable(part: Structure, nullable: Sequence[int], numbers: Iterator[int]) -> Structure:
    """`part`, in which the parts with those numbers, counted depth first, are nullable."""
    is_nullable = next(numbers) in nullable
    parts = [_with_nullable(child, nullable, numbers) for child in part.parts]
    return Structure(part.settings, part.node, parts, is_null=part.is_null, is_nullable=is_nullable)


def from_dict(state: Mapping[str, Any]) -> Loader:
    """A full loader for the state of format 1 or 2, which has its arrays in it."""
    _check_format(state["format"])
    saved, arrays = state["store"], []
    if saved is not None:
        saved = _from_format_1(saved) if state["format"] == 1 else saved
        arrays = [run for runs in saved["columns"] for run in runs]
        arrays += [run for pool in saved["pools"] for run in pool["rows"]]
        arrays += [] if saved["masses"] is None else [saved["masses"]]
        saved = saved | {
            "nullable": [],
            "length": sum(map(len, saved["columns"][0])),
            "pools": [pool | {"used": sum(map(len, pool["rows"]))} for pool in saved["pools"]],
        }
    loader = Loader({**state, "process": None, "store": saved})
    for array in arrays:
        if array.nbytes:
            loader.write(as_bytes(array))
    return loader


def _from_format_1(saved: Mapping[str, Any]) -> dict[str, Any]:
    """The same table in format 2. It keeps its room, so that no step is lost."""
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
