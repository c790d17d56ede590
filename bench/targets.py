"""The lesser targets, each a ratio of two figures of one run. comparisons.py has the main ones."""

from dataclasses import dataclass

from results import OBSWIRE, is_rival

STACKED = f"{OBSWIRE}, stacked(256)"
# The most that a step may cost in each form, as a multiple of the same step as a dict.
_CLASSES = {
    "namedtuple": 2,
    "OrderedDict": 2,
    "with an enum": 2,
    "dataclass": 3,
    "with a tensor": 4,
    "with a set": 5,
}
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

    def over(what, case, rivals, goal, figure="seconds", ours=OBSWIRE):
        """Against the fastest of some peers."""
        figures = results.figures(case, figure)
        counts = _RIVALS.get(rivals, lambda peer: peer == rivals)
        best = min(filter(counts, figures), key=figures.get, default=rivals)
        against = best if best == rivals else f"{rivals} (best: {best})"
        return Target(what, against, goal, _ratio(figures.get(best), figures.get(ours)))

    def scaling(what, case, against, other_case, goal, work=1):
        """Against obswire itself, on a case that is `work` times smaller."""
        here, there = (results.figures(each).get(OBSWIRE) for each in (case, other_case))
        return Target(what, against, goal, _ratio(there and there * work, here))

    for case in results.cases("rllib"):
        if "small" in case:
            yield over(f"RLlib's {case.partition('/')[2]}", case, "RLlib", 2)
    for rivals, goal in {"all of Ray": 300, "iceoryx2": 5}.items():
        yield over("steps by `stacked(256)`", "one_byte/step", rivals, goal, ours=STACKED)
    yield over("step, CPU time", "one_byte/step", "iceoryx2", 1, "cpu_seconds")
    for message in ("step", "frame", "rollout", "bulk"):
        yield over(f"{message}, every byte read", f"every_byte/{message}", "every peer", 1)
    yield over("round trip, p50", "round_trip/step", "all of Ray", 100, "p50")
    yield over("round trip, p50", "round_trip/step", "iceoryx2", 1, "p50")
    yield over("making a channel", "create/first use", "an actor", 10)
    for form, cost in _CLASSES.items():
        yield scaling(f"a step, {form}", f"classes/{form}", "a dict", "classes/dict", 1 / cost)
    yield over("`receive_stacked` of steps", "stacked/step", "numpy loop", 4)
    yield over("`receive_stacked` of frames", "stacked/frame", "bare copies", 1 / 1.2)
    yield over("`to_torch`", "to_torch/step", "torch.from_numpy", 0.5)
    yield scaling("`reserve()` of 50 MB", "reserve/50MB", "1 kB", "reserve/1kB", 0.7)
    for table, where, atari in (("remote", "from another node", 2), ("link", "at 1 Gbit/s", 5)):
        for stream, goal in {"step": 30, "rollout": 0.95, "atari": atari}.items():
            yield over(f"{stream} {where}", f"{table}/{stream}", "actor calls", goal)
    calls, far_groups = results.figures("link/step"), results.figures("link/stacked")
    ratio = _ratio(calls.get("actor calls"), far_groups.get(OBSWIRE))
    yield Target("far `receive_stacked` at 1 Gbit/s", "actor calls", 30, ratio)
    yield over("encode and decode a step", "codec/step", "every peer", 10)
    for message in ("rollout", "bulk"):
        yield over(f"encode {message}", f"encode/{message}", "pyarrow IPC", 1)
    for plan in ("first time", "cached"):
        many, few = f"leaves/10,000, {plan}", f"leaves/1,000, {plan}"
        yield scaling(f"a leaf among 10,000, {plan}", many, "one among 1,000", few, 0.7, work=10)
    for item in ("bytes", "array"):
        yield over(f"`Queue`, 1 kB {item}", f"queue/{item}", "ray.util.queue", 50)
    for case in results.cases("replay"):
        yield over(f"`ReplayBuffer`, {case.partition('/')[2]}", case, "cpprb", 1)
    for case in results.cases("prioritized"):
        goal = 1.5 if "vector" in case else 1
        yield over(f"prioritized draw and update, {case.partition('/')[2]}", case, "cpprb", goal)
    # This goal is the ratio of the two sizes' logarithms.
    many, few = "replay_size/2,000,000", "replay_size/200,000"
    yield scaling("a prioritized draw among 2,000,000", many, "among 200,000", few, 0.84)


def _ratio(theirs, ours):
    return theirs / ours if theirs and ours else None
