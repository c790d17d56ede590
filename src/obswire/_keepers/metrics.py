"""A channel's figures as Ray metrics. The keeper sets them, so no message pays for it."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import fields

from ray.util.metrics import Gauge

from obswire._transport.stats import Stats


async def export(stats: Callable[[], Awaitable[Stats]], label: str, interval: float) -> None:
    """Set a gauge `obswire_<field>` for each number in the stats, every `interval` seconds."""
    gauges = {
        field.name: Gauge(f"obswire_{field.name}", f"Stats.{field.name}", tag_keys=("channel",))
        for field in fields(Stats)
        if field.type in (int, float)
    }
    while True:
        now = await stats()
        for name, gauge in gauges.items():
            gauge.set(getattr(now, name), {"channel": label})
        await asyncio.sleep(interval)
