"""Which size of arena a growing channel should have: a pure policy."""

import bisect
from functools import partial

from obswire._memory.sizing import KiB, MiB
from obswire._shm.address import Settings
from obswire._shm.native import max_message_size
from obswire._shm.states import Pattern

SMALLEST = 1 * MiB
_STEP = 4  # each arena is this many times the last, so all the smaller ones add up to a third
_DEPTH = 8  # messages' worth of capacity, with which a sender and a receiver seldom wait
_BYTES_PER_BLOCK = 4 * KiB  # twice what an arena that may grow has for each block
_BYTES_PER_PROCESS = 16 * KiB  # twice what an arena has for each process


def first(limit: int) -> int:
    """The capacity that a channel starts with, and returns to when it is idle."""
    return min(SMALLEST, limit)


def initial(settings: Settings) -> int:
    return first(settings.capacity) if settings.grows else settings.capacity


def ceiling(share: int) -> int:
    """The largest arena in that share of a store. It leaves room for a small one to move from."""
    return share - 2 * SMALLEST


def for_backlog(capacity: int, limit: int) -> int:
    """The next capacity up. The steps are counted down from `limit`, so that one lands on it."""
    larger = limit
    while larger // _STEP >= 2 * capacity:
        larger //= _STEP
    return larger


def least_for_message(size: int, pattern: Pattern) -> int:
    """The smallest capacity that takes such a message."""
    capacities = range(max(3 * size, SMALLEST), 4 * size + 2 * SMALLEST)
    largest_in = partial(max_message_size, pattern=pattern)
    return capacities[bisect.bisect_left(capacities, size, key=largest_in)]


def for_stream(size: int, limit: int, pattern: Pattern) -> int:
    """The capacity for a stream of such messages. It passes `limit` only if a single one must."""
    # A `Latest` gains nothing from spare room until its readers can share two versions.
    if (2 if pattern is Pattern.LATEST else 1) * size > max_message_size(limit, pattern):
        # The next message may well be a little larger, but a model's weights hardly change in size.
        slack = size // (256 if pattern is Pattern.LATEST else 16)
        return least_for_message(size + slack, pattern)
    return max(first(limit), min(_DEPTH * size, limit))


def for_load(blocks: int, nbytes: int, processes: int) -> int:
    """A capacity that holds this much with plenty to spare."""
    return max(_STEP * nbytes, blocks * _BYTES_PER_BLOCK, processes * _BYTES_PER_PROCESS)
