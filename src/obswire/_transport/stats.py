"""What a channel has carried, and who is holding what."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import psutil

from obswire._units import format_size


@dataclass(frozen=True)
class ProcessStats:
    """One living process that has used the channel.

    Example:
        >>> max(channel.stats().processes, key=lambda row: row.held_bytes).name
        'ray::Learner.train'
    """

    __module__ = "obswire"

    node_id: str
    pid: int
    name: str  # as `ps` shows it, such as "ray::Learner.train"
    sent: int
    received: int
    held: int  # messages that it has not released, or still has views of
    held_bytes: int
    held_seconds: float  # the age of the oldest of them
    blocked_seconds: float  # spent waiting for room


@dataclass(frozen=True)
class Stats:
    """A channel's figures over all nodes. `sent == received + dropped + lost + queued`.

    Example:
        >>> print(channel.stats())  # a table, with a row for each process
    """

    __module__ = "obswire"

    capacity: int  # the bytes that it takes on its own node now
    sent: int = 0
    received: int = 0
    dropped: int = 0  # to make room, with on_full="drop_oldest"
    lost: int = 0  # with a process that died in `receive`, or with a node
    copied: int = 0  # received as copies rather than lent
    pickled: int = 0  # sent through pickle, which is several times slower
    queued: int = 0
    queued_bytes: int = 0
    held: int = 0
    held_bytes: int = 0
    busy_bytes: int = 0  # being written or copied out, or reserved
    blocked_seconds: float = 0.0  # summed over senders
    lost_nodes: tuple[str, ...] = ()
    processes: tuple[ProcessStats, ...] = ()
    max_capacity: int = 0  # how far a backlog grows it

    def __str__(self) -> str:
        grows = self.capacity < self.max_capacity
        growth = f" (up to {format_size(self.max_capacity)})" if grows else ""
        lines = [
            f"capacity {format_size(self.capacity)}{growth}; "
            f"queued {self.queued:,} ({format_size(self.queued_bytes)}); "
            f"held {self.held:,} ({format_size(self.held_bytes)}); "
            f"senders blocked {self.blocked_seconds:.1f} s",
            f"sent {self.sent:,}; received {self.received:,}; dropped {self.dropped:,}; "
            f"lost {self.lost:,}; copied {self.copied:,}; pickled {self.pickled:,}",
        ]
        lines += [f"lost node {node}" for node in self.lost_nodes]
        if self.processes:
            lines += _table([_HEADINGS, *map(_cells, self.processes)])
        return "\n".join(lines)


_HEADINGS = ("process", "pid", "node", "sent", "received", "held", "bytes", "oldest", "blocked")


def _cells(row: ProcessStats) -> Sequence[str]:
    counts = (f"{count:,}" for count in (row.sent, row.received, row.held))
    times = (f"{seconds:.1f} s" for seconds in (row.held_seconds, row.blocked_seconds))
    return row.name, str(row.pid), row.node_id[:8], *counts, format_size(row.held_bytes), *times


def _table(rows: list[Sequence[str]]) -> list[str]:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in rows]


# The fields of `ProcessStats` that an arena counts, by process id.
Rows = dict[int, dict[str, Any]]


@dataclass(frozen=True)
class NodeStats:
    """One node's share of the figures."""

    totals: defaultdict[str, Any] = field(default_factory=lambda: defaultdict(int))
    processes: tuple[ProcessStats, ...] = ()
    lost_nodes: tuple[str, ...] = ()

    @classmethod
    def of(cls, node: str, totals: dict[str, Any], rows: Rows) -> "NodeStats":
        """From a keeper's count of its arenas, leaving out the keeper itself."""
        # Only the row counts a wait that a move cut short, so it may be more than the total.
        own = rows.pop(os.getpid())["blocked_seconds"]
        totals["blocked_seconds"] = max(totals["blocked_seconds"] - own, 0.0)
        processes = (ProcessStats(node, pid, _process_name(pid), **r) for pid, r in rows.items())
        return cls(defaultdict(int, totals), tuple(processes))


def _process_name(pid: int) -> str:
    with contextlib.suppress(psutil.Error, IndexError):
        return os.path.basename(psutil.Process(pid).cmdline()[0]).strip()[:40]
    return "?"


def add_up(capacity: int, max_capacity: int, shares: Iterable[NodeStats]) -> Stats:
    totals: defaultdict[str, Any] = defaultdict(int, processes=(), lost_nodes=())
    for share in shares:
        totals["processes"] += share.processes
        totals["lost_nodes"] += share.lost_nodes
        for name, amount in share.totals.items():
            totals[name] += amount
    return Stats(capacity, max_capacity=max_capacity, **totals)
