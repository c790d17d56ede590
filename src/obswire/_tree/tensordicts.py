"""TensorDicts and tensorclasses as containers. Only a program that has one imports tensordict."""

import copy
import sys
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from obswire._tree.arrays import as_tensor, is_array, is_tensor
from obswire._tree.dtypes import NUMBERS
from obswire._tree.libraries import is_non_tensor, mapping_items
from obswire._tree.narrow_floats import widen
from obswire._tree.nodes import MappingNode


class TensorDictNode(MappingNode):
    """A TensorDict, whose non-tensor entries are shown as arrays of its batch size.

    `build` reads the batch size off the parts, so it follows whatever was done to the first axes
    of the leaves: stacking, joining, slicing or drawing from replay.
    """

    is_batch = True

    def __init__(self, like: Any) -> None:
        super().__init__(like)
        self.batch_size = tuple(like.batch_size)
        self._axis_names = list(like.names)
        self._has_device = like.device is not None
        entries = dict(like.items())
        self.non_tensors = [key for key, entry in entries.items() if is_non_tensor(entry)]
        self._shared = {key for key, entry in entries.items() if _is_shared(entry)}
        # For each entry that has a shape to go by, how many of its axes follow the batch axes.
        self._inner_axes = {
            key: entry.ndim - like.ndim
            for key, entry in entries.items()
            if not _has_no_leaves(entry)
        }

    @staticmethod
    def pairs(container: Any) -> Iterable[tuple[Any, Any]]:
        return mapping_items(container) or ()

    def joined(self, nodes: Sequence[Self], axis: int, is_concat: bool) -> Self:
        node, size = copy.copy(self), self.batch_size
        # An axis keeps its name only if no item calls it something else.
        names = [set(each) - {None} for each in zip(*(n._axis_names for n in nodes), strict=False)]
        agreed = [each.pop() if len(each) == 1 else None for each in names]
        node._axis_names = [name if agreed.count(name) == 1 else None for name in agreed]
        if not is_concat:
            node.batch_size = (*size[:axis], len(nodes), *size[axis:])
            node._axis_names = [*node._axis_names[:axis], None, *node._axis_names[axis:]]
        elif size:
            total = sum(sum(each.batch_size[axis : axis + 1]) for each in nodes)
            node.batch_size = (*size[:axis], total, *size[axis + 1 :])
        return node

    def build(self, parts: Sequence[Any]) -> Any:
        tensordict = sys.modules["tensordict"]
        contents = dict(zip(self.keys, parts, strict=True))
        if not all(is_array(part) or tensordict.is_tensor_collection(part) for part in parts):
            return contents
        size = self._batch_size_of(contents)
        entries = {key: self._entry(key, part, size) for key, part in contents.items()}
        names = ([None] * len(size) + self._axis_names)[len(self._axis_names) :]
        devices = {entry.device for entry in entries.values() if is_tensor(entry)}
        made = tensordict.TensorDict(
            entries,
            batch_size=size,
            device=devices.pop() if self._has_device and len(devices) == 1 else None,
            names=names if any(names) else None,
        )
        is_class = tensordict.is_tensorclass(self.kind)
        return self.kind.from_tensordict(made) if is_class else made

    def _batch_size_of(self, contents: dict[Any, Any]) -> tuple[int, ...]:
        for key, inner_axes in self._inner_axes.items():
            part = contents[key]
            return tuple(part.shape[: max(part.ndim - inner_axes, 0)])
        return self.batch_size

    def _entry(self, key: Any, part: Any, size: tuple[int, ...]) -> Any:
        if key not in self._inner_axes and tuple(part.shape[: len(size)]) != size:
            return part.to_dict()  # With no leaf to follow, it takes its parent's batch size.
        if not isinstance(part, np.ndarray):
            return part
        if widen(part.dtype).kind in NUMBERS:
            return as_tensor(part)
        entries = part.ravel().tolist()
        if not size or not entries or (key in self._shared and _are_equal(entries)):
            data = entries[0] if entries else None
            return sys.modules["tensordict"].NonTensorData(data=data, batch_size=size)
        return _non_tensor_stack(part)


def _is_shared(entry: Any) -> bool:
    """Whether `entry` is one object that stands for every row."""
    return isinstance(entry, sys.modules["tensordict"].NonTensorData)


def _has_no_leaves(entry: Any) -> bool:
    """Whether `entry` is a TensorDict with no leaf at any depth."""
    if is_tensor(entry) or is_non_tensor(entry):
        return False
    return all(map(_has_no_leaves, entry.values()))


def _are_equal(entries: list[Any]) -> bool:
    first = entries[0]
    is_plain = isinstance(first, str | bytes | int | float)
    return all(e is first or (is_plain and type(e) is type(first) and e == first) for e in entries)


def _non_tensor_stack(array: NDArray[Any]) -> Any:
    tensordict = sys.modules["tensordict"]
    if array.ndim > 1:
        return tensordict.NonTensorStack(*map(_non_tensor_stack, array))
    rows = [tensordict.NonTensorData(data=entry, batch_size=()) for entry in array.tolist()]
    return tensordict.NonTensorStack(*rows)
