"""Torch tensors over numpy's memory. Importing this module does not import torch."""

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import torch


class _Writable:
    """Offers an array's memory without its read-only flag, and keeps the array alive."""

    def __init__(self, array: NDArray[Any]) -> None:
        self._array = array
        interface = array.__array_interface__
        self.__array_interface__ = interface | {"data": (interface["data"][0], False)}


def array_as_tensor(array: NDArray[Any]) -> "torch.Tensor":
    """A tensor over the array's memory, which keeps the array alive. No copy and no warning.

    Torch has no read-only tensors, so nothing stops a write through the result. Raises what
    `torch.from_numpy` does for a dtype, byte order or stride that torch lacks.
    """
    import torch

    return torch.from_numpy(array if array.flags.writeable else np.asarray(_Writable(array)))
