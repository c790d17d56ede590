"""Leaves as numpy arrays or torch tensors. Importing this module does not import torch."""

import copy
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from obswire._values.tree import leaves

if TYPE_CHECKING:
    import torch


def is_tensor(leaf: object) -> bool:
    return isinstance(leaf, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_array(leaf: object) -> bool:
    """Whether `leaf` is a numpy array or a tensor."""
    return isinstance(leaf, np.ndarray) or is_tensor(leaf)


def has_rows(leaf: Any) -> bool:
    """Whether `leaf` is a numpy array or a tensor, with a first axis."""
    return is_array(leaf) and leaf.ndim > 0


def lists_steps(node: Any) -> bool:
    """Whether `node` is a list with an entry per step, as of rewards or infos, and so a column.

    It is if it holds no arrays, or if it lists mappings that hold more than arrays.
    """
    if not isinstance(node, list):
        return False
    are_arrays = [has_rows(leaf) for _, leaf in leaves(node) if leaf is not None]
    if not any(are_arrays):
        return True
    return not all(are_arrays) and all(isinstance(entry, Mapping) for entry in node)


def describe(node: Any) -> str:
    """What `node` is, for an error: "an array of shape (4,)", "a list of length 2"."""
    if is_array(node):
        return f"{'a tensor' if is_tensor(node) else 'an array'} of shape {tuple(node.shape)}"
    if node is None:
        return "None"
    name = type(node).__name__
    size = f" of length {len(node)}" if isinstance(node, list | tuple) else ""
    return f"{'an' if name[0] in 'aeioAEIO' else 'a'} {name}{size}"


def as_array(leaf: Any) -> NDArray[Any]:
    """`leaf` as an array, without a copy where numpy can view it.

    Floats that only torch has become float32. What is no array, number or text becomes a 0-d
    object array; so does `bytes`, whose trailing zeros numpy would drop.
    """
    if isinstance(leaf, np.ndarray | np.generic | int | float | complex | str):
        return np.asarray(leaf)
    if is_tensor(leaf):
        return np.asarray((leaf.float() if _is_torch_only(leaf) else leaf).numpy(force=True))
    boxed = np.empty((), object)
    boxed[()] = leaf
    return boxed


def shares_with_numpy(tensor: "torch.Tensor") -> bool:
    """Whether `as_array(tensor)` is a view."""
    return tensor.is_cpu and not (_is_torch_only(tensor) or tensor.is_conj() or tensor.is_neg())


def _is_torch_only(tensor: "torch.Tensor") -> bool:
    is_narrow_float = tensor.is_floating_point() and tensor.element_size() < 4
    return bool(is_narrow_float and tensor.dtype != sys.modules["torch"].float16)


def as_tensor(leaf: Any) -> "torch.Tensor":
    """`leaf` as a tensor, copied only if torch lacks its byte order or strides.

    Raises `TypeError` if torch lacks its dtype.
    """
    if is_tensor(leaf):
        return leaf
    array = as_array(leaf)
    if array.dtype.kind not in "biufc":
        raise TypeError(f"torch has no dtype {array.dtype}")
    # Spelled by size, since torch refuses aliases such as `ulonglong`.
    native = np.dtype(f"{array.dtype.kind}{array.itemsize}")
    if array.dtype.isnative and all(s >= 0 and s % array.itemsize == 0 for s in array.strides):
        return array_as_tensor(array.view(native))
    return array_as_tensor(array.astype(native, order="C"))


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


def private_copy(leaf: Any) -> Any:
    """A writable copy of `leaf` that shares no memory with it."""
    # Kind "T" is numpy's variable-width text, which a plain copy owns.
    if isinstance(leaf, np.ndarray) and (leaf.dtype.kind == "T" or not leaf.dtype.hasobject):
        return leaf.copy()
    return leaf.detach().clone() if is_tensor(leaf) else copy.deepcopy(leaf)
