"""The functions that stored messages name in their pickles.

They must stay at this path, and keep their names and arguments.
"""

import sys
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from obswire._memory.loans import current_loan
from obswire._tree.arrays import array_as_tensor
from obswire._tree.devices import receiving_device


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


def restore_tensor(
    array: NDArray[Any], dtype: str, requires_grad: bool, device: str = "cpu"
) -> Any:
    """`device` is the kind that it was sent from."""
    source, loan, device = current.get(), current_loan.get(), _device_for(device)
    is_shared = source is not None and source.is_shared and device == "cpu"
    tensor = array_as_tensor(array.copy() if is_shared and loan is None else array)
    tensor = tensor.view(getattr(sys.modules["torch"], dtype)).to(device).detach()
    tensor.requires_grad_(requires_grad)
    return loan.lend(tensor) if is_shared and loan else tensor


def restore_tied(tensor: Any, requires_grad: bool) -> Any:
    """A tensor that was the same view of one storage as `tensor`, which came before it."""
    is_alike = tensor.requires_grad == requires_grad
    return tensor if is_alike else tensor.detach().requires_grad_(requires_grad)


def restore_subclass(cls: type, tensor: Any, requires_grad: bool, state: dict[str, Any]) -> Any:
    made = tensor.detach().as_subclass(cls).requires_grad_(requires_grad)
    vars(made).update(state)
    return made


def restore_tensordict(entries: Any, device: str) -> Any:
    """A TensorDict whose `device` says where its entries have arrived."""
    return entries.to(_device_for(device))


def restore_handle(index: int) -> Any:
    source = current.get()
    handles = source.handles if source else None
    if handles is None:
        raise ValueError(
            "This message refers to a Ray object or actor, and those do not outlast the channel. "
            "To save a value, put the object itself in it."
        )
    return handles[index]


def _device_for(kind: str) -> str:
    """What is lent stays on the CPU, since its borrower copies it to where it belongs."""
    return receiving_device(kind) if current_loan.get() is None else "cpu"
