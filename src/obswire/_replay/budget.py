"""How many steps a replay buffer's budget buys, and whether the machine can pay it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from obswire._errors import CapacityError
from obswire._memory import machine
from obswire._units import exact_size

SLOT = np.dtype(np.uint32)  # what a column holds in place of a shared row
COUNTER_BYTES = 1  # for each shared row, to count its uses
BUCKET = (4, 2)  # four hints, each a digest and a slot
_BUCKET_BYTES = 32
_MOST_BUCKETS = 2**14
_MOST_SLOTS = 2**32 - 1
_SAFE_SHARE = 0.9  # of the available memory; the rest is for samples and for Ray
_SLICE = 2**28


@dataclass(frozen=True)
class Shared:
    """Rows of `width` bytes that `sharers` columns have in common."""

    width: int
    sharers: int


@dataclass(frozen=True)
class Plan:
    """The steps that there is room for, and the slots and the hint buckets of each pool."""

    capacity: int
    slots: Sequence[int]
    buckets: Sequence[int]


@dataclass(frozen=True)
class Budget:
    """The limits that the user gave; at least one is not None."""

    steps: int | None
    max_bytes: int | None

    def plan(
        self, width: int, pools: Sequence[Shared], buckets: Sequence[int] | None = None
    ) -> Plan:
        """The most room within the limits, for steps that have `width` bytes outside `pools`.

        Where `max_bytes` allows, the pools can hold every step even if no row is ever shared.
        """
        width += sum(pool.sharers for pool in pools) * SLOT.itemsize
        shared = sum(pool.width + COUNTER_BYTES for pool in pools)
        if buckets is None:
            steps = self._steps(max(1, width + shared))
            buckets = [_buckets(pool, steps) for pool in pools]
        # Even one step needs a slot for each column that shares a pool.
        fixed = sum((pool.sharers - 1) * (pool.width + COUNTER_BYTES) for pool in pools)
        fixed += sum(buckets) * _BUCKET_BYTES
        if self.max_bytes is not None and self.max_bytes < fixed + width + shared:
            raise CapacityError(
                f"max_bytes is {exact_size(self.max_bytes)}, but a buffer of one such step takes "
                f"{exact_size(fixed + width + shared)}: raise max_bytes"
            )
        # Each reset costs a slot more. Spare slots are bought at an eighth of a step's own bytes.
        capacity = self._steps(max(1, width + shared + min(shared, width // 8)), fixed)
        slots = [pool.sharers * capacity for pool in pools]
        if pools and self.max_bytes is not None:
            bought = (self.max_bytes - fixed - capacity * width) // shared
            slots = [min(pool.sharers * capacity, bought + pool.sharers - 1) for pool in pools]
        if max(slots, default=0) > _MOST_SLOTS:
            raise CapacityError(
                f"next_of cannot number {max(slots):,} observations, only {_MOST_SLOTS:,}: "
                "lower steps or max_bytes"
            )
        return Plan(capacity, slots, buckets)

    def _steps(self, each: int, fixed: int = 0) -> int:
        bought = None if self.max_bytes is None else max(1, (self.max_bytes - fixed) // each)
        return min(limit for limit in (self.steps, bought) if limit is not None)


def _buckets(pool: Shared, steps: int) -> int:
    """Hints for the rows that wait for a later step: a 64th of the pool's bytes, within limits."""
    return min(steps, _MOST_BUCKETS, max(32, steps * pool.width // (64 * _BUCKET_BYTES)))


def admit(nbytes: int, purpose: str, fix: str) -> None:
    """Raise `CapacityError` unless this process can safely take `nbytes` more."""
    available = machine.available_memory()
    safe = int(available * _SAFE_SHARE)
    if nbytes > safe:
        raise CapacityError(
            f"{purpose} needs {exact_size(nbytes)}, but this machine or container has "
            f"{exact_size(available)} available, of which {exact_size(safe)} is safe to take: {fix}"
        )


def take_memory(arrays: Sequence[NDArray[Any]]) -> None:
    """Zero `arrays`, so that the system hands over their memory now rather than hours from now.

    Buffers made later then see it as taken. One that is made at the same moment is noticed
    between slices, so that a race ends in an error and not in a killed process.
    """
    left = checked = sum(array.nbytes for array in arrays)
    for array in arrays:
        flat = array.reshape(-1).view(np.uint8)
        for start in range(0, len(flat), _SLICE):
            if checked - left >= _SLICE:
                admit(left, "the rest of this replay buffer", "something else is taking memory too")
                checked = left
            piece = flat[start : start + _SLICE]
            piece.fill(0)
            left -= len(piece)
