"""Holding back a runner's or a learner's metrics until the iteration ends.

After every round and every update, RLlib reduces each metric to a new object, and merges that into
the algorithm's logger. For a small model this costs as much as the gradients do. The means and sums
come out the same if their values are kept as plain numbers and merged once.
"""

import contextlib
import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from ray.rllib.utils.metrics import stats as kinds

from obswire.rllib._shadow import shadowing

Path = tuple[str, ...]


@contextlib.contextmanager
def holding_metrics(logger: Any, report: Callable[[dict[str, Any]], None]) -> Iterator[None]:
    """Have `logger.reduce` give only what cannot wait. The rest goes to `report` at the end."""
    held: defaultdict[Path, list[Any]] = defaultdict(list)
    with shadowing(logger, reduce=lambda: _due(logger.stats, (), held)):
        yield
    rest = logger.reduce()
    for path, values in held.items():
        with contextlib.suppress(KeyError):  # A callback has deleted the metric.
            stats = functools.reduce(operator.getitem, path, rest)
            if type(stats) is kinds.MeanStats:
                stats.values = values
            else:
                stats._value = np.mean([value for value in values if value == value] or np.nan)
    report(rest)


def _due(tree: dict[str, Any], path: Path, held: dict[Path, list[Any]]) -> dict[str, Any]:
    """Reduce the metrics of `tree` that cannot wait, and move the others' values to `held`."""
    due = {}
    for key, stats in tree.items():
        kind = type(stats)
        if kind is dict:
            if inner := _due(stats, (*path, key), held):
                due[key] = inner
        elif kind is kinds.EmaStats and stats.is_leaf:
            held[*path, key].append(stats.peek())
        elif kind is kinds.MeanStats and stats._window == 1 and stats.is_leaf:
            if stats.values:
                held[*path, key].append(_number(stats.values.pop()))
        elif not _can_stay(stats):
            due[key] = stats.reduce(compile=False)
    return due


def _can_stay(stats: Any) -> bool:
    """Whether the result is the same if `stats` is not reduced now."""
    kind = type(stats)
    if kind is kinds.LifetimeSumStats:  # RLlib's loop reads these after each step.
        return bool(stats.peek() == 0)
    if kind in (kinds.SumStats, kinds.MinStats, kinds.MaxStats, kinds.MeanStats):
        return not stats.values or (kind is kinds.SumStats and stats._window is None)
    return False


def _number(value: Any) -> Any:
    """The mean of one logged value, which is nearly always a number or a tensor with just one."""
    if hasattr(value, "detach"):
        return value.item() if value.numel() == 1 else value.float().nanmean().item()
    return value if np.isscalar(value) else np.nanmean(value)
