"""RLlib's own replay buffer in our training step, for when `Replay` is not verified."""

from typing import Any

from numpy.typing import NDArray
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.utils import metrics as names
from ray.rllib.utils.replay_buffers import utils


class StockReplay:
    """Makes the calls that RLlib's training step makes, under the names that `Replay` has."""

    def __init__(self, buffer: Any, metrics: Any) -> None:
        self._buffer = buffer
        self._metrics = metrics

    def draw(self, config: Any) -> tuple[list[Any], None]:
        """An episode for each row of a batch. The buffer itself remembers which they were."""
        episodes = self._buffer.sample(
            num_items=config.total_train_batch_size,
            n_step=config.n_step,
            batch_length_T=0,
            lookback=0,
            min_batch_length_T=getattr(config, "burn_in_len", 0),
            gamma=config.gamma,
            beta=config.replay_buffer_config.get("beta"),
            sample_episodes=True,
        )
        self._metrics.aggregate([self._buffer.get_metrics()], key=names.REPLAY_BUFFER_RESULTS)
        return episodes, None

    def update_priorities(self, ids: None, td_errors: NDArray[Any] | None) -> None:
        utils.update_priorities_in_episode_replay_buffer(
            replay_buffer=self._buffer,
            td_errors={DEFAULT_MODULE_ID: {names.TD_ERROR_KEY: td_errors}},
        )
