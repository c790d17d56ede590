"""Drawing from a table: single steps, n-step returns and sequences."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from obswire._errors import Empty, ShapeError
from obswire._replay.native import Links, Table
from obswire._replay.options import Options, checked_int, checked_real

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class NStep:
    """Asks `ReplayBuffer.draw` for n-step transitions.

    A drawn step's window is that step and its successors: `n` steps in a row, or fewer where the
    episode ends or the next step is not held.

    Example:
        >>> drawn = replay.draw(32, n_step=NStep(3, gamma=0.99))
        >>> step = drawn.value
        >>> target = step["reward"] + drawn.discounts * ~step["terminated"] * v(step["next_obs"])

    Attributes:
        n: The most steps in a window.
        gamma: The discount of one step, from 0 to 1.
        reward: The key that becomes the discounted sum over the window.
        last: The keys that come from the window's last step. All others come from its first.
    """

    n: int
    gamma: float
    reward: Any = "reward"
    last: Sequence[Any] = ("next_obs", "terminated")

    def __post_init__(self) -> None:
        last = tuple(self.last) if isinstance(self.last, tuple | list | set) else (self.last,)
        object.__setattr__(self, "n", checked_int(self.n, "n", least=1))
        object.__setattr__(self, "gamma", checked_real(self.gamma, "gamma"))
        object.__setattr__(self, "last", last)
        if self.gamma > 1:
            raise ValueError(f"gamma={self.gamma!r} must be at most 1")
        if self.reward in last:
            raise ValueError(f"{self.reward!r} is summed as the reward, so it cannot be in last")


@dataclass(eq=False, slots=True)
class Draw:
    """What `ReplayBuffer.draw` returns for `n` steps or sequences.

    Example:
        >>> drawn = replay.draw(32, beta=0.4)
        >>> errors = td_errors(drawn.value)
        >>> loss = (drawn.weights * errors**2).mean()
        >>> replay.update_priorities(drawn.ids, abs(errors) + 1e-6)

    Attributes:
        value: Nested like a step. Each leaf is a new array of shape `(n, ...)`, or `(n, T, ...)`
            for `length=T`.
        ids: `n` int64 that name the steps for good. A sequence has that of its first step.
        weights: `n` float32 importance weights, at most 1. Without `alpha` they are all 1.
        discounts: With `n_step`, `gamma ** k` as float32 for each step, whose window has `k`
            steps. Otherwise None.
    """

    value: Any
    ids: NDArray[np.int64]
    weights: NDArray[np.float32]
    discounts: NDArray[np.float32] | None


def check_windows(options: Options, n_step: NStep | None, length: int | None) -> int | None:
    """Raise unless a buffer with `options` can give such windows, and return `length` as an int."""
    if not isinstance(n_step, NStep | None):
        raise TypeError(f"n_step={n_step!r} must be an NStep, such as ow.NStep(3, gamma=0.99)")
    if options.order is None:
        raise ValueError(
            f"{'length' if n_step is None else 'n_step'} needs to know which step follows which: "
            'make the buffer with order=("episode", "t"), and give each step those keys'
        )
    return None if length is None else checked_int(length, "length", least=1)


def pick(table: Table, count: int) -> Indices:
    starts = table.selector.pick(count)
    if starts is None:
        raise Empty("every step in the replay buffer has priority 0, so none can be drawn")
    return starts


def draw(table: Table, count: int, beta: float, n_step: NStep | None, length: int | None) -> Draw:
    links, discounts = table.links, None
    if links is None or length is None:
        indices = starts = pick(table, count)
    else:
        starts = _pick_windows(table, links, count, length)
        indices = links.windows(starts, length)
    if links is None or n_step is None:
        value = table.storage.take(indices)
    else:
        value, discounts = _take_n_steps(table, links, indices, n_step)
    weights = table.selector.weights(starts, beta)
    return Draw(value, starts + table.ring.first_id, weights, discounts)


def _pick_windows(table: Table, links: Links, count: int, length: int) -> Indices:
    """Pick among the steps at which `length` steps in a row begin, by their priorities.

    Picks at which no window begins are thrown away, which leaves the chances of the others in
    proportion. Only when that has cost about as much as looking at every step is that done instead.
    """
    starts, tries = np.empty(0, np.int64), 2 * count + 8
    while len(starts) < count and tries <= 16 * count + table.ring.length // 8:
        picks = pick(table, tries)
        starts = np.concatenate([starts, picks[links.lengths(picks, length) == length]])
        tries *= 2
    if len(starts) >= max(count, 1):
        return starts[:count]
    candidates = links.window_starts(length)
    masses = table.selector.masses(candidates)
    if not masses.any():
        reason = "that begin with a priority above 0" if len(candidates) else "of one episode yet"
        raise Empty(f"the replay buffer has no {length} steps in a row {reason}")
    random = np.random.Generator(table.selector.generator)
    rest = random.choice(candidates, count - len(starts), p=masses / masses.sum())
    return np.concatenate([starts, rest])


def _take_n_steps(
    table: Table, links: Links, indices: Indices, n_step: NStep
) -> tuple[Any, NDArray[np.float32]]:
    layout, storage = table.layout, table.storage
    rewards = layout.columns(n_step.reward, "NStep(reward=)")
    lasts = [index for key in n_step.last for index in layout.columns(key, "NStep(last=)")]
    lengths = links.lengths(indices, n_step.n)
    longest = int(lengths.max(initial=1))
    windows = links.windows(indices, longest)
    ends = windows[..., -1]
    leaves = storage.read(
        storage.columns, [ends if i in lasts else indices for i in range(len(layout.fields))]
    )
    powers = n_step.gamma ** np.arange(longest + 1)
    is_inside = np.arange(longest)[:, np.newaxis] < lengths.reshape(-1, 1, 1)
    for index in rewards:
        field = layout.fields[index]
        if field.dtype.kind not in "biuf":
            raise ShapeError(
                f"NStep cannot sum {field.name}, of dtype {field.dtype}: name a reward"
            )
        (terms,) = storage.read([storage.columns[index]], [windows])
        terms = terms.reshape(indices.size, longest, prod(field.shape))
        sums = powers[:longest] @ np.where(is_inside, terms, np.zeros((), terms.dtype))
        dtype = np.promote_types(field.dtype, np.float32) if field.dtype.kind == "f" else np.float64
        leaves[index] = sums.reshape(leaves[index].shape).astype(dtype)
    return layout.nest.build(iter(leaves)), powers[lengths].astype(np.float32)
