from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, Self, final

import numpy as np
from numpy.typing import ArrayLike, NDArray
from typing_extensions import disjoint_base

from obswire._replay.layout import TableLayout
from obswire._replay.settings import PartSettings
from obswire._tree.native import TreeSpec
from obswire._tree.nodes import Node

def is_object_column(value: object) -> bool: ...
def clear_padding(arrays: Iterable[NDArray[Any]], lengths: ArrayLike) -> None: ...
def first_bad_priority(priorities: ArrayLike, alpha: float) -> int: ...

@final
class Rows:
    array: NDArray[Any]
    def __init__(self, array: NDArray[Any]) -> None: ...

@final
class Ring:
    capacity: int
    length: int
    start: int
    first_id: int
    def __init__(self, capacity: int, length: int, start: int, first_id: int) -> None: ...
    def runs(self, array: NDArray[Any]) -> list[NDArray[Any]]: ...

@final
class Entries:
    def __new__(cls, leaves: tuple[Any, ...]) -> Self: ...

@final
class Structure(TreeSpec):
    settings: PartSettings
    is_null: bool
    is_nullable: bool
    takes_none: bool
    size: int
    def __new__(
        cls,
        settings: PartSettings,
        node: Node | None = None,
        parts: Iterable[Structure] = (),
        *,
        is_null: bool = False,
        is_nullable: bool = False,
    ) -> Self: ...
    @property
    def parts(self) -> tuple[Structure, ...]: ...

@final
class Slab:
    width: int
    limit: int
    reached: int
    live: int
    def __init__(
        self, width: int, limit: int, segment_bytes: int, admit: Callable[[int], None]
    ) -> None: ...
    @property
    def untouched_bytes(self) -> int: ...
    def runs(self, count: int) -> list[NDArray[np.uint8]]: ...
    def restore(self, count: int) -> list[NDArray[np.uint8]]: ...

@disjoint_base
class Pool:
    slab: Slab
    hints: NDArray[np.uint32]
    def __init__(self, slab: Slab, hints: NDArray[np.uint32], sharers: int) -> None: ...

@final
class CompressedPool(Pool):
    BLOCK_BYTES: ClassVar[int]
    def __init__(self, slab: Slab, hints: NDArray[np.uint32], widest: int, recent: int) -> None: ...
    @staticmethod
    def scratch_bytes(widest: int, recent: int) -> int: ...
    @staticmethod
    def blocks(size: int) -> int: ...

@final
class Column:
    cells: Rows
    pool: Pool | None
    def __init__(
        self,
        cells: Rows,
        like: NDArray[Any],
        dtype: np.dtype[Any],
        convert: Callable[[Any, bool], NDArray[Any] | None],
        fill: Callable[[], bytes],
        rounds: bool,
        pool: Pool | None = None,
        axis: int | None = None,
    ) -> None: ...

@final
class Storage:
    columns: tuple[Column, ...]
    pools: tuple[Pool, ...]
    def __init__(
        self,
        ring: Ring,
        structure: Structure,
        columns: Iterable[Column],
        pools: Iterable[Pool],
        most_rows: int,
        may_evict: bool,
    ) -> None: ...
    def reserve(self, count: int) -> int: ...
    def take(self, indices: ArrayLike, lengths: ArrayLike | None = None) -> Any: ...
    def read(
        self, columns: Iterable[Column], indices: Iterable[ArrayLike], is_draw: bool = False
    ) -> list[NDArray[Any]]: ...

@final
class Keys:
    MOST: ClassVar[int]
    def __init__(self, arrays: Iterable[NDArray[Any]]) -> None: ...
    def first_repeat(self) -> int: ...
    def first_shared(self, other: Keys) -> int: ...

@final
class Ends:
    def __new__(cls, columns: tuple[Column, ...]) -> Self: ...

@final
class StepLinks:
    STEP_BYTES: ClassVar[int]
    def __init__(self, ring: Ring, columns: Iterable[Column], most_checked: int) -> None: ...
    def lengths(
        self, indices: ArrayLike, most: int, columns: tuple[Column, ...]
    ) -> NDArray[np.int64]: ...
    def windows(
        self, indices: ArrayLike, length: int, columns: tuple[Column, ...]
    ) -> NDArray[np.int64]: ...
    def padded_windows(
        self, indices: ArrayLike, length: int, columns: tuple[Column, ...]
    ) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.bool_]]: ...
    def window_starts(self, length: int, columns: tuple[Column, ...]) -> NDArray[np.int64]: ...

@final
class SumTree:
    LEAF_BYTES: ClassVar[int]
    FIXED_BYTES: ClassVar[int]
    leaves: NDArray[np.float64]
    total: float
    least: float
    def __init__(self, size: int) -> None: ...

@disjoint_base
class Selector:
    generator: np.random.BitGenerator
    def __init__(self, ring: Ring, generator: np.random.BitGenerator) -> None: ...
    def pick(self, count: int) -> NDArray[np.int64] | None: ...
    def masses(self, indices: NDArray[np.int64]) -> NDArray[np.float64]: ...
    def weights(self, indices: NDArray[np.int64], beta: float) -> NDArray[np.float32]: ...

@final
class Prioritized(Selector):
    highest: float
    tree: SumTree
    def __init__(
        self, ring: Ring, generator: np.random.BitGenerator, alpha: float, highest: float
    ) -> None: ...
    def save(self) -> NDArray[np.float64]: ...
    def restore(self, masses: NDArray[np.float64]) -> None: ...
    def refresh(self) -> None: ...
    def update(self, ids: ArrayLike, priorities: ArrayLike) -> bool: ...

@final
class Table:
    layout: TableLayout
    ring: Ring
    storage: Storage
    links: StepLinks | None
    selector: Selector
    prioritized: Prioritized | None
    next_rebalance: int
    def __init__(
        self,
        layout: TableLayout,
        storage: Storage,
        links: StepLinks | None,
        selector: Selector,
        next_rebalance: int,
    ) -> None: ...
    def attach(self, links: StepLinks | None, selector: Selector) -> None: ...
    def put(
        self,
        value: object,
        batched: bool,
        priorities: NDArray[np.float64] | None = None,
        check_order: bool = True,
    ) -> bool: ...
    def fits(self, value: Any, batched: bool) -> int: ...
    def put_each(self, steps: list[Any], priorities: NDArray[np.float64] | None = None) -> bool: ...
    def restore(self, length: int) -> None: ...
    def put_columns(self, leaves: list[NDArray[Any] | None]) -> None: ...
    def resize(self, capacity: int, limits: Sequence[int]) -> None: ...
