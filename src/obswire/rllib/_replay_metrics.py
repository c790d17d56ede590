"""The metrics that RLlib's buffers report, from counts that are logged once an iteration."""

from collections import Counter, defaultdict, deque
from statistics import fmean
from typing import Any

from ray.rllib.core import DEFAULT_AGENT_ID, DEFAULT_MODULE_ID
from ray.rllib.utils.metrics.metrics_logger import MetricsLogger

# RLlib repeats most metrics for the agent and for the module, under a name with that word in it.
_COPIES = {
    "num_episodes_added": "num_{}_episodes_added",
    "num_episodes_evicted": "num_{}_episodes_evicted",
    "num_env_steps_added": "num_{}_steps_added",
    "num_env_steps_evicted": "num_{}_steps_evicted",
    "num_env_steps_sampled": "num_{}_steps_sampled",
    "num_env_steps_per_sample": "num_{}_steps_per_sample",
    "num_episodes_per_sample": "num_{}_episodes_per_sample",
    "num_resamples": "num_{}_resamples",
    "env_step_utilization": "{}_step_utilization",
    "actual_n_step": "{}_actual_n_step",
}
_WITHOUT_LIFETIME = ("num_episodes_per_sample", "num_resamples")


class ReplayMetrics:
    """Counts what a buffer does. As in RLlib, nothing is reported until there has been a draw."""

    def __init__(self, window: int) -> None:
        self._sums: Counter[str] = Counter()
        self._means: defaultdict[str, list[float]] = defaultdict(list)
        self._sizes_since_draw: deque[tuple[int, int]] = deque(maxlen=window)

    def count_add(self, steps_stored: int, episodes_stored: int, **sums: int) -> None:
        """Count the steps of one round."""
        self._sums.update(sums)
        self._sizes_since_draw.append((steps_stored, episodes_stored))

    def count_draw(
        self, *, rows: int, steps: int, episodes: int, resamples: int, n_step: float
    ) -> None:
        """Count a batch of `rows`, which has so many different `steps` and `episodes`."""
        self._sums.update(
            num_env_steps_sampled=rows,
            num_env_steps_per_sample=steps,
            num_episodes_per_sample=episodes,
            num_resamples=resamples,
        )
        self._means["env_step_utilization"].append(steps / rows)
        self._means["actual_n_step"].append(n_step)
        if self._sizes_since_draw:
            steps_stored, episodes_stored = zip(*self._sizes_since_draw, strict=True)
            self._means["num_env_steps_stored"].append(fmean(steps_stored))
            self._means["num_episodes_stored"].append(fmean(episodes_stored))
            self._sizes_since_draw.clear()

    def reduce(self) -> Any:
        """What was counted since the last report, for `MetricsLogger.aggregate`."""
        if not self._means:
            return {}
        logger = MetricsLogger()
        for name, total in self._sums.items():
            for key, *owner in _keys(name):
                logger.log_value((key, *owner), total, reduce="sum")
                if name not in _WITHOUT_LIFETIME:
                    logger.log_value((f"{key}_lifetime", *owner), total, reduce="lifetime_sum")
        for name, values in self._means.items():
            for path in _keys(name):
                logger.log_value(path, fmean(values), reduce="mean")
        self._sums.clear()
        self._means.clear()
        return logger.reduce()


def _keys(name: str) -> list[tuple[str, ...]]:
    if (copy := _COPIES.get(name)) is None:
        return [(name,)]
    return [
        (name,),
        (copy.format("agent"), DEFAULT_AGENT_ID),
        (copy.format("module"), DEFAULT_MODULE_ID),
    ]
