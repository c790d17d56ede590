"""Training stock RLlib and the accelerated form so that they draw the same steps."""

import numpy as np
import torch
import tree
from support import RAY_VERSION

from obswire.rllib import accelerate

# The accelerated form runs no learner connector, so it has no metrics of one.
_ABSENT = ("learner_connector",)
# Times differ, and a buffer that is told what to choose never has to draw again.
_NOT_COMPARED = ("timer", "_time", "'time_", "sample'", "throughput", "duration", "resamples")
_SECTIONS = ("env_runners", "learners", "replay_buffer", "evaluation", "timers", "fault_tolerance")


def log_more(config):
    """Add callbacks that log a metric of each kind."""

    def on_step(*, episode, metrics_logger, **_):
        metrics_logger.log_value("smoothed", episode.t)
        metrics_logger.log_value("last", episode.t, window=1)
        metrics_logger.log_value(("deep", "windowed"), episode.t, window=3)
        for kind in ("sum", "lifetime_sum", "min", "max", "mean"):
            metrics_logger.log_value(f"t_{kind}", episode.t, reduce=kind)
        metrics_logger.log_value("percentiles", episode.t, reduce="percentiles", window=5)
        metrics_logger.log_value("sum_of_two", episode.t, reduce="sum", window=2)
        metrics_logger.log_value("tensor", torch.tensor(episode.t / 3), window=1)
        metrics_logger.log_value("array", np.array([episode.t, 1.0]), window=1)
        metrics_logger.log_value("often_nan", episode.t if episode.t % 2 else np.nan, window=1)
        metrics_logger.log_value("zero", 0, reduce="lifetime_sum")
        if config.num_env_runners < 2:  # RLlib cannot merge the items of two runners.
            metrics_logger.log_value("level", 7 + episode.t, reduce="item")

    def on_end(*, episode, metrics_logger, **_):
        metrics_logger.log_value("lengths", episode.t, reduce="item_series")
        for kind in ("ema", "sum", "min", "mean"):
            metrics_logger.log_value(f"rare_{kind}", episode.t, reduce=kind)

    return config.callbacks(on_episode_step=on_step, on_episode_end=on_end)


def train_in_step(build, config, *, iterations):
    """Stock RLlib and the accelerated form, each with its results.

    Only their random choices differ. So ours runs first, and RLlib's buffer is then made to choose
    the same steps. It still makes the batches, the weights and the metrics itself.
    """
    ours, chosen = build(accelerate(config)), []
    draw = ours.local_replay_buffer.draw

    def draw_and_note(config):
        columns, ids = draw(config)
        chosen.extend(ids.tolist())
        return columns, ids

    ours.local_replay_buffer.draw, ours.chosen = draw_and_note, chosen
    our_results = [ours.train() for _ in range(iterations)]

    stock = following(build(config), chosen)
    return (stock, [stock.train() for _ in range(iterations)]), (ours, our_results)


def following(algo, chosen):
    """Make RLlib's buffer in `algo` choose these steps."""
    if hasattr(buffer := algo.local_replay_buffer, "_sum_segment"):
        _follow(buffer._sum_segment, "find_prefixsum_idx", chosen)
    else:
        buffer.rng = type("Choices", (), {})()
        _follow(buffer.rng, "integers", chosen)
    return algo


def _follow(target, method, chosen):
    """Until RLlib's buffer is full, it numbers steps in their order of arrival, as ours does."""
    choices = iter(chosen)
    setattr(target, method, lambda _: next(choices))


def assert_same_results(our_results, stock_results):
    """Fail unless the results have the same metrics, with the same values unless they are times."""
    for ours, stock in zip(our_results, stock_results, strict=True):
        ours, stock = _metrics(ours), _metrics(stock)
        assert ours.keys() == stock.keys()
        for key, value in stock.items():
            if value is None:
                assert ours[key] is None, key
            elif not any(word in key for word in _NOT_COMPARED) or _is_count(key):
                np.testing.assert_allclose(ours[key], value, rtol=1e-6, err_msg=key)


def _is_count(key):
    return "per_sample'" in key


def _metrics(result):
    sections = {name: result[name] for name in _SECTIONS if name in result}
    named = {str(path): value for path, value in tree.flatten_with_path(sections)}
    if RAY_VERSION < (2, 60):  # Its buffers swap these two counts, and ours does not.
        for steps in [key for key in named if "num_module_steps_added" in key]:
            episodes = steps.replace("steps", "episodes")
            named[episodes], named[steps] = sorted((named[episodes], named[steps]))
    return {key: value for key, value in named.items() if not any(w in key for w in _ABSENT)}
