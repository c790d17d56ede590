"""Where the time of a vector environment has gone, and what to try."""

from dataclasses import dataclass

from obswire.envs._failures import named

_WORTHWHILE = 1.1  # the least speed-up that makes workers worth their start and their memory
_UNEVEN = 1.5  # times the mean, from which one worker holds up the others
_FAR_STEP = 0.005  # a worker's seconds in a step, from which a round trip costs little
_MINOR = 0.2  # the share of a program's time, under which the environments hardly matter


@dataclass(frozen=True)
class WorkerStats:
    """One worker, with those that it has replaced."""

    __module__ = "obswire.envs"

    envs: range
    node_id: str
    env_seconds: float
    share: float  # of all workers' `env_seconds`


@dataclass(frozen=True)
class EnvStats:
    """The figures since the environments were ready. Printed, it says what to try.

    Example:
        >>> print(envs.stats())
    """

    __module__ = "obswire.envs"

    steps: int  # of single environments
    seconds: float
    env_seconds: float  # spent in the environments' methods, summed over workers
    caller_seconds: float  # spent in this object's methods
    restarts: int
    workers: tuple[WorkerStats, ...]

    def __str__(self) -> str:
        lines = [
            f"{self.steps:,} steps in {self.seconds:.3g} s, with {self.restarts} restarts. The "
            f"environments took {self.env_seconds:.3g} s, and the caller {self.caller_seconds:.3g} "
            "s to have them do it.",
            *self._advice(),
        ]
        lines += [
            f"  {named(each.envs)} on node {each.node_id[:8]}: {each.env_seconds:.3g} s, "
            f"{each.share:.0%}"
            for each in self.workers
        ]
        return "\n".join(lines)

    def _advice(self) -> list[str]:
        if not (self.steps and self.env_seconds and self.caller_seconds):
            return ["There are no steps to judge by."]
        speed = self.env_seconds / self.caller_seconds
        busiest = max(self.workers, key=lambda worker: worker.share)
        if speed < _WORTHWHILE:
            advice = [
                "Stepping in one process would be about as fast, or faster: keep `SyncVectorEnv`. "
                "Workers pay with more environments, slower ones, or more CPUs."
            ]
        else:
            advice = [f"That is about {speed:.1f} times as fast as stepping in one process."]
            if self.caller_seconds < _MINOR * self.seconds:
                advice.append("Most of the time goes to the rest of the program, so look there.")
            elif len(busiest.envs) > 1 and self._seconds_for_a_step(busiest) > _FAR_STEP:
                advice.append(
                    "Steps are slow enough to pay for other nodes. If the cluster has CPUs to "
                    "spare, try a larger `num_workers`."
                )
        if busiest.share * len(self.workers) > _UNEVEN:
            advice.append(
                f"The worker for {named(busiest.envs)} does the most. Mix slow environments with "
                "quick ones in `env_fns`, or try `RayEnvPool`."
            )
        return advice

    def _seconds_for_a_step(self, worker: WorkerStats) -> float:
        return worker.env_seconds * self.workers[-1].envs.stop / self.steps
