"""A channel's figures as Ray metrics. The keeper sets them, so no message pays for it."""

import asyncio
import functools
from collections.abc import Awaitable, Callable
from dataclasses import fields

from ray.util.metrics import Gauge

from obswire._stats.stats import Stats

# These describe the present, so they return to 0 when a channel ends. The rest are totals.
_LEVELS = (
    "capacity",
    "queued",
    "queued_bytes",
    "held",
    "held_bytes",
    "busy_bytes",
    "queued_elsewhere",
    "stalled_seconds",
    "bottleneck",
)
_SIDES = {None: 0, "senders": 1, "receivers": 2, "link": 3}


@functools.cache
def _gauges() -> dict[str, Gauge]:
    numbers = [field.name for field in fields(Stats) if field.type in (int, float)]
    return {
        name: Gauge(f"obswire_{name}", f"Stats.{name}", tag_keys=("channel",))
        for name in [*numbers, "mean_group_size", "bottleneck"]
    }


async def export(stats: Callable[[], Awaitable[Stats]], label: str, interval: float) -> None:
    """Set a gauge `obswire_<field>` for each number in the stats, every `interval` seconds."""
    try:
        while True:
            now = await stats()
            for name, gauge in _gauges().items():
                value = _SIDES[now.bottleneck] if name == "bottleneck" else getattr(now, name)
                gauge.set(value, {"channel": label})
            await asyncio.sleep(interval)
    finally:
        for name in _LEVELS:
            _gauges()[name].set(0, {"channel": label})
