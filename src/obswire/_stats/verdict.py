"""Which side holds a program up, and what to try: pure functions of its `Stats`."""

from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    from obswire._stats.stats import Stats

Side = Literal["senders", "receivers", "link"]

_LEAST_SECONDS = 0.5  # any less says more about starting up than about the program
_MUCH = 0.5  # of a side's time
_FEW = 32  # messages, which even a balanced program has queued at times
_STALL = 2.0  # seconds without receiving, at least
_USUAL_GAPS = 4  # and that many times the mean time between two messages


class Verdict(NamedTuple):
    """The slow side, how that shows, and what to try."""

    bottleneck: Side
    symptom: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.symptom}: {self.remedy}."


def of(stats: "Stats") -> Verdict | None:
    """None unless one side waits for much of its time. Nobody has to wait for a `Latest`."""
    if stats.kind == "latest" or not stats.sent or stats.seconds < _LEAST_SECONDS:
        return None
    found = _of_service(stats) if stats.kind == "service" else _of_channel(stats)
    has_waited = stats.blocked_seconds + stats.queued_seconds >= _STALL / 2
    return (_of_stall(stats) or found) if found or has_waited else None


def _of_stall(stats: "Stats") -> Verdict | None:
    """Receivers that have stopped are not slow, whatever the shares of the whole time say."""
    stalled = stats.stalled_seconds
    usual_gap = (stats.seconds - stalled) / stats.received if stats.received else 0.0
    if stalled < max(_STALL, _USUAL_GAPS * usual_gap):
        return None
    verb, who, what = (
        ("served", "server", "calls")
        if stats.kind == "service"
        else ("received", "receiver", "messages")
    )
    return Verdict(
        "receivers",
        f"Nobody has {verb} for {stalled:,.0f} s, though {stats.queued:,} {what} are queued",
        f"see whether the {who} has raised, ended, got stuck or yet to start",
    )


def starved_share(stats: "Stats") -> float:
    """The part of its time that the average receiver has waited for a message."""
    waits = [row.starved_seconds for row in stats.processes if row.received]
    return _share(stats, waits or [stats.starved_seconds])


def blocked_share(stats: "Stats") -> float:
    """The part of its time that the average sender has waited for room."""
    waits = [row.blocked_seconds for row in stats.processes if row.sent or row.blocked_seconds]
    return _share(stats, waits or [stats.blocked_seconds])


def _share(stats: "Stats", waits: list[float]) -> float:
    return min(sum(waits) / len(waits) / stats.seconds, 1.0) if stats.seconds else 0.0


def _of_channel(stats: "Stats") -> Verdict | None:
    starved, blocked = starved_share(stats), blocked_share(stats)
    # A large channel blocks nobody until it is full, and one that drops never does.
    is_behind = stats.queued + stats.dropped >= max(_FEW, stats.sent / 4)
    is_jammed = stats.queued >= _FEW**2 and stats.blocked_seconds >= 1
    is_backed_up = blocked >= _MUCH or is_behind or is_jammed
    backlog = f"{stats.queued:,} messages are queued"
    backlog += f" and {stats.dropped:,} were dropped" if stats.dropped else ""
    # Slow receivers fill the other nodes too, but then they have a queue of their own. If both
    # sides wait for most of the time, it can only be for what lies between them.
    is_elsewhere = stats.queued_elsewhere > (0 if blocked >= _MUCH else 0.95 * stats.queued)
    if starved >= _MUCH and is_backed_up and is_elsewhere:
        symptom = f"receivers wait {starved:.0%} of their time while {backlog} on other nodes"
        return Verdict("link", f"The link between nodes is slow, since {symptom}", _LINK_REMEDY)
    if is_backed_up and (starved < _MUCH or stats.queued >= _FEW):
        symptom = f"senders wait {blocked:.0%} of their time"
        symptom = f"{backlog}, and {symptom}" if stats.queued or stats.dropped else symptom
        remedy = "try a faster learner, more receivers, or `stacked()` to take many at once"
        return Verdict(
            "receivers", f"The receivers are slow, since {symptom}", _advice(stats, remedy)
        )
    if starved >= _MUCH and blocked < _MUCH:
        symptom = f"The senders are slow, since receivers wait {starved:.0%} of their time"
        return Verdict("senders", symptom, _advice(stats, _SENDERS_REMEDY))
    return None


def _of_service(stats: "Stats") -> Verdict | None:
    starved, callers = starved_share(stats), max(sum(row.sent > 0 for row in stats.processes), 1)
    here = stats.queued_seconds + stats.served_seconds
    waiting = _share(stats, [here / callers])
    travelling = _share(stats, [(stats.elsewhere_seconds - here) / callers])
    if starved >= _MUCH and travelling >= _MUCH:
        symptom = f"callers wait {travelling:.0%} of their time for calls that are on their way"
        return Verdict("link", f"The link between nodes is slow, since {symptom}", _LINK_REMEDY)
    if starved >= _MUCH:
        symptom = f"The callers are slow, since servers wait {starved:.0%} of their time"
        return Verdict("senders", symptom, _advice(stats, _SENDERS_REMEDY))
    if waiting >= _MUCH:
        symptom = f"The servers are slow, since callers wait {waiting:.0%} of their time"
        remedy = "try a faster model, larger groups or more servers"
        return Verdict("receivers", symptom, _advice(stats, remedy))
    return None


_SENDERS_REMEDY = "try more actors, or a faster environment"
_LINK_REMEDY = "try smaller messages, `compress=True`, or `near=` to bring both sides together"


def _advice(stats: "Stats", otherwise: str) -> str:
    """A waste that the figures show comes before general advice."""
    if stats.passed_over > stats.received:
        return (
            f"groups stay at {stats.mean_group_size:.1f} calls because requests differ in shape, "
            "so name the keys that differ in `requests(ragged=...)` or `optional=`"
        )
    if stats.pickled > stats.sent / 2:
        return (
            f"{stats.pickled / stats.sent:.0%} of the messages have a key that is pickled, so send "
            f"arrays, numbers and plain containers there; then {otherwise}"
        )
    return otherwise
