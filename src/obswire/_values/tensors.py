"""Values as torch tensors. Importing this module does not import torch."""

from collections.abc import Iterable
from typing import Any

from numpy import generic, ndarray

from obswire._values.arrays import (
    SCALARS,
    array_as_tensor,
    as_tensor,
    is_array,
    is_masked,
    tensor_maker,
)
from obswire._values.sequences import Sequences
from obswire._values.tensordicts import TensorDictNode
from obswire._values.tree import node_class

__all__ = ["array_as_tensor", "to_tensors"]


def to_tensors(value: Any, device: Any = None) -> Any:
    """`value` with its arrays and numpy scalars as tensors, on `device` if one is given.

    On the CPU each tensor shares its array's memory and keeps that array alive. Python scalars,
    and leaves that torch cannot hold, stay as they are. `Sequences.seq_lens` stays on the CPU,
    where torch's recurrent layers want it.
    """
    kind: type = type(value)
    if kind is dict:
        return _convert_in(value.copy(), value.items(), device)
    if kind is tuple or kind is list:
        return kind(_convert_in(list(value), enumerate(value), device))
    container = node_class(kind)
    if container is None:
        return _convert_leaf(value, device)
    if container is TensorDictNode:
        return value.copy() if device is None else value.to(device)
    if isinstance(value, Sequences):
        steps, state = to_tensors((value.steps, value.state), device)
        return kind(steps, state, as_tensor(value.seq_lens))
    parts = [part for _, part in container.pairs(value)]
    return container(value).build(to_tensors(parts, device))


def _convert_in(copy: Any, pairs: Iterable[tuple[Any, Any]], device: Any) -> Any:
    """Put the converted `pairs` of a dict or list in its `copy`. Usual leaves take no recursion."""
    make = tensor_maker()
    for key, part in pairs:
        kind = type(part)
        if kind is ndarray and device is None:
            try:
                copy[key] = make(part)
            except (TypeError, ValueError):
                copy[key] = _convert_leaf(part, device)
        elif kind not in SCALARS:
            copy[key] = to_tensors(part, device)
    return copy


def _convert_leaf(leaf: Any, device: Any) -> Any:
    if not (is_array(leaf) or isinstance(leaf, generic)) or is_masked(leaf):
        return leaf
    try:
        tensor = as_tensor(leaf)
    except TypeError:
        return leaf
    return tensor if device is None else tensor.to(device)
