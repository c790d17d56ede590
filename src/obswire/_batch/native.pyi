from collections.abc import Iterable
from typing import Any, final

from typing_extensions import disjoint_base

from obswire._batch.chained import Context
from obswire._batch.tables.shortcuts import Place
from obswire._tree.optional import KeyTree

def arrays_at(batch: Any, places: tuple[Place, ...], /) -> list[Any] | None: ...

@disjoint_base
class Stacker:
    def __init__(
        self,
        axis: int,
        out: Any = None,
        optional: KeyTree = None,
        ragged: KeyTree = None,
        *,
        is_concat: bool = False,
        only_columns: bool = False,
    ) -> None: ...
    def join(self, items: Iterable[Any], /) -> Any: ...
    @property
    def count(self) -> int: ...

@final
class StackColumn:
    def add(self, part: Any, /) -> None: ...
    def result(self) -> Any: ...
    def taken(self, item: int, /) -> Any: ...

@final
class Job:
    def context(self) -> Context: ...

# These are only used from Cython.
@final
class Binding: ...

@final
class DenseRows: ...
