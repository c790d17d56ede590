"""What obswire sets out to reach. Each target is a ratio of two figures from one run."""

from dataclasses import dataclass

from results import OBSWIRE, is_rival

_OUTSIDE_RAY = ("iceoryx2", "faster-fifo")
_RIVALS = {
    "every peer": is_rival,
    "all of Ray": lambda peer: is_rival(peer) and peer not in _OUTSIDE_RAY,
}


@dataclass(frozen=True)
class Target:
    """obswire's speed as a multiple of another speed, or None if the run lacks either."""

    what: str
    against: str
    goal: float
    ratio: float | None


def targets(results):
    """Every target, with what `results` show for it."""

    def over(what, case, rivals, goal, figure="seconds"):
        """Against the fastest of some peers."""
        figures = results.figures(case, figure)
        counts = _RIVALS.get(rivals, lambda peer: peer == rivals)
        best = min(filter(counts, figures), key=figures.get, default=rivals)
        against = best if best == rivals else f"{rivals} (best: {best})"
        return Target(what, against, goal, _ratio(figures.get(best), figures.get(OBSWIRE)))

    def scaling(what, case, against, other_case, goal, work=1):
        """Against obswire itself, on a case that is `work` times smaller."""
        here, there = (results.figures(each).get(OBSWIRE) for each in (case, other_case))
        return Target(what, against, goal, _ratio(there and there * work, here))

    for rivals, goals in {
        "all of Ray": {"step": 100, "frame": 30, "rollout": 4, "bulk": 1.5},
        "actor calls": {"step": 100, "frame": 100, "rollout": 5},
        "iceoryx2": {"step": 2, "frame": 1.3, "rollout": 1, "bulk": 1.5},
    }.items():
        for message, goal in goals.items():
            yield over(f"{message}, one byte read", f"one_byte/{message}", rivals, goal)
    for message in ("step", "frame", "rollout", "bulk"):
        yield over(f"{message}, every byte read", f"every_byte/{message}", "every peer", 1)
    yield over("round trip, p50", "round_trip/step", "all of Ray", 100, "p50")
    yield over("round trip, p50", "round_trip/step", "iceoryx2", 1, "p50")
    yield scaling("16 senders", "senders/16", "one sender", "senders/1", 0.5)
    yield scaling("`reserve()` of 50 MB", "reserve/50MB", "1 kB", "reserve/1kB", 0.7)
    yield over("step from another node", "remote/step", "actor calls", 20)
    yield over("rollout from another node", "remote/rollout", "actor calls", 0.9)
    yield over("encode and decode a step", "codec/step", "every peer", 10)
    for plan in ("first time", "cached"):
        many, few = f"leaves/10,000, {plan}", f"leaves/1,000, {plan}"
        yield scaling(f"a leaf among 10,000, {plan}", many, "one among 1,000", few, 0.7, work=10)
    for item in ("bytes", "array"):
        yield over(f"`Queue`, 1 kB {item}", f"queue/{item}", "ray.util.queue", 50)
    for case in results.cases("replay"):
        yield over(f"`ReplayBuffer`, {case.partition('/')[2]}", case, "cpprb", 1)


def _ratio(theirs, ours):
    return theirs / ours if theirs and ours else None
