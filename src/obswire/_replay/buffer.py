"""`ReplayBuffer`: the newest steps, within a fixed budget. Pickles name this module."""

import operator
import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from obswire._errors import Empty
from obswire._replay import storage as store
from obswire._replay.budget import Budget, admit
from obswire._replay.native import Nest, Ring
from obswire._replay.schema import fields_of, links_of, read_rows, widened
from obswire._units import format_size, parse_size
from obswire._values.arrays import describe, is_array
from obswire._values.lent import Lent
from obswire._values.tree import children

_FORMAT = 1


class ReplayBuffer:
    """A private store of the newest steps, to sample from. The oldest step leaves first.

    A step is arrays, tensors and numbers, nested in dicts, tuples, lists and dataclasses. The
    first one fixes the keys and shapes, and takes the buffer's memory. Dtypes promote as in numpy,
    so that no value is ever truncated. Threads may share a buffer, but none may add to it while
    it is being pickled.

    Args:
        steps: The most steps to hold.
        max_bytes: The most memory to take, as bytes or a string such as "2GiB". Give this,
            `steps`, or both.
        next_of: Keys that repeat another step's data, such as `{"next_obs": "obs"}`. Equal
            observations are then stored once. They are compared byte for byte, so steps may
            come from any actor in any order, and no sample is changed.
        seed: Makes `sample` repeatable.

    Raises:
        CapacityError: The machine or container cannot hold `max_bytes`. What `steps` costs is
            known, and checked, at the first step.
    """

    def __init__(
        self,
        *,
        steps: int | None = None,
        max_bytes: int | str | None = None,
        next_of: Mapping[Any, Any] | None = None,
        seed: int | None = None,
    ) -> None:
        if steps is None and max_bytes is None:
            raise ValueError(
                'a replay buffer needs a limit, such as steps=10**5 or max_bytes="2GiB"'
            )
        self._budget = Budget(
            None if steps is None else _count(steps, "steps", least=1),
            None if max_bytes is None else parse_size(max_bytes, "max_bytes"),
        )
        self._links = links_of(next_of)
        self._random = np.random.Generator(np.random.PCG64(seed))
        self._lock = threading.Lock()
        self._ring: Ring | None = None
        if self._budget.max_bytes is not None:
            admit(self._budget.max_bytes, f"max_bytes={max_bytes!r}", "lower max_bytes")

    def __len__(self) -> int:
        return 0 if self._ring is None else self._ring.length

    @property
    def nbytes(self) -> int:
        """The memory taken, with all bookkeeping: 0 at first, and never over `max_bytes`."""
        with self._lock:
            return 0 if self._ring is None else store.nbytes_of(self._ring)

    def append(self, step: Any) -> None:
        """Copy in one step, or a `Batch` that holds one. After an error, nothing has changed.

        Raises:
            ShapeError: Its keys or shapes differ from those of the first step.
            TypeError: It holds an object that is not plain data.
            CapacityError: It is the first step, and the machine cannot hold a buffer of them.
        """
        step = _value_of(step)
        with self._lock:
            if self._ring is None or not self._ring.put(step, False):
                self._adapt({"step": step}, batched=False).put(step, False)

    def extend(self, steps: Any) -> None:
        """Copy in many steps, oldest first. It raises what `append` does.

        Args:
            steps: A value or `Batch` that is nested like a step, and whose arrays have a row for
                each step; or a list or iterator of what `append` takes. After an error nothing
                has changed, except that the steps that an iterator gave before it are stored.
        """
        steps = _value_of(steps)
        if isinstance(steps, list) and self._lists_steps(steps):
            self._extend_by_list([_value_of(step) for step in steps])
        elif children(steps) is not None or is_array(steps):
            self._extend_by_columns(steps)
        elif isinstance(steps, Iterable):
            for step in steps:
                self.append(step)
        else:
            raise TypeError(
                f"steps is {describe(steps)}: give arrays with a row for each step, or an iterable"
            )

    def sample(self, n: int) -> Any:
        """`n` steps drawn uniformly with replacement, nested like a step.

        Each leaf is a new, writable numpy array with `n` rows.

        Raises:
            Empty: The buffer has no steps yet.
        """
        n = _count(n, "n", least=0)
        with self._lock:
            if self._ring is None or self._ring.length == 0:
                raise Empty("the replay buffer has no steps to sample yet: check len() first")
            return self._ring.take(self._random.integers(self._ring.length, size=n))

    def __repr__(self) -> str:
        return f"<ReplayBuffer of {len(self):,} steps in {format_size(self.nbytes)}>"

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:
            return {
                "format": _FORMAT,
                "options": asdict(self._budget) | {"next_of": self._links},
                "random": self._random.bit_generator.state,
                "store": None if self._ring is None else store.save(self._ring),
            }

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        if state["format"] != _FORMAT:
            raise ValueError(
                f"this replay buffer was saved in format {state['format']}, and this release of "
                f"obswire reads format {_FORMAT}: upgrade obswire"
            )
        ReplayBuffer.__init__(self, **state["options"])
        self._random.bit_generator.state = state["random"]
        self._ring = None if state["store"] is None else store.load(state["store"])

    def _lists_steps(self, items: list[Any]) -> bool:
        """Whether `items` are steps, rather than the columns of steps that are themselves lists."""
        if not items or isinstance(items[0], Lent):
            return True
        if self._ring is None:
            return all(children(item) is not None for item in items)
        return not _is_nested_like(self._ring.nest, items)

    def _extend_by_list(self, steps: Sequence[Any]) -> None:
        with self._lock:
            if not steps:
                return
            ring = self._ring
            if ring is None or not all(map(ring.fits, steps)):
                ring = self._adapt({f"steps[{i}]": s for i, s in enumerate(steps)}, batched=False)
            for step in steps:
                ring.put(step, False)

    def _extend_by_columns(self, steps: Any) -> None:
        with self._lock:
            if self._ring is None or not self._ring.put(steps, True):
                rows = read_rows(self._nest_for(steps), steps, "steps", batched=True)
                if any(map(len, rows.values())):
                    self._adapt({"steps": steps}, batched=True).put(steps, True)

    def _nest_for(self, first: Any) -> Nest:
        return Nest(first) if self._ring is None else self._ring.nest

    def _adapt(self, values: Mapping[str, Any], *, batched: bool) -> Ring:
        """Make or widen the ring so that it takes all `values`, or raise and change nothing.

        The keys of `values` are what errors call them.
        """
        nest = self._nest_for(next(iter(values.values())))
        rows = {name: read_rows(nest, v, name, batched=batched) for name, v in values.items()}
        if self._ring is None:
            layout = store.Layout.linking(fields_of(next(iter(rows.values()))), self._links)
        else:
            layout = store.layout_of(self._ring)
        for name, arrays in rows.items():
            layout = replace(
                layout, fields=[widened(f, arrays[f.path], name) for f in layout.fields]
            )
        for field, dtype in zip(layout.fields, layout.stored_dtypes(), strict=True):
            for name, arrays in rows.items():
                store.check_exact(arrays[field.path], field, dtype, name)
        if self._ring is None:
            self._ring = store.create(nest, layout, self._budget)
        else:
            store.widen(self._ring, layout, self._budget)
        return self._ring


def _value_of(item: Any) -> Any:
    return item.value if isinstance(item, Lent) else item


def _is_nested_like(nest: Nest, value: Any) -> bool:
    parts = zip(nest.keys, nest.parts, strict=True)
    return nest.matches(value) and all(
        _is_nested_like(part, nest.child(value, key)) for key, part in parts
    )


def _count(number: Any, name: str, *, least: int) -> int:
    if isinstance(number, bool) or not hasattr(number, "__index__"):
        raise TypeError(f"{name}={number!r} is {describe(number)}: give an int")
    if number < least:
        raise ValueError(f"{name}={number!r} must be at least {least}")
    return operator.index(number)
