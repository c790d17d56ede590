from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar, Self, final

import numpy as np
from numpy.typing import ArrayLike, NDArray
from typing_extensions import disjoint_base

from obswire._replay.layout import Layout
from obswire._values.nodes import Node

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
class Nest:
    node: Node | None
    keys: tuple[Any, ...]
    parts: tuple[Nest, ...]
    is_gap: bool
    size: int
    def __new__(cls, like: object) -> Self: ...
    def filled(self, value: object) -> Nest: ...
    def build(self, leaves: Iterator[Any]) -> Any: ...

@final
class Slab:
    width: int
    limit: int
    reached: int
    live: int
    def __init__(
        self, width: int, limit: int, segment_bytes: int, admit: Callable[[int], None]
    ) -> None: ...
    def runs(self, count: int) -> list[NDArray[np.uint8]]: ...
    def restore(self, runs: Sequence[NDArray[Any]]) -> None: ...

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
        convert: Callable[[Any], NDArray[Any] | None],
        rounds: bool,
        pool: Pool | None = None,
        axis: int | None = None,
    ) -> None: ...

@final
class Storage:
    columns: tuple[Column, ...]
    pools: tuple[Pool, ...]
    def __init__(
        self, ring: Ring, nest: Nest, columns: Iterable[Column], pools: Iterable[Pool]
    ) -> None: ...
    def take(self, indices: ArrayLike) -> Any: ...
    def read(
        self, columns: Iterable[Column], indices: Iterable[ArrayLike]
    ) -> list[NDArray[Any]]: ...

@final
class Links:
    STEP_BYTES: ClassVar[int]
    def __init__(self, ring: Ring, episodes: Column, times: Column) -> None: ...
    def lengths(self, indices: ArrayLike, most: int) -> NDArray[np.int64]: ...
    def windows(self, indices: ArrayLike, length: int) -> NDArray[np.int64]: ...
    def window_starts(self, length: int) -> NDArray[np.int64]: ...

@final
class SumTree:
    LEAF_BYTES: ClassVar[int]
    FIXED_BYTES: ClassVar[int]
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
    def __init__(
        self, ring: Ring, generator: np.random.BitGenerator, alpha: float, highest: float
    ) -> None: ...
    def save(self) -> NDArray[np.float64]: ...
    def restore(self, masses: NDArray[np.float64]) -> None: ...
    def update(self, ids: ArrayLike, priorities: ArrayLike) -> bool: ...

@final
class Table:
    layout: Layout
    ring: Ring
    storage: Storage
    links: Links | None
    selector: Selector
    prioritized: Prioritized | None
    next_review: int
    def __init__(
        self,
        layout: Layout,
        storage: Storage,
        links: Links | None,
        selector: Selector,
        next_review: int,
    ) -> None: ...
    def put(
        self, value: object, batched: bool, priorities: NDArray[np.float64] | None = None
    ) -> bool: ...
    def put_each(self, steps: list[Any], priorities: NDArray[np.float64] | None = None) -> bool: ...
    def restore(self, length: int, masses: NDArray[np.float64] | None) -> None: ...
    def refill(self, leaves: list[NDArray[Any] | None]) -> None: ...
    def resize(self, capacity: int, limits: Sequence[int]) -> None: ...
