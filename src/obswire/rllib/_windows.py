"""Drawing a training batch, with RLlib's rules for `n_step`.

A window is the `n_step` steps from a drawn one on. It is short if its episode has no more steps
yet, or has ended. RLlib's prioritized buffer then draws again. Its uniform buffer keeps the window,
as one of full length that does not end its episode.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from obswire import NStep, ReplayBuffer, concat
from obswire._tree.tree import map_leaves

_FROM_LAST_STEP = ("new_obs", "terminateds", "truncateds", "new_t")
_MOST_MISSES = 100_000  # After so many short windows and no full one, we take it there is none.
_MOST_CANDIDATES = 8  # No draw is larger than this many batches.


def lengths_of(config: Any) -> Sequence[int]:
    """RLlib takes a pair as a range, without its end, from which each row gets its own length."""
    n_step = config.n_step
    lengths = range(*n_step) if isinstance(n_step, tuple | list) else [n_step or 1]
    if not lengths:
        raise ValueError(f"n_step={n_step} is an empty range: a pair leaves out its end.")
    return lengths


class Windows:
    """One draw, with the settings that `config` has now: a callback may have changed them."""

    def __init__(self, config: Any, random: np.random.Generator, *, is_prioritized: bool) -> None:
        self._lengths = lengths_of(config)
        self._rows = config.total_train_batch_size
        self._gamma = config.gamma
        self._beta = config.replay_buffer_config.get("beta", 0.0) if is_prioritized else 0.0
        self._random = random
        self._is_prioritized = is_prioritized

    def draw(self, buffer: ReplayBuffer) -> tuple[dict[str, Any], int]:
        """A batch, with an "id" and an "episode" for each row, and how many rows were redrawn."""
        if max(self._lengths) == 1:
            columns = self._draw_of_length(buffer, self._rows, 1)
            return {key: rows for key, rows in columns.items() if key not in ("t", "new_t")}, 0
        if self._is_prioritized:
            return self._draw_full(buffer)
        columns, is_full = self._draw_candidates(buffer, self._rows)
        columns["terminateds"] &= is_full
        columns["truncateds"] &= is_full
        return columns, 0

    def _draw_full(self, buffer: ReplayBuffer) -> tuple[dict[str, Any], int]:
        parts, found, tried = [], 0, 0
        while missing := self._rows - found:
            if tried > _MOST_MISSES and not found:
                raise ValueError(
                    f"No episode in the replay has the {min(self._lengths)} steps that `n_step` "
                    "needs. Lower `n_step`, or raise `num_steps_sampled_before_learning_starts`."
                )
            count = min(missing * (tried + 1) // (found + 1), _MOST_CANDIDATES * self._rows)
            columns, is_full = self._draw_candidates(buffer, count)
            rows = np.flatnonzero(is_full)[:missing]
            parts.append(columns if len(rows) == count else _take(columns, rows))
            found += len(rows)
            tried += int(rows[-1]) + 1 if found == self._rows else count
        return parts[0] if len(parts) == 1 else concat(parts), tried - found

    def _draw_candidates(
        self, buffer: ReplayBuffer, count: int
    ) -> tuple[dict[str, Any], NDArray[np.bool_]]:
        """`count` independent windows, and which of them are full."""
        if len(self._lengths) == 1:
            columns = self._draw_of_length(buffer, count, self._lengths[0])
        else:
            drawn = self._random.choice(self._lengths, count)
            lengths, counts = (a.tolist() for a in np.unique(drawn, return_counts=True))
            parts = [self._draw_of_length(buffer, *p) for p in zip(counts, lengths, strict=True)]
            columns = _take(concat(parts), self._random.permutation(count))
        return columns, columns.pop("new_t") - columns.pop("t") == columns["n_step"]

    def _draw_of_length(self, buffer: ReplayBuffer, count: int, length: int) -> dict[str, Any]:
        n_step = NStep(length, self._gamma, "rewards", _FROM_LAST_STEP) if length > 1 else None
        drawn = buffer.draw(count, beta=self._beta, n_step=n_step)
        return {
            **drawn.value,
            "weights": drawn.weights,
            "n_step": np.full(count, length, np.int64),
            "id": drawn.ids,
        }


def _take(columns: dict[str, Any], rows: NDArray[Any]) -> dict[str, Any]:
    return map_leaves(lambda leaf: leaf[rows], columns)  # type: ignore[no-any-return]
