"""Move observations from Ray actors to learners through shared memory."""

from obswire._admission import safe_capacity, safe_store_size
from obswire._batch import Batch
from obswire._channel import Channel
from obswire._combine import concat, stack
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
)
from obswire._latest import Latest
from obswire._replay import ReplayBuffer
from obswire._sequences import Sequences
from obswire._slot import Slot
from obswire._stats import ProcessStats, Stats

__all__ = [
    "Batch",
    "Broken",
    "CapacityError",
    "Channel",
    "Closed",
    "Empty",
    "Full",
    "Latest",
    "ObswireError",
    "ProcessStats",
    "Released",
    "ReplayBuffer",
    "RetentionWarning",
    "Sequences",
    "ShapeError",
    "Slot",
    "Stats",
    "TooLarge",
    "concat",
    "safe_capacity",
    "safe_store_size",
    "stack",
]
