"""Values as torch tensors. Importing this module does not import torch."""

from collections.abc import Callable, Iterable
from typing import Any

from numpy import generic, ndarray

from obswire._batch.lent import Lent
from obswire._batch.sequences import Sequences
from obswire._batch.uploads import current_upload
from obswire._tree.arrays import (
    SCALARS,
    as_tensor,
    is_array,
    is_masked,
    tensor_maker,
    unwrap,
)
from obswire._tree.tensordicts import TensorDictNode
from obswire._tree.tree import map_children, node_class


def to_torch(value: Any, device: Any = None) -> Any:
    """`value` with its arrays and numpy scalars as tensors, on `device` if one is given.

    On the CPU a tensor shares the memory of a writable array. A read-only array is copied, since
    a tensor can always be written to. Python scalars, text, object arrays and whatever else torch
    cannot hold stay as they are. `Sequences.seq_lens` stays on the CPU, where torch's recurrent
    layers want it. For a `Batch`, this is `batch.to_torch(device)`.

    Example:
        >>> ow.to_torch({"obs": np.zeros((32, 4), np.float32)})["obs"].shape
        torch.Size([32, 4])
    """
    if isinstance(value, Lent):
        return value.to_torch(device)
    return to_tensors(value, device, copy_read_only=True)


def to_tensors(value: Any, device: Any = None, copy_read_only: bool = False) -> Any:
    """`to_torch`, except that by default the tensors share read-only memory too."""
    kind: type = type(value)
    if kind is dict:
        return _convert_in(value.copy(), value.items(), device, copy_read_only)
    if kind is tuple or kind is list:
        return kind(_convert_in(list(value), enumerate(value), device, copy_read_only))
    container = node_class(kind)
    if container is None:
        return _convert_leaf(value, device, copy_read_only)
    if container is TensorDictNode:
        return value.copy() if device is None else value.to(device)
    if isinstance(value, Sequences):
        return map_children(
            lambda key, part: to_tensors(
                part, None if key == "seq_lens" else device, copy_read_only
            ),
            value,
        )
    parts = [part for _, part in container.pairs(value)]
    return container(value).build(to_tensors(parts, device, copy_read_only))


def _convert_in(
    copy: Any, pairs: Iterable[tuple[Any, Any]], device: Any, copy_read_only: bool
) -> Any:
    """Put the converted `pairs` of a dict or list in its `copy`. Usual leaves take no recursion."""
    make: Callable[[Any], Any] = tensor_maker()
    for key, part in pairs:
        kind = type(part)
        if kind is ndarray and device is None and (not copy_read_only or part.flags.writeable):
            try:
                copy[key] = make(part)
            except (TypeError, ValueError):
                copy[key] = _convert_leaf(part, device, copy_read_only)
        elif kind not in SCALARS:
            copy[key] = to_tensors(part, device, copy_read_only)
    return copy


def _convert_leaf(leaf: Any, device: Any, copy_read_only: bool) -> Any:
    if not (is_array(leaf) or isinstance(leaf, generic)) or is_masked(leaf):
        return leaf
    array = unwrap(leaf)
    try:
        tensor = as_tensor(array)
    except TypeError:
        return leaf
    if (upload := current_upload.get()) is not None and upload.takes(tensor, device):
        return upload.start(tensor)
    if copy_read_only and isinstance(array, ndarray) and not array.flags.writeable:
        return tensor.to(device, copy=True)
    return tensor if device is None else tensor.to(device)
