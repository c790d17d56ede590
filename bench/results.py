"""The JSON that pytest-benchmark wrote, as figures by case and peer."""

import json
from dataclasses import dataclass
from pathlib import Path

OBSWIRE = "obswire"
# These do only a part of the job, and show what that part must cost.
YARDSTICKS = ("memcpy", "bare copies", "time.sleep", "torch.from_numpy", "an actor")


@dataclass(frozen=True)
class Result:
    """One peer on one case. Times are in seconds an operation, and less is always better."""

    case: str
    peer: str
    seconds: float
    cpu_seconds: float | None = None
    depth: int | None = None
    p50: float | None = None
    p99: float | None = None
    peak_bytes: int | None = None


def is_rival(peer):
    """Whether a row is another way to do the job, rather than obswire or a yardstick."""
    return not peer.startswith(OBSWIRE) and peer not in YARDSTICKS


class Results:
    """A run. Of the depths at which a peer was tried, only its fastest counts."""

    def __init__(self, *paths):
        runs = [json.loads(Path(path).read_text(encoding="utf-8")) for path in paths]
        self.machine = runs[0]["machine_info"]
        self.machine["quick"] = any(run["machine_info"]["quick"] for run in runs)
        self.date = runs[0]["datetime"][:10]
        self._cases = {}
        for benchmark in (each for run in runs for each in run["benchmarks"]):
            info = dict(benchmark["extra_info"])
            result = Result(seconds=benchmark["stats"]["median"] / info.pop("operations"), **info)
            self._keep(result.peer, result)

    def _keep(self, peer, result):
        peers = self._cases.setdefault(result.case, {})
        peers[peer] = min(result, peers.get(peer, result), key=lambda each: each.seconds)

    def cases(self, table):
        """The cases that were run for a table, in the order of the run."""
        return [case for case in self._cases if case.startswith(f"{table}/")]

    def figures(self, case, figure="seconds"):
        """One figure of a case, by peer."""
        figures = {peer: getattr(each, figure) for peer, each in self._cases.get(case, {}).items()}
        return {peer: value for peer, value in figures.items() if value is not None}
