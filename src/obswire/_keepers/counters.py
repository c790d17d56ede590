"""Adding up the figures of a channel's arenas on one node."""

from collections.abc import Iterable
from typing import Any

from obswire._memory.native import is_alive
from obswire._transport.stats import NodeStats, Rows

Count = tuple[dict[str, Any], Rows]

# A move takes the totals along, but each process gets a new row.
_HISTORY = ("sent", "received", "blocked_seconds")
# Blocks that are in use stay behind in the retired arena.
_IN_USE = ("held", "held_bytes", "busy_bytes")
_BLANK_ROW = dict.fromkeys([*_HISTORY, "held", "held_bytes", "held_seconds"], 0)


class Counters:
    """Remembers what each living process did in the arenas that have been retired."""

    def __init__(self) -> None:
        self._history: Rows = {}

    def carry_over(self, rows: Rows) -> None:
        """Note the rows of an arena that has just been retired."""
        history = {pid: row for pid, row in self._history.items() if is_alive(pid, 0)}
        _add(history, rows, _HISTORY)
        self._history = history

    def node_stats(self, node: str, live: Count, retired: Iterable[Count]) -> NodeStats:
        totals, rows = live
        _add(rows, {pid: r for pid, r in self._history.items() if is_alive(pid, 0)}, _HISTORY)
        for old_totals, old_rows in retired:
            for name in _IN_USE:
                totals[name] += old_totals[name]
            _add(rows, old_rows, ("held", "held_bytes"))
            for pid, old in old_rows.items():
                rows[pid]["held_seconds"] = max(rows[pid]["held_seconds"], old["held_seconds"])
        return NodeStats.of(node, totals, rows)


def _add(sums: Rows, rows: Rows, names: Iterable[str]) -> None:
    for pid, row in rows.items():
        total = sums.setdefault(pid, dict(_BLANK_ROW))
        for name in names:
            total[name] += row[name]
