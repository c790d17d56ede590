"""Recognising the containers of tensordict and RLlib, without importing either library."""

import sys
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from obswire._errors import ShapeError
from obswire._tree.arrays import object_array


def is_tensor_collection(kind: type) -> bool:
    """Whether `kind` is a TensorDict, a tensorclass, or a non-tensor entry of one."""
    tensordict = sys.modules.get("tensordict")
    return tensordict is not None and bool(tensordict.is_tensor_collection(kind))


def is_tensordict(kind: type) -> bool:
    if not is_tensor_collection(kind):
        return False
    tensordict = sys.modules["tensordict"]
    return not issubclass(kind, (tensordict.NonTensorData, tensordict.NonTensorStack))


def is_rllib(kind: type, name: str) -> bool:
    """Whether `kind` is RLlib's batch class of that name."""
    return issubclass(kind, getattr(sys.modules.get("ray.rllib.policy.sample_batch"), name, ()))


def mapping_items(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """The `(key, child)` pairs of any kind of mapping, or None if `value` is no mapping."""
    kind = value.__class__
    if is_tensor_collection(kind):
        return _tensordict_items(value) if is_tensordict(kind) else None
    if is_rllib(kind, "MultiAgentBatch"):
        value = value.policy_batches
    return value.items() if isinstance(value, Mapping) else None


def is_non_tensor(entry: Any) -> bool:
    return bool(sys.modules["tensordict"].utils.is_non_tensor(entry))


def _tensordict_items(container: Any) -> list[tuple[Any, Any]]:
    _check_even(container)
    return [
        (key, _non_tensor_as_array(entry) if is_non_tensor(entry) else entry)
        for key, entry in container.items()
    ]


def _check_even(container: Any) -> None:
    """Refuse a lazy stack that would hide some keys, or fail to show them as one tensor."""
    layouts = [
        {key: tuple(entry.shape) for key, entry in member.items()}
        for member in getattr(container, "tensordicts", ())
    ]
    if any(layout != layouts[0] for layout in layouts):
        raise ShapeError(
            "the members of a lazy stack of TensorDicts differ in their keys or shapes, so it has "
            "no columns: pad it, or pass its members one by one"
        )


def _non_tensor_as_array(entry: Any) -> NDArray[Any]:
    """A text array if every row has a string, which replay can store; or else an object array."""
    entries = [entry.tolist()]
    for _ in entry.batch_size:
        entries = [inner for outer in entries for inner in outer]
    is_text = all(type(each) is str and not each.endswith("\0") for each in entries)
    return (np.array(entries, str) if is_text else object_array(entries)).reshape(entry.batch_size)
