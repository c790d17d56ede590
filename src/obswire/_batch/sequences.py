"""Recurrent batches: steps laid end to end, with one state for each sequence."""

import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from obswire._batch.lists import is_scalar, may_have_rows, read_batch, tuple_advice
from obswire._errors import ShapeError
from obswire._tree.arrays import (
    as_array,
    as_tensor,
    count_rows,
    describe,
    dtype_of,
    has_rows,
    is_array,
    is_jagged,
    is_masked,
    is_tensor,
    object_array,
    unwrap,
)
from obswire._tree.dtypes import NUMBERS, fits, list_as_array
from obswire._tree.narrow_floats import widen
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
_Index = slice | NDArray[np.int64]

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

    Its length, its iteration and its indices all go by sequence.

    Example:
        >>> ow.Sequences({"obs": np.zeros((8, 4))}, {"h": np.zeros((2, 64))}, [3, 5])
        <Sequences of 8 steps, seq_lens=[3 5]>

    Attributes:
        steps: Nested arrays or tensors with one row per step, sequence after sequence. A list
            of rows, such as infos, is a leaf too.
        state: Nested arrays or tensors with one row per sequence: the state it starts from.
            A list of texts or numbers becomes an array. Here and in `steps`, a leaf may be None.
        seq_lens: The number of steps in each sequence, which may be 0. A list becomes an int64
            array.

    Raises:
        ShapeError: A leaf has the wrong number of rows, a length is negative or no integer, or a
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
            fields["state"] = _with_arrays(state, _STATE)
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

    def __len__(self) -> int:
        return len(self.seq_lens)

    def __iter__(self) -> Iterator[Self]:
        return self._slices(range(len(self) + 1))

    def __getitem__(self, index: Any) -> Self:
        """The sequences at an int, a slice, some indices or a mask. An int gives a batch of one.

        An int and a slice without a step give views. Any other index gives copies.

        Example:
            >>> batch = ow.Sequences(np.arange(6), {"reward": np.array([1, 0, 1])}, [1, 2, 3])
            >>> batch[batch.state["reward"] > 0].steps.tolist()
            [0, 3, 4, 5]
        """
        if isinstance(index, slice) and (span := range(len(self))[index]).step == 1:
            return next(self._slices([span.start, span.start + len(span)]))
        chosen = _chosen(index, len(self))
        if chosen.ndim == 0:
            return self[chosen : chosen + 1]
        starts = self._starts()
        lengths = np.diff(starts)[chosen]
        shifts = starts[chosen] - (lengths.cumsum() - lengths)
        rows = np.arange(lengths.sum()) + shifts.repeat(lengths)
        return self._part(chosen, rows, len(rows), _row_lists(self.steps, int(starts[-1])))

    def _starts(self) -> NDArray[np.int64]:
        """The first step of each sequence, and then the number of steps."""
        return np.concatenate([[0], as_array(self.seq_lens).cumsum(dtype=np.int64)])

    def _slices(self, cuts: Iterable[int]) -> Iterator[Self]:
        """Views of the sequences from each of `cuts` to the next."""
        starts = self._starts()
        row_lists = _row_lists(self.steps, int(starts[-1]))
        for first, last in pairwise(cuts):
            start, stop = int(starts[first]), int(starts[last])
            yield self._part(slice(first, last), slice(start, stop), stop - start, row_lists)

    def _part(self, chosen: _Index, rows: _Index, count: int, row_lists: set[KeyPath]) -> Self:
        """The `chosen` sequences, whose `count` steps are at `rows`."""
        steps = _map_columns(partial(_cut, rows), self.steps, row_lists, _STEPS)
        state = _map_columns(partial(_cut, chosen), self.state, set(), _STATE)
        return type(self)(_unmistakable(steps, count, row_lists), state, self.seq_lens[chosen])

    def padded(
        self, value: Any = 0, *, side: Literal["left", "right"] = "right", length: int | None = None
    ) -> tuple[Any, Any]:
        """`(steps, mask)`, batch-major, in new writable memory.

        Each leaf has the shape `(sequences, length, ...)`. A list of numbers becomes such an
        array, and any other list an object array that is padded with None. `mask` is
        `(sequences, length)` and true at real steps; it is a tensor if a leaf is.

        Example:
            >>> batch = ow.Sequences(np.array([1, 2, 3]), None, [2, 1])
            >>> batch.padded(-1, side="left", length=3)[0].tolist()
            [[-1, 1, 2], [-1, -1, 3]]

        Args:
            value: What to pad with; or a dict with that for some keys of `steps`, and then the
                others get 0. For a number, arrays of text get empty texts.
            side: Where the padding goes.
            length: By default, that of the longest sequence.

        Raises:
            ShapeError: A sequence is longer than `length`, or a leaf cannot hold `value`.
        """
        if side not in ("left", "right"):
            raise ValueError(f"side={side!r} must be 'left' or 'right'")
        lengths = as_array(self.seq_lens)
        longest = int(lengths.max(initial=0))
        length = longest if length is None else operator.index(length)
        if length < longest:
            raise ShapeError(
                f"length={length} is less than the longest sequence's {longest} steps: give at "
                f"least that, or leave the long ones out, as in batch[batch.seq_lens <= {length}]"
            )
        places = np.arange(length)
        mask = (places if side == "right" else places[::-1]) < lengths[:, None]
        row_lists = _row_lists(self.steps, int(lengths.sum()))
        _check_padding_keys(value, self.steps, _STEPS)
        steps = _map_columns(partial(_pad, mask, value), self.steps, row_lists, _STEPS)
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
        starts, count = self._starts(), len(self)
        if isinstance(parts, Iterable) and getattr(parts, "ndim", None) != 0:
            cuts = _chosen_cuts(parts, count)
        else:
            cuts = _even_cuts(operator.index(parts), starts)  # type: ignore[arg-type]
        return list(self._slices(cuts))

    def _one_by_one(self) -> list[Any]:
        """Each sequence's rows of `steps`; or if there is a state, its own `Sequences`."""
        if self.state is not None:
            return list(self)
        starts = self._starts().tolist()
        row_lists = _row_lists(self.steps, starts[-1])
        cuts = [partial(_cut, slice(start, stop)) for start, stop in pairwise(starts)]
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


def _with_arrays(state: Any, path: KeyPath) -> Any:
    """`state` with its lists of texts or numbers as arrays. A part that has none stays as it is."""
    if isinstance(state, list) and any(map(is_scalar, state)):
        is_rows = all(entry is None or is_scalar(entry) for entry in state)
        return list_as_array(state, _name(path)) if is_rows else state
    pairs = list(children(state) or ())
    parts = {key: _with_arrays(part, (*path, key)) for key, part in pairs}
    if all(parts[key] is part for key, part in pairs):
        return state
    return map_children(lambda key, _: parts[key], state)


def _chosen(index: Any, count: int) -> NDArray[np.int64]:
    """The positions that `index` names among `count` sequences. For an int, it is 0-d."""
    if not isinstance(index, slice):
        given, index = (
            index,
            np.asarray(index) if isinstance(index, list | range) else as_array(index),
        )
        if index.shape == (0,) and index.dtype != bool:  # numpy takes an empty list for floats.
            return np.empty(0, np.int64)
        if index.ndim > 1 or index.dtype.kind not in ("iub" if index.ndim else "iu"):
            raise TypeError(
                f"the index is {describe(given)}, but Sequences take an int, a slice, indices or a "
                "mask, all by sequence. For a key, index their `steps` or `state`"
            )
    return np.asarray(np.arange(count)[index])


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
    return _rewritten(steps, row_lists, _STEPS)


def _rewritten(part: Any, row_lists: set[KeyPath], path: KeyPath) -> Any:
    """With object arrays for the lists of rows, and tuples for all other lists."""
    if path in row_lists:
        return object_array(list(part))
    if children(part) is None:
        return part
    part = tuple(part) if isinstance(part, list) else part
    return map_children(lambda key, child: _rewritten(child, row_lists, (*path, key)), part)


def _map_columns(
    change: Callable[[KeyPath, Any], Any], part: Any, row_lists: set[KeyPath], path: KeyPath
) -> Any:
    if path in row_lists or children(part) is None:
        return None if part is None else change(path, unwrap(part))
    return map_children(lambda k, child: _map_columns(change, child, row_lists, (*path, k)), part)


def _cut(rows: _Index, path: KeyPath, column: Any) -> Any:
    if is_jagged(column):
        entries = list(_cut(rows, path, column.unbind()))
        return sys.modules["torch"].nested.as_nested_tensor(entries, layout=column.layout)
    if isinstance(column, list | tuple) and not isinstance(rows, slice):
        return type(column)(column[row] for row in rows)
    return column[rows]


def _check_padding_keys(value: Any, steps: Any, path: KeyPath) -> None:
    parts = dict(children(steps) or ()) if isinstance(value, Mapping) else None
    for key in () if parts is None else value:
        if not parts or key not in parts:
            raise ShapeError(f"there is a padding value for {_name((*path, key))}, but no such key")
        _check_padding_keys(value[key], parts[key], (*path, key))


def _pad(mask: NDArray[np.bool_], value: Any, path: KeyPath, column: Any) -> Any:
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
    if (padding := _padding(value, path, dtype_of(column))) is not None:
        padded[...] = as_tensor(padding) if is_tensor(column) else padding
    padded[mask] = column
    return padded


def _padding(value: Any, path: KeyPath, dtype: np.dtype[Any]) -> NDArray[Any] | None:
    """What the leaf at `path` is padded with, or None for its zeros."""
    for key in path[1:]:
        value = value.get(key, 0) if isinstance(value, Mapping) else value
    padding = as_array(value)
    takes_numbers = widen(dtype).kind in NUMBERS or dtype.kind == "O"
    if (type(value) is int and value == 0) or (padding.dtype.kind in NUMBERS and not takes_numbers):
        return None
    if not fits(padding, dtype):
        raise ShapeError(
            f"{_name(path)} has dtype {dtype}, which cannot hold the padding {value!r}: give a "
            "dict with a value for each key that needs one, as in padded({'tokens': -100})"
        )
    return padding.astype(dtype)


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
    if lengths.min(initial=0) < 0:
        index = lengths.argmin()
        raise ShapeError(f"seq_lens[{index}] is {lengths[index]}: a length cannot be negative")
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
