"""Adding up the figures of a channel's arenas on one node."""

from collections.abc import Iterable
from typing import Any

from obswire._memory.native import is_alive
from obswire._shm.states import Pattern
from obswire._stats.stats import NodeStats, Rows

Count = tuple[dict[str, Any], Rows]

# Each process gets a new row in a move. The totals go along, except those of the waits.
_WAITS = ("blocked_seconds", "starved_seconds")
_HISTORY = ("sent", "received", *_WAITS)
# Blocks that are in use stay behind in the retired arena.
_IN_USE = ("held", "held_bytes", "busy_bytes")
_BLANK_ROW = dict.fromkeys([*_HISTORY, "held", "held_bytes", "held_seconds", "version"], 0)


class Counters:
    """Remembers what each living process did in the arenas that have been retired."""

    def __init__(self, pattern: Pattern) -> None:
        self._is_latest = pattern is Pattern.LATEST
        self._history: Rows = {}
        self._waits = dict.fromkeys(_WAITS, 0.0)

    def carry_over(self, count: Count) -> None:
        """Note the figures of an arena that has just been retired."""
        totals, rows = count
        self._waits = {name: seconds + totals[name] for name, seconds in self._waits.items()}
        history = {pid: row for pid, row in self._history.items() if is_alive(pid, 0)}
        _add(history, rows, _HISTORY)
        self._history = history

    def node_stats(self, node: str, live: Count, retired: Iterable[Count]) -> NodeStats:
        totals, rows = live
        for name, seconds in self._waits.items():
            totals[name] += seconds
        _add(rows, {pid: r for pid, r in self._history.items() if is_alive(pid, 0)}, _HISTORY)
        for old_totals, old_rows in retired:
            for name in _IN_USE:
                totals[name] += old_totals[name]
            _add(rows, old_rows, ("held", "held_bytes"))
            for pid, old in old_rows.items():
                rows[pid]["held_seconds"] = max(rows[pid]["held_seconds"], old["held_seconds"])
        return NodeStats.of(node, totals, rows, self._is_latest)


def _add(sums: Rows, rows: Rows, names: Iterable[str]) -> None:
    for pid, row in rows.items():
        total = sums.setdefault(pid, dict(_BLANK_ROW))
        total["version"] = max(total["version"], row["version"])
        for name in names:
            total[name] += row[name]
