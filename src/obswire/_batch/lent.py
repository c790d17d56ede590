"""The base of `Batch`, so that code which only reads values need not import `_wire`."""

from typing import TYPE_CHECKING, Any


class Lent:
    """A wrapper whose `value` may lie in memory that is reused once the wrapper is released."""

    __slots__ = ()

    if TYPE_CHECKING:

        @property
        def value(self) -> Any: ...

        def to_torch(self, device: Any = None) -> Any: ...
