"""A `ReplayBuffer` that gives the batches that RLlib's episode buffers and connectors would."""

import copy
import logging
from collections import OrderedDict
from typing import Any

import numpy as np
from numpy.typing import NDArray
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.utils import force_list
from ray.rllib.utils.checkpoints import Checkpointable
from ray.rllib.utils.spaces.space_utils import batch

from obswire import ReplayBuffer
from obswire._tree.tree import map_leaves
from obswire.rllib import _storage
from obswire.rllib._coverage import is_prioritized
from obswire.rllib._fragments import Fragment, fragments_of
from obswire.rllib._replay_metrics import ReplayMetrics
from obswire.rllib._windows import Windows, lengths_of

_FORMAT = 1
_LEAST_PRIORITY = 1e-12  # As in RLlib, so that every step can be drawn again.
_DEFAULTS = {"capacity": 10_000, "alpha": 1.0}  # Those of RLlib's buffers.
_WITHOUT_REPLAY = "restore without the replay by setting `store_buffer_in_checkpoints=False`"
_ORDER = ("episode", "t")

logger = logging.getLogger("obswire.rllib")


class Replay(Checkpointable):  # type: ignore[misc]
    """An accelerated algorithm's `local_replay_buffer`."""

    def __init__(self, config: Any) -> None:
        lengths_of(config)  # A bad `n_step` is refused now, and not at the first draw.
        self._config = config
        options = _DEFAULTS | config.replay_buffer_config
        self.capacity = int(options["capacity"])
        self._alpha = options["alpha"] if is_prioritized(config) else None
        # Steps are linked even if `n_step` is 1, since it may be raised during the run.
        self._layout: dict[str, Any] = {
            "steps": self.capacity,
            "alpha": self._alpha,
            "order": _ORDER,
        }
        self._buffer = ReplayBuffer(steps=1)  # Replaced once the shapes are known.
        self._random = np.random.default_rng(config.seed)
        self._has_warned = False
        self._metrics = ReplayMetrics(config.metrics_num_episodes_for_smoothing)
        self._highest_priority = 1.0
        self._steps_added = 0
        # For each episode that has a step here: the `_steps_added` after its newest step, by which
        # they are sorted, and its number, which is the `_steps_added` before its first step.
        self._episodes: OrderedDict[str, tuple[int, int]] = OrderedDict()

    def reserve(self, spaces: Any) -> None:
        """Take the memory now, with a made-up step. The spaces may be wrong about dtypes, so the
        first real step starts a new buffer.

        Raises:
            CapacityError: The machine cannot hold `replay_buffer_config["capacity"]` steps.
        """
        if not self._steps_added:
            example = _example(*spaces[DEFAULT_MODULE_ID])
            self._start_buffer(example)
            self._extend(example, 0)

    def __len__(self) -> int:
        return len(self._buffer) if self._steps_added else 0

    @property
    def nbytes(self) -> int:
        """The memory that the `ReplayBuffer` has taken."""
        return self._buffer.nbytes

    def get_num_timesteps(self) -> int:
        """The steps held."""
        return len(self)

    def get_num_episodes(self) -> int:
        """The episodes of which a step is held."""
        return len(self._episodes)

    def get_added_timesteps(self) -> int:
        """The steps added so far, with those that have left."""
        return self._steps_added

    def add(self, episodes: Any) -> None:
        """Store a `SingleAgentEpisode` or a list of them, at the highest priority so far."""
        steps_held, steps_added, episodes_held = len(self), self._steps_added, len(self._episodes)
        for fragment in fragments_of(force_list(episodes)):
            self._store(fragment)
        steps_added = self._steps_added - steps_added
        episodes_added, episodes_evicted = len(self._episodes) - episodes_held, 0
        steps_gone = self._steps_added - len(self)
        while self._episodes and next(iter(self._episodes.values()))[0] <= steps_gone:
            self._episodes.popitem(last=False)
            episodes_evicted += 1
        if steps_gone and len(self) < self.capacity:
            self._warn_of_memory()
        self._metrics.count_add(
            len(self),
            len(self._episodes),
            num_env_steps_added=steps_added,
            num_env_steps_evicted=steps_held + steps_added - len(self),
            num_episodes_added=episodes_added,
            num_episodes_evicted=episodes_evicted,
        )

    def draw(self, config: Any) -> tuple[dict[str, Any], NDArray[Any]]:
        """The columns of a training batch as `config` asks for it, and the ids of its steps."""
        _check_links(self._layout, config)
        windows = Windows(config, self._random, is_prioritized=self._alpha is not None)
        columns, resamples = windows.draw(self._buffer)
        ids, episodes = columns.pop("id"), columns.pop("episode")
        self._metrics.count_draw(
            rows=len(ids),
            steps=len(set(ids.tolist())),
            episodes=len(set(episodes.tolist())),
            resamples=resamples,
            n_step=int(columns["n_step"].sum()) / len(ids),
        )
        return columns, ids

    def update_priorities(self, ids: NDArray[Any], td_errors: NDArray[Any] | None) -> None:
        """Make each step's TD error its priority."""
        if self._alpha is not None and td_errors is not None:
            priorities = np.maximum(td_errors, _LEAST_PRIORITY, dtype=np.float64)
            self._buffer.update_priorities(ids, priorities)
            self._highest_priority = max(self._highest_priority, float(priorities.max()))

    def get_metrics(self) -> Any:
        """The metrics since the last call, under the names that RLlib's buffers use."""
        return self._metrics.reduce()

    def _store(self, fragment: Fragment) -> None:
        count = len(fragment.rewards)
        number = self._steps_added
        if fragment.start and fragment.episode in self._episodes:
            _, number = self._episodes[fragment.episode]
        if not self._steps_added:
            self._start_buffer(fragment)
            with _storage.naming_the_setting(self.capacity):
                _storage.check_images(fragment.observations, self.capacity)
        self._extend(fragment, number)
        self._steps_added += count
        self._episodes[fragment.episode] = self._steps_added, number
        self._episodes.move_to_end(fragment.episode)

    def _start_buffer(self, like: Fragment) -> None:
        self._buffer = ReplayBuffer(steps=1)  # What the last one took counts as available again.
        self._layout["order"] = _ORDER
        self._buffer = _storage.create(like.observations, seed=self._config.seed, **self._layout)

    def _warn_of_memory(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "The replay's images now take all the memory that it may use, so the oldest steps "
                "leave although it holds only %s of its capacity of %s. The metric "
                "replay_buffer/num_env_steps_stored has the number from now on.",
                f"{len(self):,}",
                f"{self.capacity:,}",
            )

    def _extend(self, fragment: Fragment, episode: int) -> None:
        count = len(fragment.rewards)
        terminateds, truncateds = np.zeros((2, count), bool)
        terminateds[-1], truncateds[-1] = fragment.terminated, fragment.truncated
        steps = {
            "obs": map_leaves(lambda leaf: leaf[:-1], fragment.observations),
            "new_obs": map_leaves(lambda leaf: leaf[1:], fragment.observations),
            "actions": fragment.actions,
            "rewards": fragment.rewards,
            "terminateds": terminateds,
            "truncateds": truncateds,
            "episode": np.full(count, episode, np.int64),
        }
        if self._layout["order"]:
            times = np.arange(fragment.start, fragment.start + count + 1)
            times = times.astype(np.int32 if times[-1] < 2**31 else np.int64)
            steps |= {"t": times[:-1], "new_t": times[1:]}
        priorities = None if self._alpha is None else np.full(count, self._highest_priority)
        with _storage.naming_the_setting(self.capacity):
            self._buffer.extend(steps, priorities=priorities)

    # ---- Checkpoints ----

    def get_state(self, components: Any = None, **_: Any) -> dict[str, Any]:
        """The state refers to the buffer itself, so that saving it takes no second copy."""
        return {
            "format": _FORMAT,
            "layout": dict(self._layout),
            "buffer": self._buffer,
            "episodes": self._episodes,
            "steps_added": self._steps_added,
            "highest_priority": self._highest_priority,
        }

    def set_state(self, state: dict[str, Any]) -> None:
        """Take over the buffer in `state`."""
        if state["format"] != _FORMAT:
            raise ValueError(
                f"This checkpoint has its replay in format {state['format']}, and this release of "
                f"obswire reads format {_FORMAT}. Upgrade obswire."
            )
        layout = state["layout"]
        if (layout["steps"], layout["alpha"]) != (self.capacity, self._alpha):
            raise ValueError(
                f"This checkpoint's replay has capacity={layout['steps']:,} and "
                f"alpha={layout['alpha']}, but the config asks for capacity={self.capacity:,} and "
                f"alpha={self._alpha}. Use the same settings, or {_WITHOUT_REPLAY}."
            )
        _check_links(layout, self._config)
        self._layout = dict(layout)
        self._buffer = state["buffer"]
        self._episodes = state["episodes"]
        self._steps_added = state["steps_added"]
        self._highest_priority = state["highest_priority"]

    def get_ctor_args_and_kwargs(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return (self._config,), {}

    def save_to_path(self, path: Any = None, **options: Any) -> Any:
        """Always pickle, since msgpack cannot hold a `ReplayBuffer`."""
        return super().save_to_path(path, **options | {"use_msgpack": False})

    def restore_from_path(self, *arguments: Any, **options: Any) -> None:
        if not self._steps_added:  # Loading needs the memory that the made-up step keeps taken.
            self._buffer = ReplayBuffer(steps=1)
        super().restore_from_path(*arguments, **options)


def _check_links(layout: dict[str, Any], config: Any) -> None:
    """A saved replay may have no times, without which steps cannot be joined into windows."""
    if layout["order"] is None and max(lengths_of(config)) > 1:
        raise ValueError(
            f"This replay was saved for n_step=1, and cannot give n_step={config.n_step}. Keep "
            f"`n_step` at 1, or {_WITHOUT_REPLAY}."
        )


def _example(observation_space: Any, action_space: Any) -> Fragment:
    """A made-up step of the shapes that the spaces give."""
    observation, action = (copy.deepcopy(s).sample() for s in (observation_space, action_space))
    return Fragment("", 0, batch([observation] * 2), batch([action]), np.zeros(1), False, False)
