"""What `accelerate` covers. Everything else is refused here, by name."""

import hashlib
import inspect
import re
from collections.abc import Iterator
from typing import Any

import ray
from ray.rllib.algorithms import Algorithm, AlgorithmConfig
from ray.rllib.algorithms.dqn import DQN
from ray.rllib.algorithms.dqn.dqn_learner import DQNLearner
from ray.rllib.algorithms.impala import IMPALA
from ray.rllib.algorithms.ppo import PPO
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.learner.torch.torch_learner import TorchLearner
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.utils.metrics.metrics_logger import MetricsLogger
from ray.rllib.utils.replay_buffers import EpisodeReplayBuffer, PrioritizedEpisodeReplayBuffer
from ray.tune.registry import get_trainable_cls

_RLLIB = "2.61"

# The methods whose work this package does in their place, or whose inner order it relies on,
# each with its `fingerprint`. If one changes, compare it with our code before you update its entry.
_HOOKS = {
    (Algorithm, "_create_local_replay_buffer_if_necessary"): "b05c118af594",
    (Algorithm, "_run_one_training_iteration"): "886a4cbb2ab4",
    (Algorithm, "_set_up_metrics"): "792676212a85",
    (DQN, "training_step"): "d497d4ef88ea",
    (DQN, "_training_step_new_api_stack"): "876524264e58",
    (EpisodeReplayBuffer, "_sample_episodes"): "56b393bf91ed",
    (PrioritizedEpisodeReplayBuffer, "sample"): "92e9d53149c7",
    (PrioritizedEpisodeReplayBuffer, "update_priorities"): "785432145bc8",
    (DQNLearner, "after_gradient_based_update"): "135fa5d3557e",
    (TorchLearner, "apply_gradients"): "f616d9d7e467",
    (TorchRLModule, "get_state"): "7d4e5278d504",
    (TorchRLModule, "set_state"): "0a7ed25f6204",
    (MetricsLogger, "reduce"): "ea7d7a8624ca",
}

# The learner connectors that only turn drawn steps into a batch, which `Replay.draw` does instead.
_PLAIN_CONNECTORS = {
    "AddObservationsFromEpisodesToBatch",
    "AddNextObservationsFromEpisodesToTrainBatch",
    "AddColumnsFromEpisodesToTrainBatch",
    "AddTimeDimToBatchAndZeroPad",
    "AddStatesFromEpisodesToBatch",
    "BatchIndividualItems",
    "NumpyToTensor",
}
_CONNECTOR_ADVICE = (
    "A learner connector reads episodes, and the accelerated replay gives ready batches. Do its "
    "work in a wrapper of the environment, or in an `env_to_module_connector` that edits episodes"
)


def algorithm_class(config: Any) -> type:
    """The class that `config` would build, if it is covered."""
    if not isinstance(config, AlgorithmConfig):
        raise TypeError(
            f"`accelerate` takes a DQNConfig or a SACConfig, not {config!r:.80}. For example: "
            'accelerate(SACConfig().environment("Pendulum-v1")).'
        )
    kind = config.algo_class
    kind = get_trainable_cls(kind) if isinstance(kind, str) else kind or type(config)
    check_class(kind)
    return kind


def check_class(kind: type) -> None:
    """Refuse any algorithm but DQN and SAC, and their subclasses that train as they do."""
    if issubclass(kind, PPO | IMPALA):  # APPO is an IMPALA.
        raise _refusal(
            kind.__name__,
            "On one node, transport is 1 to 2% of the work of PPO, APPO and IMPALA, so there is "
            "nothing to gain",
        )
    if not issubclass(kind, DQN):
        raise _refusal(kind.__name__, "Use DQN or SAC")
    for method in ("training_step", "_training_step_new_api_stack"):
        if any(method in vars(base) for base in _users_classes(kind)):
            raise _refusal(
                f"{kind.__name__}, which has its own `{method}`", "Move that code to a callback"
            )


def _users_classes(kind: type) -> list[type]:
    """The classes from which `kind` inherits, other than DQN, its bases and our own."""
    others = [base for base in kind.__mro__ if base not in DQN.__mro__]
    return [base for base in others if not base.__module__.startswith("obswire.")]


def check_config(config: Any) -> None:
    """Refuse an RLlib that has changed, and the settings that are not covered."""
    for (owner, method), expected in _HOOKS.items():
        if not hasattr(owner, method) or fingerprint(getattr(owner, method)) != expected:
            raise RuntimeError(
                f"`{owner.__name__}.{method}` of this RLlib ({ray.__version__}) is not the one "
                f"that `accelerate` was written for, so the algorithm might differ. Install "
                f'"ray[rllib]=={_RLLIB}.*", upgrade obswire, or leave out `accelerate`.'
            )
    for setting, advice in _uncovered(config):
        raise _refusal(setting, advice)


def _uncovered(config: Any) -> Iterator[tuple[str, str]]:
    if not (config.enable_rl_module_and_learner and config.enable_env_runner_and_connector_v2):
        yield "the old API stack", "Leave `api_stack` at its defaults"
    if config.is_multi_agent:
        yield "multi-agent training", "Use one agent and no `multi_agent(policies=...)`"
    if config.is_offline:
        yield "offline data (`input_`)", "Sample from an environment"
    if config._learner_connector is not None:
        yield "a `learner_connector`", _CONNECTOR_ADVICE
    if not config.add_default_connectors_to_learner_pipeline:
        yield "`add_default_connectors_to_learner_pipeline=False`", "Leave it on"
    if not issubclass(config.env_runner_cls or SingleAgentEnvRunner, SingleAgentEnvRunner):
        yield "an `env_runner_cls` of another kind", "Derive it from SingleAgentEnvRunner"
    is_prioritized(config)


def is_prioritized(config: Any) -> bool:
    """Which of the two covered buffers `config` names."""
    named = config.replay_buffer_config.get("type")
    for kind in (PrioritizedEpisodeReplayBuffer, EpisodeReplayBuffer):
        if named in (kind, kind.__name__, f"{kind.__module__}.{kind.__name__}"):
            return kind is PrioritizedEpisodeReplayBuffer
    raise _refusal(
        f'replay_buffer_config["type"]={named!r}',
        'Use "PrioritizedEpisodeReplayBuffer" or "EpisodeReplayBuffer"',
    )


def check_learners(learner_group: Any) -> None:
    """Refuse what shows only in a learner that has been built."""

    def look(learner: Any) -> tuple[bool, list[str]]:
        connectors = [type(piece).__name__ for piece in learner._learner_connector.connectors]
        return learner.module[DEFAULT_MODULE_ID].unwrapped().is_stateful(), connectors

    for result in learner_group.foreach_learner(look):
        if not result.ok:
            raise result.get()
        is_stateful, connectors = result.get()
        if is_stateful:
            raise _refusal("a recurrent (stateful) RLModule", "Stack observations instead")
        for name in connectors:
            if name not in _PLAIN_CONNECTORS:
                raise _refusal(f"the learner connector {name}", _CONNECTOR_ADVICE)


def fingerprint(function: Any) -> str:
    """A digest of a function's source, without its docstring, comments and layout."""
    code = re.sub(r'(?s:""".*?""")|#.*|\s', "", inspect.getsource(function))
    return hashlib.sha256(code.encode()).hexdigest()[:12]


def _refusal(what: str, advice: str) -> ValueError:
    return ValueError(f"`accelerate` does not cover {what}. {advice}; or leave out `accelerate`.")
