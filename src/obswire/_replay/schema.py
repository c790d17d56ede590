"""Checking steps as a buffer would, in a process that has no buffer."""

from collections.abc import Iterator
from dataclasses import replace
from hashlib import blake2b
from typing import Any

from obswire._replay import tables, values
from obswire._replay.adding import Priorities
from obswire._replay.buffer import ReplayBuffer
from obswire._replay.options import Options
from obswire._replay.reading import Steps, read_steps
from obswire._replay.structure import leaves_at
from obswire._replay.survey import Incoming, survey
from obswire._tree.arrays import as_array

_MOST_READ = 1024


class StepChecker:
    """The keys, shapes and dtypes of the steps seen so far. It never changes.

    Attributes:
        empty: A buffer without steps that has this layout, or None before the first step.
        version: How many times it has been widened.
    """

    def __init__(self, empty: ReplayBuffer | None = None, version: int = 0) -> None:
        self.empty, self.version = empty, version
        self._table = None if empty is None else empty._table

    def fits(self, value: Any, batched: bool) -> int:
        """How many steps `value` has, if they plainly fit; otherwise -1. This is compiled."""
        return -1 if self._table is None else self._table.fits(value, batched)

    def widened(self, options: Options, steps: Incoming) -> tuple["StepChecker", int]:
        """The schema that has `steps` too, which may be this one, and how many they are.

        Raises:
            ShapeError, TypeError, ValueError, CapacityError: As a buffer with `options` would.
        """
        if self._table is None:
            survey(None, options, steps)
        small = replace(options, steps=1, max_bytes=None, alpha=None, compress=False)
        layout, count = survey(self._table, small, steps)
        if layout is None or (self._table is not None and layout is self._table.layout):
            return self, count
        empty = ReplayBuffer(**vars(small))
        empty._table = tables.create(layout, layout.room(), empty._guard.generator)
        return StepChecker(empty, self.version + 1), count

    def read(self, steps: Any) -> Steps:
        """Whether what `extend` was given is columns, or an iterable of steps."""
        like = None if self._table is None else self._table.layout.like
        return read_steps(steps, like)

    @property
    def step_bytes(self) -> int:
        return 0 if self._table is None else sum(f.nbytes for f in self._table.layout.fields)

    def episode_hashes(self, value: Any, batched: bool) -> list[int]:
        """For each step of a `value` that fits, a number that only its episode decides."""
        assert self._table is not None and self._table.layout.order is not None
        layout = self._table.layout
        keys = [
            [
                int(key) if isinstance(key, float) else key
                for leaf in leaves_at(layout.structure, value, layout.fields[index].path, batched)
                for key in as_array(leaf).ravel().tolist()
            ]
            for index in self._table.layout.order[:-1]
        ]
        names = (repr(episode).encode() for episode in zip(*keys, strict=True))
        return [int.from_bytes(blake2b(name, digest_size=8).digest()) for name in names]


def chunks_of(buffer: ReplayBuffer) -> Iterator[tuple[Any, Priorities]]:
    """The steps of `buffer` as batches, oldest first, each with its priorities."""
    for layout, columns, priorities in buffer._chunks(_MOST_READ):
        yield values.as_batch(layout, columns, (len(columns[0]),)), priorities
