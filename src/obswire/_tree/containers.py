"""The registry of containers. An entry here, with its `Node`, is all that a new one needs."""

import dataclasses
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from obswire._tree.libraries import is_rllib, is_tensor_collection, is_tensordict
from obswire._tree.nodes import MappingNode, Node, RecordNode, SequenceNode
from obswire._tree.sample_batches import MultiAgentBatchNode, SampleBatchNode
from obswire._tree.tensordicts import TensorDictNode


@lru_cache(maxsize=1024)
def node_class(kind: type) -> type[Node] | None:
    """The class of node for containers of the type `kind`, or None if they are leaves."""
    if is_tensor_collection(kind):
        return TensorDictNode if is_tensordict(kind) else None
    if is_rllib(kind, "SampleBatch"):
        return SampleBatchNode
    if is_rllib(kind, "MultiAgentBatch"):
        return MultiAgentBatchNode
    if issubclass(kind, list | tuple):
        return SequenceNode
    if issubclass(kind, Mapping):
        return MappingNode
    return RecordNode if dataclasses.is_dataclass(kind) else None


def node_of(value: Any) -> Node | None:
    """The outermost container of `value`, or None if it is a leaf."""
    make = node_class(value.__class__)
    return None if make is None else make(value)
