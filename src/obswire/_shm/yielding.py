"""Letting an event loop's other tasks run, from a coroutine that need not wait.

A coroutine that always finds a message or room would starve them. Giving way costs as much as ten
messages, so it is done only after a slice of time, much as with tokio's cooperative budget.
"""

import asyncio
from time import perf_counter

_SLICE = 0.0002  # seconds

_slice_ends = 0.0
_giving_way: set[object] = set()


def is_due() -> bool:
    """Whether to `give_way` first. While one call does, later ones do too, to keep their order."""
    return perf_counter() > _slice_ends or bool(_giving_way)


async def give_way() -> None:
    global _slice_ends
    _giving_way.add(call := object())
    try:
        await asyncio.sleep(0)
    finally:
        _giving_way.remove(call)
        _slice_ends = perf_counter() + _SLICE
