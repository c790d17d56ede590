"""What `accelerate` covers. Everything else is refused here, by name."""

from collections.abc import Iterator
from typing import Any

from ray.rllib.algorithms import AlgorithmConfig
from ray.rllib.algorithms.dqn import DQN
from ray.rllib.algorithms.impala import IMPALA
from ray.rllib.algorithms.ppo import PPO
from ray.rllib.algorithms.sac import SAC
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.utils.replay_buffers import EpisodeReplayBuffer, PrioritizedEpisodeReplayBuffer
from ray.tune.registry import get_trainable_cls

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
    """The classes from which `kind` inherits, other than SAC, its bases and our own."""
    others = [base for base in kind.__mro__ if base not in SAC.__mro__]
    return [base for base in others if not base.__module__.startswith("obswire.")]


def check_api_stack(config: Any) -> None:
    """Refuse the old API stack, in a config or in the dict that Tune makes of it."""
    switches = ("enable_rl_module_and_learner", "enable_env_runner_and_connector_v2")
    if not all(config.get(switch, True) for switch in switches):
        raise _refusal("the old API stack", "Leave `api_stack` at its defaults")


def check_config(config: Any) -> None:
    """Refuse the settings that are not covered."""
    check_api_stack(config)
    for setting, advice in _uncovered(config):
        raise _refusal(setting, advice)


def _uncovered(config: Any) -> Iterator[tuple[str, str]]:
    if config.is_multi_agent:
        yield "multi-agent training", "Use one agent and no `multi_agent(policies=...)`"
    if config.is_offline:
        yield "offline data (`input_`)", "Sample from an environment"
    if config.get("_learner_connector") is not None:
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


def check_learners(learner_group: Any, *, skips_connectors: bool) -> None:
    """Refuse what shows only in a learner that has been built."""

    def look(learner: Any) -> tuple[bool, list[str]]:
        skipped = learner._learner_connector.connectors if skips_connectors else []
        connectors = [type(piece).__name__ for piece in skipped]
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


def _refusal(what: str, advice: str) -> ValueError:
    return ValueError(f"`accelerate` does not cover {what}. {advice}; or leave out `accelerate`.")
