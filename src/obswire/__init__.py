"""Move observations from Ray actors to learners through shared memory."""

import importlib as _importlib

from obswire._api.channel import Channel
from obswire._api.latest import Latest
from obswire._api.prefetch import prefetch
from obswire._api.service import Service
from obswire._api.slot import Slot
from obswire._api.wait import wait
from obswire._batch.joining import concat, stack
from obswire._batch.sequences import Sequences
from obswire._batch.tables.reading import from_arrow
from obswire._batch.tables.writing import to_arrow
from obswire._batch.tensors import to_torch
from obswire._errors import (
    Broken,
    CapacityError,
    Closed,
    Empty,
    Full,
    ObswireError,
    Released,
    RetentionWarning,
    ShapeError,
    TooLarge,
    Unanswered,
)
from obswire._memory.admission import safe_capacity, safe_store_size
from obswire._replay.buffer import ReplayBuffer
from obswire._replay.draws import Draw, NStep
from obswire._shared_replay.messages import ReplayStats
from obswire._shared_replay.replay import SharedReplay
from obswire._stats.stats import ProcessStats, Stats
from obswire._wire.batch import Batch

__all__ = [
    "Batch",
    "Broken",
    "CapacityError",
    "Channel",
    "Closed",
    "Draw",
    "Empty",
    "Full",
    "Latest",
    "NStep",
    "ObswireError",
    "ProcessStats",
    "Released",
    "ReplayBuffer",
    "ReplayStats",
    "RetentionWarning",
    "Sequences",
    "Service",
    "ShapeError",
    "SharedReplay",
    "Slot",
    "Stats",
    "TooLarge",
    "Unanswered",
    "concat",
    "from_arrow",
    "prefetch",
    "safe_capacity",
    "safe_store_size",
    "stack",
    "to_arrow",
    "to_torch",
    "wait",
]


def __getattr__(name: str) -> object:
    """`obswire.rllib` is imported on first use, since it imports RLlib and torch."""
    if name == "rllib":
        return _importlib.import_module("obswire.rllib")
    raise AttributeError(f"module 'obswire' has no attribute {name!r}")
