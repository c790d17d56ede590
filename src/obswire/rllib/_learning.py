"""The calls to RLlib's learners."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from ray.rllib.core import (
    COMPONENT_LEARNER,
    COMPONENT_RL_MODULE,
    DEFAULT_AGENT_ID,
    DEFAULT_MODULE_ID,
)
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch
from ray.rllib.utils import metrics as names


def learn(learner_group: Any, drawn: Any, steps: int) -> tuple[list[Any], NDArray[Any] | None]:
    """Make one update from a dict of columns, or from a list of episodes.

    Returns each learner's metrics, and a TD error for each row if the learners have them.
    """
    if isinstance(drawn, dict):
        batch = SampleBatch(drawn)
        data = {"batch": MultiAgentBatch({DEFAULT_MODULE_ID: batch}, len(batch))}
    else:
        data = {"episodes": drawn}
    timesteps = {
        names.NUM_ENV_STEPS_SAMPLED_LIFETIME: steps,
        names.NUM_AGENT_STEPS_SAMPLED_LIFETIME: {DEFAULT_AGENT_ID: steps},
    }
    results = learner_group.update(**data, timesteps=timesteps)
    modules = [result.get(DEFAULT_MODULE_ID, {}) for result in results]
    errors = [m.pop(names.TD_ERROR_KEY).peek() for m in modules if names.TD_ERROR_KEY in m]
    return results, np.concatenate(errors, axis=None) if errors else None


def weights_of(learner_group: Any) -> dict[str, Any]:
    """The weights that runners need, as their `set_state` takes them."""
    part = f"{COMPONENT_LEARNER}/{COMPONENT_RL_MODULE}"
    state = learner_group.get_state(components=part, inference_only=True)[COMPONENT_LEARNER]
    return {key: state[key] for key in (COMPONENT_RL_MODULE, names.WEIGHTS_SEQ_NO)}
