"""Recurrent batches: steps laid end to end, with one state for each sequence."""

import operator
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from obswire._errors import ShapeError
from obswire._values.arrays import (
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
    private_copy,
    unwrap,
)
from obswire._values.dtypes import list_as_array
from obswire._values.old_lists import Reading, is_plainly_column, read
from obswire._values.tree import (
    KeyPath,
    children,
    format_path,
    leaves,
    map_children,
    map_leaves,
    node_class,
)

_STEPS: KeyPath = ("steps",)
_STATE: KeyPath = ("state",)


@dataclass(frozen=True, eq=False, repr=False)
class Sequences:
    """A recurrent batch whose lengths are known to agree. Its arrays are not copied.

    Example:
        >>> ow.Sequences({"obs": np.zeros((8, 4))}, {"h": np.zeros((2, 64))}, [3, 5])
        <Sequences of 8 steps, seq_lens=[3 5]>

    Attributes:
        steps: Nested arrays or tensors with one row per step, sequence after sequence. A list
            with an entry per step, such as infos, is a leaf too.
        state: Nested arrays or tensors with one row per sequence: the state it starts from.
            Here and in `steps`, a leaf may also be None.
        seq_lens: The number of steps in each sequence. A list becomes an int64 array.

    Raises:
        ShapeError: A leaf has the wrong number of rows, or a length is not a positive integer.
    """

    # Saved messages name this class and its three arguments, so neither may ever change.
    __module__ = "obswire"

    steps: Any
    state: Any
    seq_lens: Any

    def __post_init__(self) -> None:
        if not (isinstance(self.seq_lens, np.ndarray) or is_tensor(self.seq_lens)):
            object.__setattr__(self, "seq_lens", _checked_lengths(self.seq_lens))
        self._check()

    def _check(self) -> None:
        lengths = _checked_lengths(self.seq_lens)
        total, count = int(lengths.sum()), len(lengths)
        _check_rows(self.steps, _STEPS, total, f"seq_lens sums to {total}", "step")
        _check_rows(self.state, _STATE, count, f"seq_lens has {count} entries", "sequence")

    def _counts(self) -> tuple[int, int]:
        """The number of steps, and the number of sequences."""
        lengths = as_array(self.seq_lens)
        return int(lengths.sum()), len(lengths)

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
        steps = _map_columns(partial(_pad, mask), self.steps, int(lengths.sum()), _STEPS)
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
        batches = []
        for first, last in pairwise(cuts):
            cut_steps = partial(_cut, starts[first], starts[last])
            steps = _map_columns(cut_steps, self.steps, starts[-1], _STEPS)
            state = _map_columns(partial(_cut, first, last), self.state, count, _STATE)
            batches.append(type(self)(steps, state, self.seq_lens[first:last]))
        return batches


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


def _is_column(node: Any, rows: int, path: KeyPath) -> bool:
    """Whether `node` is a leaf, or a list with an entry per step. In `state` it never is such."""
    if isinstance(node, list) and path[0] == "steps":
        return len(node) == rows and read([(node, {rows})], path, strict=True) is Reading.COLUMN
    return node_class(node.__class__) is None


def _map_columns(change: Callable[[KeyPath, Any], Any], node: Any, rows: int, path: KeyPath) -> Any:
    if _is_column(node, rows, path):
        return None if node is None else change(path, unwrap(node))
    return map_children(lambda key, child: _map_columns(change, child, rows, (*path, key)), node)


def _cut(start: int, stop: int, path: KeyPath, column: Any) -> Any:
    if is_jagged(column):
        rows = list(column.unbind()[start:stop])
        return sys.modules["torch"].nested.as_nested_tensor(rows, layout=column.layout)
    return column[start:stop]


def _pad(mask: NDArray[np.bool_], path: KeyPath, column: Any) -> Any:
    name = _name(path)
    if is_jagged(column):
        raise ShapeError(f"{name} is {describe(column)}: pad its rows, as with to_padded_tensor")
    if isinstance(column, list):
        if not all(isinstance(entry, int | float | np.number | np.bool_) for entry in column):
            entries = np.full(mask.shape, None)
            entries[mask] = object_array(map_leaves(private_copy, column))
            return entries
        column = list_as_array(column, name)
    shape = (*mask.shape, *column.shape[1:])
    if is_tensor(column):
        padded = column.new_zeros(shape)
    else:
        padded = (np.ma if is_masked(column) else np).zeros(shape, column.dtype)
    padded[mask] = column
    return padded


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


def _check_rows(node: Any, path: KeyPath, rows: int, because: str, unit: str) -> None:
    if _is_column(node, rows, path):
        if node is None or isinstance(node, list) or count_rows(node) == rows:
            return
    elif not (isinstance(node, list) and _lists_entries(node, path)):
        for key, child in children(node) or ():
            _check_rows(child, (*path, key), rows, because, unit)
        return
    found = f"has {count_rows(node)} rows" if has_rows(node) else f"is {describe(node)}"
    raise ShapeError(
        f"{_name(path)} {found}, but {because}: "
        f"give an array or tensor whose first axis has one row per {unit}"
    )


def _lists_entries(node: list[Any], path: KeyPath) -> bool:
    """Whether `node` can only be meant as a column, unlike `[]` or `[None, None]` for no state."""
    has_content = path[0] == "steps" and any(
        isinstance(e, Mapping | int | float | str | np.generic) for e in node
    )
    return has_content and is_plainly_column(node, path)
