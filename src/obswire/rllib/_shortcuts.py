"""Cheaper forms of the housekeeping that RLlib does around each step and each update.

Each gives the same numbers as RLlib's own, bit for bit. They are in place only during a training
iteration, and never replace a method that a user's class overrides.
"""

import contextlib
from collections.abc import Iterator
from types import MethodType
from typing import Any

import numpy as np
import torch
from ray.rllib.algorithms.dqn import dqn_learner
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.learner.torch.torch_learner import TorchLearner
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.utils import metrics as names

from obswire.rllib import _metrics
from obswire.rllib._patching import inherits, patched
from obswire.rllib._verification import Part, Parts

Place = tuple[Any, str]  # A torch module, and the name of one of its tensors.


@contextlib.contextmanager
def for_runner(runner: Any, verified: Parts) -> Iterator[None]:
    """Speed up an environment runner."""
    with contextlib.ExitStack() as stack, _for_module(runner.module, verified):
        if Part.METRICS in verified:
            stack.enter_context(_metrics.quick_logging(runner.metrics))
            if Part.RUNNERS in verified and inherits(runner, SingleAgentEnvRunner, "get_metrics"):
                stack.enter_context(_metrics.reducing_to_numbers(runner.metrics))
        yield


@contextlib.contextmanager
def for_learner(learner: Any, verified: Parts) -> Iterator[None]:
    """Speed up a learner in this process."""
    module = learner.module[DEFAULT_MODULE_ID]
    with contextlib.ExitStack() as stack, _for_module(module, verified):
        if Part.METRICS in verified:
            stack.enter_context(_metrics.quick_logging(learner.metrics))
            if inherits(learner, TorchLearner, "update"):
                stack.enter_context(_metrics.reducing_to_numbers(learner.metrics))
        if Part.GRADIENTS in verified:
            stack.enter_context(_quick_gradient_check(learner))
        if Part.TARGETS in verified:
            stack.enter_context(_quick_target_update(learner, module))
        yield


@contextlib.contextmanager
def _for_module(module: Any, verified: Parts) -> Iterator[None]:
    """The patches are bound methods, so that a deep copy of the module gets its own."""
    with contextlib.ExitStack() as stack:
        if Part.MODES in verified and inherits(module, torch.nn.Module, "train"):
            stack.enter_context(patched(module, train=MethodType(train, module)))
        if Part.WEIGHTS in verified:
            stack.enter_context(_quick_weights(module))
        yield


def train(module: Any, mode: bool = True) -> Any:
    """torch's `Module.train`, without its slow `__setattr__`. RLlib calls it around each pass."""
    vars(module)["training"] = mode
    for child in module._modules.values():
        if child is None:
            continue
        kind, plain = type(child), torch.nn.Module
        is_plain = kind.train is plain.train and kind.__setattr__ is plain.__setattr__
        if is_plain and "train" not in vars(child):
            train(child, mode)
        else:
            child.train(mode)
    return module


def _quick_weights(module: Any) -> contextlib.AbstractContextManager[None]:
    """Copy weights from and to tensors that are found once, and not by a walk of the module."""
    if not inherits(module, TorchRLModule, "get_state", "set_state"):
        return contextlib.nullcontext()
    places = _places(module, module.get_state(inference_only=True))
    if places is None:
        return contextlib.nullcontext()

    def get_state(self: Any, *arguments: Any, inference_only: bool = False, **options: Any) -> Any:
        if self is module and inference_only:
            return {key: getattr(*place).numpy(force=True) for key, place in places.items()}
        return TorchRLModule.get_state(self, *arguments, inference_only=inference_only, **options)

    def set_state(self: Any, state: Any) -> None:
        if self is module and state.keys() == places.keys():
            for key, place in places.items():
                _load(getattr(*place).detach(), state[key])
        else:
            TorchRLModule.set_state(self, state)

    return patched(
        module, get_state=MethodType(get_state, module), set_state=MethodType(set_state, module)
    )


def _load(tensor: Any, source: Any) -> None:
    """Copy into a tensor. The source may be a read-only array, about which torch would warn."""
    if not isinstance(source, np.ndarray):
        tensor.copy_(torch.as_tensor(source))
    elif tensor.is_cpu and tensor.dtype != torch.bfloat16:
        np.copyto(tensor.numpy(), source, casting="unsafe")
    else:
        tensor.copy_(torch.tensor(source))


def _places(module: Any, state: dict[str, Any]) -> dict[str, Place] | None:
    """The submodule and the attribute behind each key, or None unless all are plain tensors."""
    tensors = dict(module.named_parameters()) | dict(module.named_buffers())
    if not all(key in tensors and tensors[key].dtype != torch.float64 for key in state):
        return None
    splits = {key: key.rpartition(".") for key in state}
    return {key: (module.get_submodule(owner), name) for key, (owner, _, name) in splits.items()}


def _quick_gradient_check(learner: Any) -> contextlib.AbstractContextManager[None]:
    """Look for NaN and infinity with one sum, where RLlib tests every element twice."""
    if not inherits(learner, TorchLearner, "apply_gradients"):
        return contextlib.nullcontext()
    apply_gradients = learner.apply_gradients
    parameters = list(learner._params.values())

    def check_and_apply(gradients: dict[Any, Any]) -> None:
        distinct = {*gradients.values(), *(parameter.grad for parameter in parameters)} - {None}
        if distinct and torch.stack([gradient.sum() for gradient in distinct]).isfinite().all():
            # With finite gradients, all that this setting does is to turn RLlib's tests off.
            with patched(learner.config, torch_skip_nan_gradients=True):
                apply_gradients(gradients)
        else:
            apply_gradients(gradients)

    return patched(learner, apply_gradients=check_and_apply)


def _quick_target_update(learner: Any, module: Any) -> contextlib.AbstractContextManager[None]:
    """Blend the target networks in place. SAC does so after every update."""
    is_stock = inherits(learner, dqn_learner.DQNLearner, "after_gradient_based_update")
    if not is_stock or len(learner.module) > 1:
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

    return patched(learner, after_gradient_based_update=after_update)
