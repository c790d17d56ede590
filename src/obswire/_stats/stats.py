"""What a channel has carried, and who is holding what."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import psutil

from obswire._shm.address import Settings
from obswire._stats import report, verdict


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
    starved_seconds: float = 0.0  # spent waiting for a message
    version: int = 0  # the newest that it has read of a `Latest`
    lag: int = 0  # the newest version, less that one


@dataclass(frozen=True)
class Stats:
    """A channel's figures over all nodes. `sent == received + dropped + lost + queued`.

    For a `Latest`, `sent` counts versions and `received` counts reads, so that sum does not hold.

    Example:
        >>> print(channel.stats())  # rates, a verdict, and a row for each process
    """

    __module__ = "obswire"

    capacity: int  # the bytes that it takes on its own node now
    sent: int = 0
    received: int = 0  # taken by a receiver, whatever has become of that since
    dropped: int = 0  # to make room, with on_full="drop_oldest"
    lost: int = 0  # on their way: with a node or its keeper, or to a kill in mid-handover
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

    starved_seconds: float = field(default=0.0, compare=False)  # summed over receivers
    seconds: float = field(default=0.0, compare=False)  # since it was created
    # For how long messages have now been queued without any being received.
    stalled_seconds: float = field(default=0.0, compare=False)
    queued_elsewhere: int = 0  # the part of `queued` that is still on its way from other nodes
    kind: str = "channel"  # or "latest", "service" or "queue"
    # A service's. Its times are summed over calls.
    groups: int = 0
    passed_over: int = 0  # how often a call was left out of a group that it did not stack with
    queued_seconds: float = 0.0
    served_seconds: float = 0.0
    elsewhere_seconds: float = 0.0  # from call to reply, for the calls from other nodes

    @property
    def mean_group_size(self) -> float:
        """The calls that a service's servers have taken at a time; 0 before the first."""
        return self.received / self.groups if self.groups else 0.0

    @property
    def bottleneck(self) -> verdict.Side | None:
        """The side that the others have waited for, for much of the time since its creation."""
        found = verdict.of(self)
        return None if found is None else found.bottleneck

    def __str__(self) -> str:
        return "\n".join(report.lines(self))


# The fields of `ProcessStats` that an arena counts, by process id.
Rows = dict[int, dict[str, Any]]


@dataclass(frozen=True)
class NodeStats:
    """One node's share of the figures."""

    totals: defaultdict[str, Any] = field(default_factory=lambda: defaultdict(int))
    processes: tuple[ProcessStats, ...] = ()
    lost_nodes: tuple[str, ...] = ()

    @classmethod
    def of(cls, node: str, totals: dict[str, Any], rows: Rows, is_latest: bool) -> "NodeStats":
        """From a keeper's count of its arenas, leaving out the keeper itself."""
        own = rows.pop(os.getpid())
        # A keeper waits for room on behalf of senders who are counted where they wait themselves.
        # It waits for a channel's messages only as a proxy, so that time is a receiver's.
        waits = ["blocked_seconds", "starved_seconds"] if is_latest else ["blocked_seconds"]
        for name in waits:
            totals[name] = max(totals[name] - own[name], sum(row[name] for row in rows.values()))
        processes = (ProcessStats(node, pid, _process_name(pid), **r) for pid, r in rows.items())
        return cls(defaultdict(int, totals), tuple(processes))


def _process_name(pid: int) -> str:
    with contextlib.suppress(psutil.Error, IndexError):
        return os.path.basename(psutil.Process(pid).cmdline()[0]).strip()[:40]
    return "?"


def add_up(settings: Settings, capacity: int, seconds: float, shares: Iterable[NodeStats]) -> Stats:
    totals: defaultdict[str, Any] = defaultdict(int, processes=(), lost_nodes=())
    for share in shares:
        totals["processes"] += share.processes
        totals["lost_nodes"] += share.lost_nodes
        for name, amount in share.totals.items():
            totals[name] += amount
    newest = totals.pop("version", 0)
    totals["processes"] = tuple(
        replace(row, lag=max(newest - row.version, 0)) if row.version else row
        for row in totals["processes"]
    )
    kind = settings.pattern.value
    return Stats(capacity, max_capacity=settings.capacity, seconds=seconds, kind=kind, **totals)
