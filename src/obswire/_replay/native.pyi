from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, final

import numpy as np
from numpy.typing import ArrayLike, NDArray

@final
class Nest:
    kind: type | None
    keys: tuple[Any, ...]
    parts: tuple[Nest, ...]
    def __init__(self, like: object) -> None: ...
    def matches(self, value: object) -> bool: ...
    def child(self, value: Any, key: Any) -> Any: ...
    def build(self, leaves: Iterator[Any]) -> Any: ...

class Rows:
    array: NDArray[Any]
    width: int

@final
class Pool(Rows):
    hints: NDArray[np.uint32]
    limit: int
    reached: int
    def __init__(self, array: NDArray[Any], hints: ArrayLike, sharers: int) -> None: ...
    def recast(self, array: NDArray[Any]) -> None: ...

@final
class Column(Rows):
    pool: Pool | None
    dtype: np.dtype[Any]
    def __init__(
        self, array: NDArray[Any], dtype: np.dtype[Any], pool: Pool | None = None
    ) -> None: ...
    @property
    def store(self) -> Rows: ...
    def recast(self, array: NDArray[Any] | None, dtype: np.dtype[Any]) -> None: ...

@final
class Ring:
    nest: Nest
    columns: tuple[Column, ...]
    pools: tuple[Pool, ...]
    capacity: int
    length: int
    def __init__(
        self,
        nest: Nest,
        columns: Iterable[Column],
        pools: Iterable[Pool],
        convert: Callable[[Any, np.dtype[Any], np.dtype[Any]], NDArray[Any] | None],
        length: int,
    ) -> None: ...
    def fits(self, step: object) -> bool: ...
    def put(self, value: object, batched: bool) -> bool: ...
    def take(self, indices: ArrayLike) -> Any: ...
    def read(self, column: Column) -> NDArray[Any]: ...
    def runs(self, column: Column) -> list[NDArray[Any]]: ...
    def shrink(self, capacity: int, limits: Sequence[int]) -> None: ...
