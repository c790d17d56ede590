"""The functions that stored messages name in their pickles.

They must stay at this path, and keep their names and arguments.
"""

import sys
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from obswire._tree.arrays import array_as_tensor
from obswire._tree.loans import current_loan


class Unpickling(NamedTuple):
    """The message that is being unpickled."""

    handles: list[Any] | None
    """The object refs and actor handles that came beside it."""
    is_shared: bool
    """Whether others read its memory too."""


current: ContextVar[Unpickling | None] = ContextVar("source", default=None)


def restore_array(
    cls: type[NDArray[Any]], shape: tuple[int, ...], dtype: np.dtype[Any], buffer: Any
) -> NDArray[Any]:
    # As in numpy's own pickles, the subclass's `__new__` is not called.
    return np.ndarray.__new__(cls, shape, dtype, buffer)


def restore_masked(data: NDArray[Any], mask: NDArray[Any], fill_value: Any) -> NDArray[Any]:
    return np.ma.MaskedArray(data, mask, fill_value=fill_value)


def restore_table(stream: Any, is_table: bool) -> pa.Table | pa.RecordBatch:
    try:
        reader = pa.ipc.open_stream(pa.py_buffer(stream))
        table = reader.read_all() if is_table else reader.read_next_batch()
        table.validate()
    except (pa.ArrowException, OSError, StopIteration) as error:
        raise ValueError(f"This message holds a damaged Arrow table: {error}") from error
    return table


def restore_tensor(array: NDArray[Any], dtype: str, requires_grad: bool) -> Any:
    source, loan = current.get(), current_loan.get()
    is_shared = source is not None and source.is_shared
    tensor = array_as_tensor(array.copy() if is_shared and loan is None else array)
    tensor = tensor.view(getattr(sys.modules["torch"], dtype)).detach()
    tensor.requires_grad_(requires_grad)
    return loan.lend(tensor) if is_shared and loan else tensor


def restore_handle(index: int) -> Any:
    source = current.get()
    handles = source.handles if source else None
    if handles is None:
        raise ValueError(
            "This message refers to a Ray object or actor, and those do not outlast the channel. "
            "To save a value, put the object itself in it."
        )
    return handles[index]
