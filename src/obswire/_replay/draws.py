"""Drawing from a table: single steps, n-step returns and sequences."""

from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from obswire._batch.tables.writing import Tabular
from obswire._batch.tensors import to_torch
from obswire._errors import Empty
from obswire._replay import values, windows
from obswire._replay.native import Column, StepLinks, Table, clear_padding
from obswire._replay.options import Options, checked_int, checked_real
from obswire._replay.windows import NStep
from obswire._tree.narrow_floats import widen

__all__ = ["Draw", "NStep", "checked_terms", "draw", "pick"]

Indices = NDArray[np.int64]
Ends = tuple[Column, ...]


@dataclass(eq=False, slots=True)
class Draw(Tabular):
    """What `ReplayBuffer.draw` returns for `n` steps or sequences.

    Example:
        >>> drawn = replay.draw(32, beta=0.4)
        >>> errors = td_errors(drawn.value).ravel()
        >>> loss = (drawn.weights * errors**2).mean()
        >>> replay.update_priorities(drawn.ids, abs(errors) + 1e-6)

    Attributes:
        value: Nested like a step. Each leaf is a new array of shape `(n, ...)`, or `(n, T, ...)`
            for `length=T`. A part that has been both None and data is an object array.
        ids: `n` int64 that name the steps for good. A sequence has that of its first step.
        weights: `n` float32 importance weights, at most 1. Without `alpha` they are all 1.
        discounts: With `n_step`, `gamma ** k` as float32 for each step, whose window has `k`
            steps. Where rewards have axes, it has as many more of length 1. Otherwise None.
        mask: With `pad=True`, `(n, T)` bools that are true at real steps. Otherwise None.
    """

    value: Any
    ids: NDArray[np.int64]
    weights: NDArray[np.float32]
    discounts: NDArray[np.float32] | None
    mask: NDArray[np.bool_] | None = None

    def to_torch(self, device: Any = None) -> "Draw":
        """This draw with tensors for everything but `ids`, which stay an array.

        On the CPU they share this draw's memory. Text and object arrays stay as they are.

        Example:
            >>> drawn = replay.draw(32).to_torch("cuda")
        """
        value, *others = to_torch((self.value, self.weights, self.discounts, self.mask), device)
        return Draw(value, self.ids, *others)

    def _as_columns(self) -> tuple[Any, dict[str, Any]]:
        further = {"draw_id": self.ids, "draw_weight": self.weights}
        further |= {"draw_discount": self.discounts, "draw_mask": self.mask}
        return self.value, {name: leaf for name, leaf in further.items() if leaf is not None}


def checked_terms(
    options: Options, n: Any, beta: Any, n_step: NStep | None, length: Any, pad: Any
) -> tuple[int, float, NStep | None, int | None, bool]:
    """The arguments of a draw, if a buffer with `options` can make it."""
    n, beta = checked_int(n, "n", least=0), checked_real(beta, "beta")
    if pad is not False and not isinstance(pad, bool | np.bool_):
        raise TypeError(f"pad={pad!r} must be True or False. The padding is always zeros")
    if pad and length is None:
        raise ValueError("pad=True pads sequences: give their length too")
    if n_step is None and length is None:
        return n, beta, None, None, False
    if not isinstance(n_step, NStep | None):
        raise TypeError(f"n_step={n_step!r} must be an NStep, such as ow.NStep(3, gamma=0.99)")
    if options.order is None:
        raise ValueError(
            f"{'length' if n_step is None else 'n_step'} needs to know which step follows which: "
            'make the buffer with order=("episode", "t"), and give each step those keys'
        )
    length = None if length is None else checked_int(length, "length", least=1)
    return n, beta, n_step, length, bool(pad)


def pick(table: Table, count: int) -> Indices:
    starts = table.selector.pick(count)
    if starts is None:
        raise Empty("every step in the replay buffer has priority 0, so none can be drawn")
    return starts


def draw(
    table: Table, count: int, beta: float, n_step: NStep | None, length: int | None, pad: bool
) -> Draw:
    links, discounts, lengths, mask = table.links, None, None, None
    if links is None or (n_step is None and length is None):
        starts = pick(table, count)
        value = values.take(table, starts)
    else:
        keys = windows.ENDS if n_step is None else n_step.ends
        ends = tuple([table.storage.columns[i] for i in windows.end_columns(table.layout, keys)])
        if length is None:
            indices = starts = pick(table, count)
        elif pad:
            starts = pick(table, count)
            indices, lengths, mask = links.padded_windows(starts, length, ends)
        else:
            starts = _pick_windows(table, links, count, length, ends)
            indices = links.windows(starts, length, ends)
        if n_step is None:
            value = values.take(table, indices, lengths)
        else:
            value, discounts = _take_n_steps(table, links, indices, n_step, ends, lengths)
    weights = table.selector.weights(starts, beta)
    return Draw(value, starts + table.ring.first_id, weights, discounts, mask)


def _pick_windows(table: Table, links: StepLinks, count: int, length: int, ends: Ends) -> Indices:
    """Pick among the steps at which `length` steps in a row begin, by their priorities.

    Picks at which no window begins are thrown away, which leaves the chances of the others in
    proportion. Only when that has cost about as much as looking at every step is that done instead.
    """
    starts, tries = np.empty(0, np.int64), 2 * count + 8
    while len(starts) < count and tries <= 16 * count + table.ring.length // 8:
        picks = pick(table, tries)
        starts = np.concatenate([starts, picks[links.lengths(picks, length, ends) == length]])
        tries *= 2
    if len(starts) >= max(count, 1):
        return starts[:count]
    candidates = links.window_starts(length, ends)
    masses = table.selector.masses(candidates)
    if not masses.any():
        reason = "that begin with a priority above 0" if len(candidates) else "of one episode yet"
        raise Empty(f"the replay buffer has no {length} steps in a row {reason}")
    random = np.random.Generator(table.selector.generator)
    rest = random.choice(candidates, count - len(starts), p=masses / masses.sum())
    return np.concatenate([starts, rest])


def _take_n_steps(
    table: Table,
    links: StepLinks,
    indices: Indices,
    n_step: NStep,
    ends: Ends,
    unpadded: values.Lengths,
) -> tuple[Any, NDArray[np.float32]]:
    layout, storage = table.layout, table.storage
    plan = windows.plan(layout, n_step)
    lengths = links.lengths(indices, n_step.n, ends)
    longest = int(lengths.max(initial=1))
    steps = links.windows(indices, longest, ends)
    last = steps[..., -1]
    rows = [last if i in plan.lasts else indices for i in range(len(layout.fields))]
    columns = storage.read(storage.columns, rows, is_draw=True)
    powers = n_step.gamma ** np.arange(longest + 1)
    is_inside = np.arange(longest)[:, np.newaxis] < lengths.reshape(-1, 1, 1)
    for index in plan.rewards:
        field = layout.fields[index]
        (terms,) = storage.read([storage.columns[index]], [steps])
        terms = terms.astype(widen(terms.dtype), copy=False)
        terms = terms.reshape(indices.size, longest, prod(field.shape))
        sums = powers[:longest] @ np.where(is_inside, terms, np.zeros((), terms.dtype))
        dtype = np.promote_types(terms.dtype, np.float32) if terms.dtype.kind == "f" else np.float64
        columns[index] = sums.reshape(columns[index].shape).astype(dtype)
    discounts = powers[lengths].astype(np.float32).reshape(indices.shape + (1,) * plan.extra_axes)
    if unpadded is not None:
        clear_padding([discounts], unpadded)
    return values.as_batch(layout, columns, indices.shape, plan.summed, unpadded), discounts
