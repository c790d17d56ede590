"""Recurrent batches: steps laid end to end, with one state for each sequence."""

import operator
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from obswire._batch.lists import may_have_rows, read_batch, tuple_advice
from obswire._errors import ShapeError
from obswire._tree.arrays import (
    as_array,
    as_tensor,
    count_rows,
    describe,
    has_rows,
    is_array,
    is_jagged,
    is_masked,
    is_tensor,
    object_array,
    unwrap,
)
from obswire._tree.dtypes import list_as_array
from obswire._tree.tree import (
    KeyPath,
    children,
    format_path,
    is_flat,
    leaves,
    map_children,
    private_tree,
)

_STEPS: KeyPath = ("steps",)
_STATE: KeyPath = ("state",)

is_received: ContextVar[bool] = ContextVar("is_received", default=False)
"""Whether a message is being unpickled. Its sender has checked it, by the rules of its release."""

_quick_check: Callable[[Any, Any, Any], bool] = lambda steps, state, seq_lens: False  # noqa: E731


def set_quick_check(check: Callable[[Any, Any, Any], bool]) -> None:
    """Give `Sequences` the compiled check of `_wire`, which passes usual arguments at once."""
    global _quick_check
    _quick_check = check


@dataclass(frozen=True, eq=False, repr=False, init=False)
class Sequences:
    """A recurrent batch whose lengths are known to agree. Its arrays are not copied.

    Example:
        >>> ow.Sequences({"obs": np.zeros((8, 4))}, {"h": np.zeros((2, 64))}, [3, 5])
        <Sequences of 8 steps, seq_lens=[3 5]>

    Attributes:
        steps: Nested arrays or tensors with one row per step, sequence after sequence. A list
            of rows, such as infos, is a leaf too.
        state: Nested arrays or tensors with one row per sequence: the state it starts from.
            Here and in `steps`, a leaf may also be None.
        seq_lens: The number of steps in each sequence. A list becomes an int64 array.

    Raises:
        ShapeError: A leaf has the wrong number of rows, a length is not a positive integer, or a
            list can be read both as rows and as columns.
    """

    # Saved messages name this class and its three arguments, so neither may ever change.
    __module__ = "obswire"

    steps: Any
    state: Any
    seq_lens: Any

    def __init__(self, steps: Any, state: Any, seq_lens: Any) -> None:
        if not isinstance(seq_lens, np.ndarray):
            seq_lens = _as_lengths(seq_lens)
        fields = self.__dict__  # This is much quicker than what a frozen dataclass does.
        fields["steps"], fields["state"], fields["seq_lens"] = steps, state, seq_lens
        if not (_quick_check(steps, state, seq_lens) or is_received.get()):
            self._check()

    def __post_init__(self) -> None:
        """A subclass that is a dataclass has an `__init__` of its own, which calls this."""
        Sequences.__init__(self, self.steps, self.state, self.seq_lens)

    def _check(self, was_checked: bool = False) -> None:
        """What a sender has checked needs only to add up: its release may read lists otherwise."""
        lengths = _checked_lengths(self.seq_lens)
        total, count = int(lengths.sum()), len(lengths)
        if not (was_checked and may_have_rows(self.steps, total)):
            row_lists = _row_lists(self.steps, total)
            _check_rows(self.steps, _STEPS, total, row_lists, f"seq_lens sums to {total}")
        _check_rows(self.state, _STATE, count, set(), f"seq_lens has {count} entries")

    def _count_steps(self) -> int:
        return int(as_array(self.seq_lens).sum())

    def __reduce__(self) -> tuple[type[Self], tuple[Any, Any, Any]]:
        self._check()  # Its parts may have changed, and it is the sender who must hear of that.
        return type(self), (self.steps, self.state, self.seq_lens)

    def __repr__(self) -> str:
        lengths = as_array(self.seq_lens)
        return f"<Sequences of {lengths.sum()} steps, seq_lens={lengths}>"

    def padded(self) -> tuple[Any, Any]:
        """`(steps, mask)`, batch-major, in new writable memory.

        Each leaf has the shape `(sequences, longest, ...)`, with zeros after a sequence ends.
        A list of numbers becomes such an array, and any other list an object array with None
        there. `mask` is `(sequences, longest)` and true at real steps; it is a tensor if a leaf is.

        Example:
            >>> ow.Sequences(np.array([1, 2, 3]), None, [2, 1]).padded()[0].tolist()
            [[1, 2], [3, 0]]
        """
        lengths = as_array(self.seq_lens)
        mask = np.arange(int(lengths.max(initial=0))) < lengths[:, None]
        row_lists = _row_lists(self.steps, int(lengths.sum()))
        steps = _map_columns(partial(_pad, mask), self.steps, row_lists, _STEPS)
        tensor = next((leaf for _, leaf in leaves(steps) if is_tensor(leaf)), None)
        return steps, mask if tensor is None else as_tensor(mask).to(tensor.device)

    def split(self, parts: int | Sequence[int]) -> list[Self]:
        """Batches of views, in order, cut between sequences.

        Example:
            >>> batch = ow.Sequences(np.zeros(12), None, [6, 2, 2, 2])
            >>> [part.seq_lens.tolist() for part in batch.split(2)]
            [[6], [2, 2, 2]]
            >>> [part.seq_lens.tolist() for part in batch.split([2, 3])]
            [[6, 2], [2], [2]]

        Args:
            parts: How many batches to make, with similar numbers of steps. Or else, as in
                `np.split`, the indices of the sequences that each begin another batch.

        Raises:
            ShapeError: A batch would be empty.
        """
        lengths = as_array(self.seq_lens).astype(np.int64)
        starts, count = np.concatenate([[0], lengths.cumsum()]), len(lengths)
        if isinstance(parts, Iterable) and getattr(parts, "ndim", None) != 0:
            cuts = _chosen_cuts(parts, count)
        else:
            cuts = _even_cuts(operator.index(parts), starts)  # type: ignore[arg-type]
        batches, row_lists = [], _row_lists(self.steps, int(starts[-1]))
        for first, last in pairwise(cuts):
            cut_steps = partial(_cut, starts[first], starts[last])
            steps = _map_columns(cut_steps, self.steps, row_lists, _STEPS)
            steps = _unmistakable(steps, int(starts[last] - starts[first]), row_lists)
            state = _map_columns(partial(_cut, first, last), self.state, set(), _STATE)
            batches.append(type(self)(steps, state, self.seq_lens[first:last]))
        return batches

    def _one_by_one(self) -> list[Any]:
        """Each sequence's rows of `steps`; or if there is a state, its own `Sequences`."""
        if self.state is not None:
            return self.split(len(self.seq_lens))
        starts = [0, *accumulate(as_array(self.seq_lens).tolist())]
        row_lists = _row_lists(self.steps, starts[-1])
        cuts = [partial(_cut, start, stop) for start, stop in pairwise(starts)]
        return [_map_columns(cut, self.steps, row_lists, _STEPS) for cut in cuts]


def replace_sequences(
    change: Callable[[KeyPath, Sequences], Any], value: Any, path: KeyPath = ()
) -> Any:
    """`value` with each `Sequences` in it changed. A part that has none stays the same object."""
    if isinstance(value, Sequences):
        return change(path, value)
    if is_flat(value) or (type(value) is list and all(map(is_flat, value))):
        return value
    if not (pairs := list(children(value) or ())):
        return value
    parts = {key: replace_sequences(change, part, (*path, key)) for key, part in pairs}
    if all(parts[key] is part for key, part in pairs):
        return value
    return map_children(lambda key, _: parts[key], value)


def _chosen_cuts(indices: Iterable[Any], count: int) -> list[int]:
    cuts = [0, *map(operator.index, indices), count]
    if any(first >= last for first, last in pairwise(cuts)):
        raise ShapeError(
            f"cannot split {count} sequences at {cuts[1:-1]}: "
            f"give rising indices from 1 to {count - 1}, so that no part is empty"
        )
    return cuts


def _even_cuts(parts: int, starts: NDArray[np.int64]) -> list[int]:
    """`starts` has the first step of each sequence, and then the number of steps."""
    count = len(starts) - 1
    if not 1 <= parts <= count:
        raise ShapeError(
            f"cannot split {count} sequences into {parts} parts: ask for at least one "
            "part, and for no more parts than sequences"
        )
    middles = (starts[:-1] + starts[1:]) / 2
    cuts = [0]
    for part in range(1, parts + 1):
        nearest = int(middles.searchsorted(starts[-1] * part / parts, "right"))
        cuts.append(min(max(nearest, cuts[-1] + 1), count - (parts - part)))
    return cuts


def _row_lists(steps: Any, count: int) -> set[KeyPath]:
    return {(*_STEPS, *path) for path in read_batch(steps, count, "steps").row_lists}


def _unmistakable(steps: Any, count: int, row_lists: set[KeyPath]) -> Any:
    """`steps`, which were cut from a batch with `row_lists`, written so as to be read likewise."""
    with suppress(ShapeError):
        if _row_lists(steps, count) == row_lists:
            return steps

    def rewrite(part: Any, path: KeyPath) -> Any:
        if path in row_lists:
            return object_array(list(part))
        if children(part) is None:
            return part
        part = tuple(part) if isinstance(part, list) else part
        return map_children(lambda key, child: rewrite(child, (*path, key)), part)

    return rewrite(steps, _STEPS)


def _map_columns(
    change: Callable[[KeyPath, Any], Any], part: Any, row_lists: set[KeyPath], path: KeyPath
) -> Any:
    if path in row_lists or children(part) is None:
        return None if part is None else change(path, unwrap(part))
    return map_children(lambda k, child: _map_columns(change, child, row_lists, (*path, k)), part)


def _cut(start: int, stop: int, path: KeyPath, column: Any) -> Any:
    if is_jagged(column):
        rows = list(column.unbind()[start:stop])
        return sys.modules["torch"].nested.as_nested_tensor(rows, layout=column.layout)
    return column[start:stop]


def _pad(mask: NDArray[np.bool_], path: KeyPath, column: Any) -> Any:
    name = _name(path)
    if is_jagged(column):
        raise ShapeError(f"{name} is {describe(column)}: pad its rows, as with to_padded_tensor")
    if isinstance(column, list | tuple):
        if not all(isinstance(entry, int | float | np.number | np.bool_) for entry in column):
            entries = np.full(mask.shape, None)
            entries[mask] = object_array(private_tree(list(column)))
            return entries
        column = list_as_array(column, name)
    shape = (*mask.shape, *column.shape[1:])
    if is_tensor(column):
        padded = column.new_zeros(shape)
    else:
        padded = (np.ma if is_masked(column) else np).zeros(shape, column.dtype)
    padded[mask] = column
    return padded


def _as_lengths(seq_lens: Any) -> Any:
    if type(seq_lens) is list and set(map(type, seq_lens)) == {int}:
        return np.array(seq_lens, np.int64)
    return seq_lens if is_tensor(seq_lens) else _checked_lengths(seq_lens)


def _checked_lengths(seq_lens: Any) -> Any:
    lengths = as_array(seq_lens) if is_array(seq_lens) else np.asarray(seq_lens)
    # numpy takes an empty list for floats.
    is_integers = lengths.dtype.kind in "iu" or not (lengths.size or has_rows(seq_lens))
    if lengths.ndim != 1 or not is_integers:
        raise ShapeError(
            f"seq_lens has shape {lengths.shape} and dtype {lengths.dtype}: "
            "give one integer for each sequence"
        )
    if lengths.min(initial=1) < 1:
        index = lengths.argmin()
        raise ShapeError(f"seq_lens[{index}] is {lengths[index]}: a sequence has at least 1 step")
    return lengths.astype(np.int64, copy=False)


def _name(path: KeyPath) -> str:
    return format_path(path[1:], str(path[0]))


def _check_rows(
    part: Any, path: KeyPath, rows: int, row_lists: set[KeyPath], why: str, advice: str = ""
) -> None:
    if path in row_lists:
        if len(part) == rows:
            return
    elif (pairs := children(part)) is not None:
        for key, child in pairs:
            advice = advice or (tuple_advice(part, (key,)) if path[0] == "steps" else "")
            _check_rows(child, (*path, key), rows, row_lists, why, advice)
        return
    elif part is None or count_rows(part) == rows:
        return
    found = f"has {count_rows(part)} rows" if has_rows(part) else f"is {describe(part)}"
    raise ShapeError(
        f"{_name(path)} {found}, but {why}: give an array or tensor whose first axis has one row "
        f"per {'step' if path[0] == 'steps' else 'sequence'}{advice}"
    )
