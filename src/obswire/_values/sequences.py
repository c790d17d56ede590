"""Recurrent batches: steps laid end to end, with one state for each sequence."""

import operator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

import numpy as np

from obswire._errors import ShapeError
from obswire._values.arrays import as_array, as_tensor, describe, has_rows, is_tensor
from obswire._values.tree import format_path, leaves, map_leaves


@dataclass(frozen=True, eq=False, repr=False)
class Sequences:
    """A recurrent batch whose lengths are known to agree. Its arrays are not copied.

    Attributes:
        steps: Nested arrays or tensors with one row per step, sequence after sequence.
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
        if not has_rows(self.seq_lens):
            object.__setattr__(self, "seq_lens", _checked_lengths(self.seq_lens))
        self._check()

    def _check(self) -> None:
        lengths = _checked_lengths(self.seq_lens)
        total, count = int(lengths.sum()), len(lengths)
        _check_rows(self.steps, "steps", total, f"seq_lens sums to {total}", "step")
        _check_rows(self.state, "state", count, f"seq_lens has {count} entries", "sequence")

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
        `mask` is `(sequences, longest)` and true at real steps; it is a tensor if a leaf is.
        """
        lengths = as_array(self.seq_lens)
        mask = np.arange(int(lengths.max(initial=0))) < lengths[:, None]

        def pad(leaf: Any) -> Any:
            if leaf is None:
                return None
            shape = (*mask.shape, *leaf.shape[1:])
            padded = leaf.new_zeros(shape) if is_tensor(leaf) else np.zeros(shape, leaf.dtype)
            padded[mask] = leaf
            return padded

        steps = map_leaves(pad, self.steps)
        tensor = next((leaf for _, leaf in leaves(steps) if is_tensor(leaf)), None)
        return steps, mask if tensor is None else as_tensor(mask).to(tensor.device)

    def split(self, parts: int) -> list[Self]:
        """`parts` batches of views, in order, cut between sequences into similar step counts.

        No part is empty, so more parts than sequences is a `ShapeError`.
        """
        parts, count = operator.index(parts), len(self.seq_lens)
        if not 1 <= parts <= count:
            raise ShapeError(
                f"cannot split {count} sequences into {parts} parts: ask for at least one "
                "part, and for no more parts than sequences"
            )
        lengths = as_array(self.seq_lens).astype(np.int64)
        starts = np.concatenate([[0], lengths.cumsum()])
        middles = starts[:-1] + lengths / 2
        cuts = [0]
        for part in range(1, parts + 1):
            nearest = int(middles.searchsorted(starts[-1] * part / parts, "right"))
            cuts.append(min(max(nearest, cuts[-1] + 1), count - (parts - part)))
        return [
            type(self)(
                _rows(self.steps, starts[first], starts[last]),
                _rows(self.state, first, last),
                self.seq_lens[first:last],
            )
            for first, last in pairwise(cuts)
        ]


def _rows(value: Any, start: int, stop: int) -> Any:
    return map_leaves(lambda leaf: None if leaf is None else leaf[start:stop], value)


def _checked_lengths(seq_lens: Any) -> Any:
    lengths = as_array(seq_lens) if is_tensor(seq_lens) else np.asarray(seq_lens)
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


def _check_rows(value: Any, root: str, rows: int, because: str, unit: str) -> None:
    for path, leaf in leaves(value):
        if leaf is None or (has_rows(leaf) and len(leaf) == rows):
            continue
        found = f"has {len(leaf)} rows" if has_rows(leaf) else f"is {describe(leaf)}"
        raise ShapeError(
            f"{format_path(path, root)} {found}, but {because}: "
            f"give an array or tensor whose first axis has one row per {unit}"
        )
