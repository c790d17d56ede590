"""The part of RLlib's episodes that training needs, as plain arrays."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from ray.rllib.utils.spaces.space_utils import batch


class Fragment(NamedTuple):
    """Steps in a row from one episode. It has one observation more than it has steps."""

    episode: str
    start: int
    observations: Any
    actions: Any
    rewards: NDArray[np.float64]
    terminated: bool
    truncated: bool


def fragments_of(episodes: list[Any]) -> list[Fragment]:
    """A fragment for each `SingleAgentEpisode` that has a step. Fragments are kept as they are."""
    return [e if isinstance(e, Fragment) else _fragment_of(e) for e in episodes if len(e)]


def _fragment_of(episode: Any) -> Fragment:
    observations, actions = episode.get_observations(), episode.get_actions()
    if not episode.is_numpy:
        observations, actions = batch(observations), batch(actions)
    return Fragment(
        episode.id_,
        int(episode.t_started),
        observations,
        actions,
        np.asarray(episode.get_rewards(), np.float64),
        bool(episode.is_terminated),
        bool(episode.is_truncated),
    )
