"""Which parts of `accelerate` may be used with the installed RLlib.

Each part does the work of some functions of RLlib or torch in their place, or relies on what they
do inside. It is verified if their source is one that it was tested with. Otherwise RLlib's own code
runs. docs/internals/rllib.md says how to admit a new version.
"""

import ast
import enum
import hashlib
import inspect
import logging
import pkgutil
import re
import textwrap

import ray

logger = logging.getLogger("obswire.rllib")


class Part(enum.StrEnum):
    TRAINING_STEP = "the training step"
    REPLAY = "the replay"
    RUNNERS = "the calls to runners"
    METRICS = "metrics"
    ITERATION = "the set-up for a whole iteration"
    WEIGHTS = "weight copies"
    GRADIENTS = "the gradient check"
    TARGETS = "target updates"
    MODES = "train and eval modes"


Parts = frozenset[Part]

# RLlib's own training step cannot use these.
_WITHIN_THE_STEP = {Part.REPLAY, Part.RUNNERS, Part.METRICS}

# For each part: the `fingerprint` of each function or class that it relies on, by module.
# Where tested versions differ, their fingerprints stand in one string, with spaces between them.
SOURCES: dict[Part, dict[str, dict[str, str]]] = {
    Part.TRAINING_STEP: {
        "ray.rllib.algorithms.dqn.dqn": {
            "DQN.training_step": "bb072898bc8d",
            "DQN._training_step_new_api_stack": "4c88be456c33",
        },
        "ray.rllib.algorithms.sac.sac": {
            "SAC.training_step": "bb072898bc8d",
            "SAC._training_step_new_api_stack": "4c88be456c33",
        },
    },
    Part.REPLAY: {
        "ray.rllib.utils.replay_buffers": {
            "EpisodeReplayBuffer._sample_episodes": "c7dfc11b1bc2",
            "PrioritizedEpisodeReplayBuffer.sample": "506d5311812a",
            "PrioritizedEpisodeReplayBuffer.update_priorities": "432268b4a978",
        },
        "ray.rllib.algorithms": {"AlgorithmConfig.build_learner_connector": "b4baefd85784"},
        "ray.rllib.algorithms.dqn.dqn_learner": {"DQNLearner.build": "e536e58859b0"},
    },
    Part.RUNNERS: {
        "ray.rllib.execution.rollout_ops": {"synchronous_parallel_sample": "171617377286"},
        "ray.rllib.env.env_runner_group": {
            "EnvRunnerGroup.sync_weights": "c8e8afe07223",
            "EnvRunnerGroup.foreach_env_runner_async": "255bb00e0a6e",
            "EnvRunnerGroup.fetch_ready_async_reqs": "604ddbd529e3",
            "EnvRunnerGroup.num_in_flight_async_reqs": "0739017974e4",
            "EnvRunnerGroup.num_env_runners_dropped_lifetime": "3134bd621fd7",
        },
    },
    Part.METRICS: {
        "ray.rllib.utils.metrics.metrics_logger": {
            "MetricsLogger.aggregate": "23eb79b3de21",
            "MetricsLogger.log_time": "18c01ddd08c8",
            "MetricsLogger.log_value": "1ef10872fc80",
            "MetricsLogger.reduce": "61b7652239b2",
        },
        "ray.rllib.utils.metrics.stats": {
            "EmaStats": "51a1ba69c517",
            "LifetimeSumStats": "0f83c58f5dbc",
            "MaxStats": "8f53647bcf81",
            "MeanStats": "cda5077da0d2",
            "MinStats": "66519168621b",
            "SumStats": "73799a089cfa",
        },
        "ray.rllib.utils.metrics.stats.series": {"SeriesStats": "ae462556c73c"},
    },
    Part.ITERATION: {
        "ray.rllib.algorithms": {
            "Algorithm._run_one_training_iteration": "78f74af4a906",
            "Algorithm.restore_env_runners": "5dcc7c2eebfb",
        },
    },
    Part.WEIGHTS: {
        "ray.rllib.core.rl_module.torch": {
            "TorchRLModule.get_state": "3b9f0c2e4674",
            "TorchRLModule.set_state": "3f04d7c15f85",
        },
    },
    Part.GRADIENTS: {
        "ray.rllib.core.learner.torch.torch_learner": {
            "TorchLearner.apply_gradients": "18ed08685c97"
        },
    },
    Part.TARGETS: {
        "ray.rllib.algorithms.dqn.dqn_learner": {
            "DQNLearner.after_gradient_based_update": "1b63b508e6c0"
        },
        "ray.rllib.utils.torch_utils": {"update_target_network": "1ebd3b963d50"},
    },
    Part.MODES: {"torch.nn": {"Module.train": "dcea8598463b"}},
}


def verified_parts() -> Parts:
    """The parts that may be used. The others are named in a warning."""
    changed = {part: names for part in Part if (names := _changed_sources(part))}
    stock = changed.keys() | (_WITHIN_THE_STEP if Part.TRAINING_STEP in changed else set())
    if stock:
        logger.warning(
            "With Ray %s, `accelerate` leaves these to RLlib, which is slower: %s. It was not "
            "tested with this source of %s. A newer obswire may have been.",
            ray.__version__,
            ", ".join(part for part in Part if part in stock),
            ", ".join(name for names in changed.values() for name in names),
        )
    return frozenset(Part) - stock


def _changed_sources(part: Part) -> list[str]:
    return [
        name
        for module, sources in SOURCES[part].items()
        for name, tested in sources.items()
        if fingerprint(f"{module}:{name}") not in tested.split()
    ]


def fingerprint(name: str) -> str | None:
    """A digest of the code of "module:name", or None if it is gone or has no source.

    Docstrings, comments, layout and the annotations of signatures do not count.
    """
    try:
        code = ast.parse(textwrap.dedent(inspect.getsource(pkgutil.resolve_name(name))))
    except (ImportError, AttributeError, OSError, TypeError, SyntaxError):
        return None
    for node in ast.walk(code):
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and ast.get_docstring(node):
            del node.body[0]
        if isinstance(node, ast.FunctionDef):
            node.returns = None
        elif isinstance(node, ast.arg):
            node.annotation = None
    # Versions of Python choose different quotes.
    return hashlib.sha256(re.sub(r"""['"\\]""", "", ast.unparse(code)).encode()).hexdigest()[:12]
