"""How much room a replay buffer's budget buys, and whether the machine can pay for it."""

import math
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from obswire._errors import CapacityError
from obswire._memory import machine
from obswire._replay.native import Slab
from obswire._units import exact_size

BUCKET = (4, 2)
"""The shape of a bucket of hints: four of them, each a digest and a slot as uint32."""
BUCKET_BYTES = 32
_MOST_SLOTS = 2**32 - 1
_SAFE_SHARE = 0.9  # The rest of the available memory is left for draws and for Ray.
_SLICE = 2**28


@dataclass(frozen=True)
class PoolCost:
    """What steps take of one pool.

    Attributes:
        width: The bytes in a slot.
        usual: The slots that a step is expected to add.
        most: The slots that a step adds if it shares nothing and does not compress.
        is_lazy: Whether its memory is taken as it is needed, and not at the first step.
    """

    width: int
    usual: float
    most: int
    is_lazy: bool

    @property
    def slot_bytes(self) -> int:
        """With the byte that counts the slot's uses."""
        return self.width + 1

    def buckets(self, steps: int) -> int:
        """Hints for the frames that wait for a later step: 4 to 16 bytes of them for each step."""
        each = min(max(self.most * self.width / 32, 4), 16)
        return max(min(steps, 32), int(steps * each) // BUCKET_BYTES)


@dataclass(frozen=True)
class Room:
    """The steps that a table has room for, and the most slots and the buckets of each pool."""

    capacity: int
    limits: Sequence[int]
    buckets: Sequence[int]


@dataclass(frozen=True)
class Cost:
    """The bytes that a table takes: `step` for each row of its ring, `fixed` once, and `pools`."""

    step: int
    fixed: int
    pools: Sequence[PoolCost]

    @property
    def usual(self) -> float:
        """What a step is expected to take in all."""
        return self.step + sum(pool.usual * pool.slot_bytes for pool in self.pools)

    def total(self, room: Room, slots: Sequence[int]) -> int:
        """The bytes of a table with `room`, when its pools have memory for `slots`."""
        pools = sum(n * pool.slot_bytes for n, pool in zip(slots, self.pools, strict=True))
        return room.capacity * self.step + self.fixed + sum(room.buckets) * BUCKET_BYTES + pools

    def least(self, buckets: Sequence[int]) -> int:
        """The bytes of a table for one step at its worst, so that any step fits on its own."""
        return self.total(Room(1, [], buckets), [pool.most for pool in self.pools])

    def room(
        self, steps: int | None, max_bytes: int | None, buckets: Sequence[int] | None = None
    ) -> Room:
        """The most room within both limits, of which one may be None.

        Where `max_bytes` allows, the pools can hold every step even if nothing is ever shared.
        """
        if buckets is None:
            buckets = [pool.buckets(_steps(steps, max_bytes, self.usual)) for pool in self.pools]
        one = self.least(buckets)
        if max_bytes is not None and max_bytes < one:
            raise CapacityError(
                f"max_bytes is {exact_size(max_bytes)}, but a buffer of one such step takes "
                f"{exact_size(one)}: raise max_bytes"
            )
        left = None if max_bytes is None else max_bytes - one
        shared = self.usual - self.step
        # Each reset costs a frame more. Spare slots are bought at an eighth of a step's own bytes.
        each = self.usual + min(shared, self.step // 8)
        capacity = _steps(steps, None if left is None else left + self.usual, each)
        limits = [pool.most * capacity for pool in self.pools]
        if self.pools and left is not None:
            further = (left - (capacity - 1) * self.step) / shared
            bought = [pool.most + math.floor(further * pool.usual) for pool in self.pools]
            limits = list(map(min, limits, bought))
        for pool, limit in zip(self.pools, limits, strict=True):
            if limit > _MOST_SLOTS and not pool.is_lazy:
                raise CapacityError(
                    f"a replay buffer cannot number {limit:,} frames or blocks, only "
                    f"{_MOST_SLOTS:,}: lower steps or max_bytes"
                )
        return Room(capacity, [min(limit, _MOST_SLOTS) for limit in limits], buckets)


def _steps(steps: int | None, nbytes: float | None, each: float) -> int:
    bought = None if nbytes is None else max(1, int(nbytes // max(1, each)))
    return min(limit for limit in (steps, bought) if limit is not None)


def admit(nbytes: int, purpose: str, fix: str, spare: int = 0) -> int:
    """Raise `CapacityError` unless this process can safely take `nbytes` more.

    That leaves a tenth of the available memory, and at least `spare` bytes. Returns what it left.
    """
    available = machine.available_memory()
    safe = max(0, min(int(available * _SAFE_SHARE), available - spare))
    if nbytes > safe:
        raise CapacityError(
            f"{purpose} needs {exact_size(nbytes)}, but this machine or container has "
            f"{exact_size(available)} available, of which {exact_size(safe)} is safe to take: {fix}"
        )
    return available - safe


class Growth:
    """Admits more memory to the pools of one table.

    They leave `spare` bytes together, however often they ask. What one has been admitted and has
    not yet written to still looks available, so it is not admitted to another.

    Attributes:
        lazy_slabs: Those whose memory is taken as it is needed. Each refers to this object.
    """

    def __init__(self, spare: int, page_bytes: int) -> None:
        self._spare, self._page_bytes = spare, page_bytes
        self.lazy_slabs = weakref.WeakSet[Slab]()

    def admit(self, nbytes: int) -> None:
        promised = sum(slab.untouched_bytes + self._page_bytes for slab in self.lazy_slabs)
        purpose = "room for more frames in this replay buffer"
        admit(nbytes, purpose, "lower steps or max_bytes", self._spare + promised)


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
