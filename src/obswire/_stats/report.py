"""What `print(stats)` shows."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from obswire._stats import verdict
from obswire._units import format_size

if TYPE_CHECKING:
    from obswire._stats.stats import ProcessStats, Stats

_COLUMNS: dict[str, Callable[["ProcessStats"], str]] = {
    "process": lambda row: row.name,
    "pid": lambda row: str(row.pid),
    "node": lambda row: row.node_id[:8],
    "sent": lambda row: f"{row.sent:,}",
    "received": lambda row: f"{row.received:,}",
    "held": lambda row: f"{row.held:,}",
    "bytes": lambda row: format_size(row.held_bytes),
    "oldest": lambda row: f"{row.held_seconds:.1f} s",
    "blocked": lambda row: f"{row.blocked_seconds:.1f} s",
    "starved": lambda row: f"{row.starved_seconds:.1f} s",
}


def lines(stats: "Stats") -> Iterator[str]:
    if found := verdict.of(stats):
        yield str(found)
    grows = stats.capacity < stats.max_capacity
    growth = f" (up to {format_size(stats.max_capacity)})" if grows else ""
    yield (
        f"age {stats.seconds:.1f} s; capacity {format_size(stats.capacity)}{growth}; "
        f"held {stats.held:,} ({format_size(stats.held_bytes)})"
    )
    yield from _of_latest(stats) if stats.kind == "latest" else _of_stream(stats)
    if stats.groups:
        queued, served = (
            1000 * seconds / max(stats.received, 1)
            for seconds in (stats.queued_seconds, stats.served_seconds)
        )
        yield (
            f"groups of {stats.mean_group_size:.1f}; "
            f"a call is queued for {queued:.2f} ms and served for {served:.2f} ms"
        )
    yield from (f"lost node {node}" for node in stats.lost_nodes)
    if stats.processes:
        yield from _table(stats)


def _rate(stats: "Stats", count: int) -> str:
    return f"{count:,} ({count / stats.seconds:,.1f}/s)" if stats.seconds else f"{count:,}"


def _of_latest(stats: "Stats") -> Iterator[str]:
    yield (
        f"published {_rate(stats, stats.sent)}; read {_rate(stats, stats.received)}; "
        f"copied {stats.copied:,}; pickled {stats.pickled:,}"
    )


def _of_stream(stats: "Stats") -> Iterator[str]:
    yield (
        f"sent {_rate(stats, stats.sent)}; received {_rate(stats, stats.received)}; "
        f"queued {stats.queued:,} ({format_size(stats.queued_bytes)})"
    )
    yield (
        f"dropped {stats.dropped:,}; lost {stats.lost:,}; "
        f"copied {stats.copied:,}; pickled {stats.pickled:,}"
    )
    yield (
        f"senders blocked {stats.blocked_seconds:.1f} s ({verdict.blocked_share(stats):.0%}); "
        f"receivers starved {stats.starved_seconds:.1f} s ({verdict.starved_share(stats):.0%})"
    )


def _table(stats: "Stats") -> list[str]:
    columns = dict(_COLUMNS)
    if stats.kind == "latest":
        columns["lag"] = lambda row: f"{row.lag:,}" if row.version else "-"
    rows = [list(columns), *([cell(row) for cell in columns.values()] for row in stats.processes)]
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in rows]
