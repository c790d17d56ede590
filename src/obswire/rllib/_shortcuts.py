"""Cheaper forms of the housekeeping that RLlib does around each step and each update.

Each gives the same numbers as RLlib's own, bit for bit. They are in place only during a training
iteration, and never replace a method that a user's class overrides.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from ray.rllib.algorithms.dqn import dqn_learner
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.utils import metrics as names

from obswire.rllib._held_metrics import holding_metrics
from obswire.rllib._shadow import inherits, shadowing

Report = Callable[[dict[str, Any]], None]
Place = tuple[Any, str]  # A torch module, and the name of one of its tensors.


@contextlib.contextmanager
def for_runner(runner: Any, report: Report) -> Iterator[None]:
    """Speed up an environment runner. `report` gets the metrics that were held back."""
    with (
        holding_metrics(runner.metrics, report),
        _quick_logging(runner.metrics),
        _quick_weights(runner.module),
        _staying_in_mode(runner.module, is_training=False),
    ):
        yield


@contextlib.contextmanager
def for_learner(learner: Any, report: Report) -> Iterator[None]:
    """Speed up a learner in this process. `report` gets the metrics that were held back."""
    module = learner.module[DEFAULT_MODULE_ID]
    with (
        holding_metrics(learner.metrics, report),
        _quick_logging(learner.metrics),
        _quick_weights(module),
        _staying_in_mode(module, is_training=True),
        _quick_gradient_check(learner),
        _quick_target_update(learner, module),
    ):
        yield


def _quick_logging(logger: Any) -> contextlib.AbstractContextManager[None]:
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

    return shadowing(logger, log_value=quick_value, log_time=quick_time)


@contextlib.contextmanager
def _staying_in_mode(module: Any, *, is_training: bool) -> Iterator[None]:
    """Set torch's training mode once, where RLlib sets it on each layer for each forward pass."""
    if not inherits(module, torch.nn.Module, "train"):
        yield
        return
    train, was_training = module.train, module.training
    train(is_training)
    with shadowing(
        module, train=lambda mode=True: module if mode == module.training else train(mode)
    ):
        try:
            yield
        finally:
            train(was_training)


def _quick_weights(module: Any) -> contextlib.AbstractContextManager[None]:
    """Copy weights from and to tensors that are found once, and not by a walk of the module."""
    if not all(inherits(module, TorchRLModule, name) for name in ("get_state", "set_state")):
        return contextlib.nullcontext()
    get_state, set_state = module.get_state, module.set_state
    places = _places(module, get_state(inference_only=True))
    if places is None:
        return contextlib.nullcontext()

    def get_weights(*arguments: Any, inference_only: bool = False, **options: Any) -> Any:
        if not inference_only:
            return get_state(*arguments, **options)
        return {key: getattr(*place).numpy(force=True) for key, place in places.items()}

    def set_weights(state: Any) -> None:
        if state.keys() != places.keys():
            set_state(state)
            return
        for key, place in places.items():
            getattr(*place).detach().copy_(torch.as_tensor(state[key]))

    return shadowing(module, get_state=get_weights, set_state=set_weights)


def _places(module: Any, state: dict[str, Any]) -> dict[str, Place] | None:
    """The submodule and the attribute behind each key, or None unless all are plain tensors."""
    tensors = dict(module.named_parameters()) | dict(module.named_buffers())
    if not all(key in tensors and tensors[key].dtype != torch.float64 for key in state):
        return None
    splits = {key: key.rpartition(".") for key in state}
    return {key: (module.get_submodule(owner), name) for key, (owner, _, name) in splits.items()}


def _quick_gradient_check(learner: Any) -> contextlib.AbstractContextManager[None]:
    """Look for NaN and infinity with one sum, where RLlib tests every element twice."""
    apply_gradients = learner.apply_gradients
    parameters = list(learner._params.values())

    def check_and_apply(gradients: dict[Any, Any]) -> None:
        distinct = {*gradients.values(), *(parameter.grad for parameter in parameters)} - {None}
        if distinct and torch.stack([gradient.sum() for gradient in distinct]).isfinite().all():
            # With finite gradients, all that this setting does is to turn RLlib's tests off.
            with shadowing(learner.config, torch_skip_nan_gradients=True):
                apply_gradients(gradients)
        else:
            apply_gradients(gradients)

    return shadowing(learner, apply_gradients=check_and_apply)


def _quick_target_update(learner: Any, module: Any) -> contextlib.AbstractContextManager[None]:
    """Blend the target networks in place. SAC does so after every update."""
    if not inherits(learner, dqn_learner.DQNLearner, "after_gradient_based_update"):
        return contextlib.nullcontext()
    pairs: list[tuple[Place, Place]] = []
    for main, target in module.get_target_network_pairs():
        sources, targets = (_places(net, target.state_dict()) for net in (main, target))
        if sources is None or targets is None:
            return contextlib.nullcontext()
        pairs += zip(sources.values(), targets.values(), strict=True)
    if not all(getattr(*place).is_floating_point() for _, place in pairs):
        return contextlib.nullcontext()

    def after_update(*, timesteps: dict[str, Any]) -> None:
        super(dqn_learner.DQNLearner, learner).after_gradient_based_update(timesteps=timesteps)
        config = learner.config.get_config_for_module(DEFAULT_MODULE_ID)
        now, last = timesteps[names.NUM_ENV_STEPS_SAMPLED_LIFETIME], learner.last_update_ts_by_mid
        if now - last[DEFAULT_MODULE_ID] < config.target_network_update_freq:
            return
        with torch.no_grad():
            for source, target in pairs:
                getattr(*target).mul_(1 - config.tau).add_(getattr(*source) * config.tau)
        last[DEFAULT_MODULE_ID] = now
        log = learner.metrics.log_value
        log((DEFAULT_MODULE_ID, names.NUM_TARGET_UPDATES), 1, reduce="lifetime_sum")
        log((DEFAULT_MODULE_ID, names.LAST_TARGET_UPDATE_TS), now, reduce="max")

    return shadowing(learner, after_gradient_based_update=after_update)
