"""Leaves as numpy arrays or torch tensors. Importing this module does not import torch."""

import copy
import importlib
import sys
from collections.abc import Callable
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from obswire._tree import leaf_kinds
from obswire._tree.narrow_floats import is_narrow, narrow_dtype

if TYPE_CHECKING:
    import torch

SCALARS = frozenset([bool, int, float, str, type(None), *leaf_kinds.BY_CLASS])
"""The commonest leaves that are not arrays. They cannot change, so they need no copy."""


def is_tensor(leaf: object) -> bool:
    return isinstance(leaf, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_jagged(leaf: Any) -> bool:
    """Whether `leaf` is a nested tensor, whose rows may differ in length."""
    return is_tensor(leaf) and leaf.is_nested


def is_masked(leaf: object) -> bool:
    return isinstance(leaf, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ()))


@lru_cache(maxsize=1024)
def _offers_array(kind: type) -> bool:
    # Data frames and Arrow arrays offer one too, but it would lack their column names or nulls.
    if issubclass(kind, np.generic) or hasattr(kind, "columns") or hasattr(kind, "null_count"):
        return False
    return hasattr(kind, "__array__") or hasattr(kind, "__dlpack__")


def is_array(leaf: object) -> bool:
    """Whether `leaf` is a numpy array, a tensor, or another object with `__array__` or DLPack."""
    kind: type = type(leaf)
    return _offers_array(kind)


def unwrap(leaf: Any) -> Any:
    """The numpy array that a foreign array offers. Any other leaf is returned as it is."""
    if isinstance(leaf, np.ndarray) or not is_array(leaf) or is_tensor(leaf):
        return leaf
    return np.asarray(leaf) if hasattr(leaf, "__array__") else np.from_dlpack(leaf)


def count_rows(leaf: Any) -> int | None:
    """The length of the first axis of an array, or None for a leaf that has no such axis."""
    if not is_array(leaf) or (array := unwrap(leaf)).ndim == 0:
        return None
    return int(array.size(0)) if is_jagged(array) else len(array)


def has_rows(leaf: Any) -> bool:
    """Whether `leaf` is an array with a first axis."""
    return count_rows(leaf) is not None


def describe(node: Any) -> str:
    """What `node` is, for an error: "an array of shape (4,)", "a list of length 2"."""
    if is_jagged(node):
        return f"a jagged tensor of {node.size(0)} rows"
    if isinstance(node, np.ndarray) or is_tensor(node):
        return f"{'a tensor' if is_tensor(node) else 'an array'} of shape {tuple(node.shape)}"
    if node is None:
        return "None"
    name = type(node).__name__
    size = f" of length {len(node)}" if isinstance(node, list | tuple) else ""
    return f"{'an' if name[0] in 'aeioAEIO' else 'a'} {name}{size}"


def as_array(leaf: Any) -> NDArray[Any]:
    """`leaf` as an array, without a copy where numpy can view it.

    What is no array, number or text becomes a 0-d object array. So does a tensor that is jagged,
    sparse or of a dtype that no array has, such as a quantized one. So do `bytes` and a string
    that ends in a zero, since numpy would drop trailing zeros.
    """
    if isinstance(leaf, np.ndarray | np.generic | int | float | complex):
        return np.asarray(leaf)
    if isinstance(leaf, str) and not leaf.endswith("\0"):
        return np.asarray(str.__str__(leaf))  # For a member of an enum, this is its value.
    if is_tensor(leaf):
        if is_dense(leaf) and not (dtype := _numpy_dtype(leaf.dtype)).hasobject:
            if is_narrow(dtype):
                return _narrow_array(leaf, dtype)
            return np.asarray(leaf.numpy(force=True))
    elif is_array(leaf):
        return np.asarray(unwrap(leaf))
    return object_array([leaf]).reshape(())


def _narrow_array(tensor: "torch.Tensor", dtype: np.dtype[Any]) -> NDArray[Any]:
    bits = getattr(sys.modules["torch"], f"int{8 * dtype.itemsize}")
    array: NDArray[Any] = tensor.detach().resolve_conj().resolve_neg().view(bits).numpy(force=True)
    return array.view(dtype)


def object_array(entries: list[Any]) -> NDArray[Any]:
    """A 1-d array of the `entries` themselves, even if they are arrays or lists."""
    return np.fromiter(entries, object, len(entries))


def dtype_of(leaf: Any) -> np.dtype[Any]:
    """The numpy dtype that holds the elements of `leaf`. A tensor stays on its device."""
    return _numpy_dtype(leaf.dtype) if is_tensor(leaf) else as_array(leaf).dtype


@cache
def _numpy_dtype(dtype: "torch.dtype") -> np.dtype[Any]:
    name = str(dtype).removeprefix("torch.")
    if name in np.sctypeDict and np.dtype(name).isbuiltin == 1:
        return np.dtype(name)
    narrow = narrow_dtype(name)
    return np.dtype(object) if narrow is None else narrow


def is_dense(tensor: "torch.Tensor") -> bool:
    """Whether `tensor` is neither jagged nor sparse."""
    return tensor.layout == sys.modules["torch"].strided and not tensor.is_nested


def shares_with_numpy(tensor: "torch.Tensor") -> bool:
    """Whether `as_array(tensor)` is a view."""
    is_lazy = tensor.is_conj() or tensor.is_neg()
    return tensor.is_cpu and not (is_lazy or _numpy_dtype(tensor.dtype).hasobject)


def as_tensor(leaf: Any) -> "torch.Tensor":
    """`leaf` as a tensor, copied only if torch lacks its byte order or strides.

    Raises `TypeError` if torch lacks its dtype.
    """
    if is_tensor(leaf):
        return leaf
    array = as_array(leaf)
    if is_narrow(array.dtype):
        dtype = getattr(importlib.import_module("torch"), array.dtype.name, None)
        if dtype is not None:
            return as_tensor(array.view(f"i{array.itemsize}")).view(dtype)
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
    return tensor_maker()(array)


@cache
def tensor_maker() -> Callable[[NDArray[Any]], "torch.Tensor"]:
    """`array_as_tensor` with its lookups done, since they cost as much as the conversion.

    `torch.from_numpy` warns about a read-only array. DLPack 1.0 takes one at the same speed, and
    where numpy or torch is too old for that, hiding the flag costs several times as much.
    """
    import torch

    from_numpy, from_capsule = torch.from_numpy, torch._C._from_dlpack
    try:
        from_capsule(np.frombuffer(b"0", np.uint8).__dlpack__(max_version=(1, 0)))
        has_dlpack = True
    except (TypeError, RuntimeError):
        has_dlpack = False

    def make(array: NDArray[Any]) -> "torch.Tensor":
        flags = array.flags
        if flags.writeable:
            return from_numpy(array)
        # Given a capsule with a negative stride, torch would abort the process.
        if has_dlpack and flags.c_contiguous:
            try:
                return from_capsule(array.__dlpack__(max_version=(1, 0)))
            except BufferError:
                pass  # `from_numpy` will say what it lacks.
        return from_numpy(np.asarray(_Writable(array)))

    return make


def private_copy(leaf: Any) -> Any:
    """A writable copy of `leaf` that shares no memory with it."""
    if type(leaf) in SCALARS:
        return leaf
    # Kind "T" is numpy's variable-width text, which a plain copy owns.
    if isinstance(leaf, np.ndarray) and (leaf.dtype.kind == "T" or not leaf.dtype.hasobject):
        return leaf.copy()
    if is_array(leaf) and not (hasattr(leaf, "__array__") or is_tensor(leaf)):
        return unwrap(leaf).copy()  # What has only DLPack is seldom an object that can be copied.
    return leaf.detach().clone() if is_tensor(leaf) else copy.deepcopy(leaf)
