"""Lending the tensors of a shared message for the length of one call, in place of copies."""

import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Self, TypeVar

T = TypeVar("T")


class Loan:
    """A `with` block, at whose end each lent tensor that is still alive becomes a private copy."""

    def __init__(self, message_bytes: int) -> None:
        self._message_bytes = message_bytes
        self._lent: list[weakref.ref[Any]] = []

    def read(self, decode: Callable[[], T]) -> T:
        """Call `decode`, which finds this loan in `current_loan`."""
        token = current_loan.set(self)
        try:
            return decode()
        finally:
            current_loan.reset(token)

    def lend(self, tensor: Any) -> Any:
        """Make a new tensor over shared memory into a `BorrowedTensor`, and return it."""
        from obswire._memory.borrowed import BorrowedTensor

        tensor.__class__, tensor.backlog = BorrowedTensor, self._message_bytes
        self._lent.append(weakref.ref(tensor))
        return tensor

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._lent:
            from obswire._memory.borrowed import make_private

            make_private([tensor() for tensor in self._lent])


current_loan: ContextVar[Loan | None] = ContextVar("loan", default=None)
