"""A cheaper way for the metrics of runners and the learner to reach the algorithm's logger.

After every round and every update, RLlib reduces each metric to a new `Stats` object, and merges
that into the algorithm's logger. For a small model this costs as much as the gradients do. Most of
those objects hold one number, so here the number goes in their place.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from ray.rllib.utils.metrics import stats as kinds

from obswire.rllib._patching import patched

Results = dict[str, Any]
"""Metrics in nested dicts. Each is a `Stats`, or a number for a `Stats` that was given before."""


def quick_logging(logger: Any) -> contextlib.AbstractContextManager[None]:
    """Find a metric that exists by plain indexing, where RLlib flattens its key twice."""
    log_value, log_time = logger.log_value, logger.log_time

    def find(key: Any) -> Any:
        found = logger.stats
        try:
            for part in (key,) if isinstance(key, str) else key:
                found = found[part]
        except (KeyError, TypeError):
            return None
        return found

    def quick_value(key: Any, value: Any, **options: Any) -> None:
        if (stats := find(key)) is None:
            log_value(key, value, **options)
        else:
            stats.push(value)

    def quick_time(key: Any, **options: Any) -> Any:
        return log_time(key, **options) if (stats := find(key)) is None else stats

    return patched(logger, log_value=quick_value, log_time=quick_time)


def reducing_to_numbers(logger: Any) -> contextlib.AbstractContextManager[None]:
    """Have `logger.reduce` give `Results`, which only our `aggregate` can take."""
    stock_reduce = logger.reduce
    given: dict[int, Any] = {}  # By id, since `Stats` cannot be hashed.

    def reduce(compile: bool = False) -> Any:
        return stock_reduce(compile) if compile else _reduce(logger.stats, given)

    return patched(logger, reduce=reduce)


def _reduce(metrics: dict[str, Any], given: dict[int, Any]) -> Results:
    series = (kinds.MeanStats, kinds.SumStats, kinds.MinStats, kinds.MaxStats)
    results = {}
    for key, stats in metrics.items():
        kind = type(stats)
        if kind is dict:
            if inner := _reduce(stats, given):
                results[key] = inner
        elif id(stats) not in given or not stats.is_leaf:
            given[id(stats)] = stats
            results[key] = stats.reduce(compile=False)
        elif kind is kinds.EmaStats or kind is kinds.LifetimeSumStats:
            results[key] = stats.reduce(compile=True)
        elif kind in series and not stats.values:
            pass  # RLlib would merge a NaN, which it then ignores.
        elif kind in series and len(stats.values) == 1 and _is_number(stats.values[0]):
            value = stats.values.pop()
            results[key] = value.item() if isinstance(value, torch.Tensor) else value
        else:
            results[key] = stats.reduce(compile=False)
    return results


def _is_number(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return bool(value.ndim == 0 and value.dtype == torch.float32)
    return isinstance(value, int | float | np.number)


def aggregate(logger: Any, results: Sequence[Results], *, key: str) -> None:
    """`logger.aggregate`, for `Results`."""
    _merge(logger, logger.stats.get(key, {}), results, (key,))


def _merge(logger: Any, own: Any, results: Sequence[Results], path: tuple[str, ...]) -> None:
    by_key: dict[str, list[Any]] = {}
    for result in results:
        for key, value in result.items():
            by_key.setdefault(key, []).append(value)
    for key, values in by_key.items():
        if type(values[0]) is dict:
            _merge(logger, own.get(key, {}), values, (*path, key))
        elif key in own:
            own[key].merge([v if _is_stats(v) else _Number(v) for v in values])
        else:  # A number alone means that a callback has deleted the metric.
            logger.aggregate([{key: v} for v in values if _is_stats(v)], key=path)


def _is_stats(value: Any) -> bool:
    return hasattr(value, "merge")


class _Number:
    """Stands in for a `Stats` of one value. Each kind's `merge` reads one of these attributes."""

    __slots__ = ("_lifetime_sum", "_value", "values")

    def __init__(self, value: Any) -> None:
        self._lifetime_sum = self._value = value
        self.values = (value,)
