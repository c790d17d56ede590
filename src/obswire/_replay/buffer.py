"""`ReplayBuffer`: the newest steps, within a fixed budget. Pickles name this module."""

import copyreg
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import partial
from itertools import repeat
from typing import Any, Self, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike, NDArray

from obswire._batch.lent import Lent
from obswire._batch.tables.writing import Tabular
from obswire._errors import Empty, ShapeError
from obswire._replay import adding, draws, migration, saving, tables, values
from obswire._replay.adding import Priorities
from obswire._replay.arrow import ArrowSteps
from obswire._replay.budget import admit
from obswire._replay.draws import Draw, NStep
from obswire._replay.layout import TableLayout, chunk_rows
from obswire._replay.native import Table
from obswire._replay.options import (
    Options,
    checked_ids,
    checked_int,
    checked_priorities,
)
from obswire._replay.processes import Guard
from obswire._replay.reading import read_steps
from obswire._replay.streams import Stream
from obswire._replay.survey import Incoming, survey
from obswire._tree.arrays import describe
from obswire._units import format_size

_MOST_READ = 256  # Steps that are read at once for a loop over the buffer.


class ReplayBuffer(Tabular):
    """A private store of the newest steps, to draw from. The oldest step leaves first.

    A step is arrays, tensors and numbers, nested in dicts, tuples, lists and dataclasses. The
    first one fixes the keys and shapes, and takes the buffer's memory. Dtypes promote as in numpy,
    so that no value is ever truncated. Threads may share a buffer. A pickle or a copy has it
    as it was at one instant, and a loop over it gives each step once, oldest first.

    Example:
        >>> replay = ReplayBuffer(max_bytes="2GiB", alpha=0.6, order=("episode", "t"),
        ...                       frames={"obs": 0, "next_obs": 0}, compress=True)
        >>> replay.extend(steps)
        >>> drawn = replay.draw(32, beta=0.4, n_step=NStep(3, gamma=0.99))
        >>> replay.update_priorities(drawn.ids, learn(drawn.value, drawn.weights, drawn.discounts))

    Args:
        steps: The most steps to hold.
        max_bytes: The most memory to take, as bytes or a string such as "2GiB". Give this,
            `steps`, or both.
        next_of: Keys that repeat another step's data, such as `{"next_obs": "obs"}`. Equal
            observations are then stored once. They are compared byte for byte, so steps may
            come from any actor in any order, and no draw is changed.
        seed: Makes draws repeatable.
        alpha: Steps are drawn in proportion to `priority ** alpha`. With None, uniformly.
        order: The keys of a step's episode and time. Its successor is the step with the same
            episode and the next time, whenever that arrives. `n_step` and `length` need this.
            A list of keys names an episode together, as in `(["run", "actor", "episode"], "t")`.
        frames: Keys whose leaves are stacks of frames, each with the axis of the stack. Equal
            frames are stored once, and are compared as for `next_of`.
        compress: Store leaves and frames of 1 KiB or more in LZ4, which is lossless.
        dtypes: Keys with the dtype to store them in. Floats may be rounded to it, and any other
            value that it cannot hold is refused.
        fill: Keys with the value to store for None, so that their draws stay plain arrays.
        optional: A key or a list of keys. At and under these, a key that a step lacks is None.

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
        alpha: float | None = None,
        order: tuple[Any, Any] | None = None,
        frames: Mapping[Any, int] | None = None,
        compress: bool = False,
        dtypes: Mapping[Any, DTypeLike] | None = None,
        fill: Mapping[Any, Any] | None = None,
        optional: Any = None,
    ) -> None:
        self._options = Options.checked(
            steps=steps,
            max_bytes=max_bytes,
            next_of=next_of,
            alpha=alpha,
            order=order,
            frames=frames,
            compress=compress,
            dtypes=dtypes,
            fill=fill,
            optional=optional,
        )
        self._guard = Guard(seed)
        self._lock = self._guard.lock
        self._table: Table | None = None
        if self._options.max_bytes is not None:
            admit(self._options.max_bytes, f"max_bytes={max_bytes!r}", "lower max_bytes")

    def __len__(self) -> int:
        return 0 if self._table is None else self._table.ring.length

    @property
    def nbytes(self) -> int:
        """The memory taken, with all bookkeeping: 0 at first, and never over `max_bytes`."""
        with self._lock:
            return 0 if self._table is None else tables.nbytes_of(self._table)

    def append(self, step: Any, *, priority: float | None = None) -> None:
        """Copy in one step, or a `Batch` that holds one. After an error, nothing has changed.

        The default `priority` is the highest given so far, or 1 before any above 0.

        Example:
            >>> replay.append({"obs": obs, "action": 1, "reward": 0.5}, priority=2.0)

        Raises:
            ShapeError: Its keys or shapes differ from those of the first step, or it is so much
                larger that many steps would have to leave.
            TypeError: It holds an object that is not plain data.
            ValueError: The priority is bad, or a step with its episode and time is held already.
            CapacityError: The machine cannot give the memory that the buffer needs for it.
        """
        if type(step) is not dict and isinstance(step, Lent):
            step = step.value
        given = None if priority is None else self._priorities(priority, "priority")
        with self._lock:
            if self._guard.saves:
                self._guard.wait_for_saves()
            if self._table is None or not self._table.put(step, False, given):
                self._adapt_and_put(Incoming([step], "step"), given)

    def extend(self, steps: Any, *, priorities: Any = None) -> None:
        """Copy in many steps, oldest first. It raises what `append` does.

        Example:
            >>> replay.extend({"obs": np.zeros((64, 4)), "reward": np.ones(64)})

        Args:
            steps: A value or `Batch` that is nested like a step, and whose arrays have a row for
                each step; a table or stream, as `from_arrow` takes; a list or iterator of tables,
                or of what `append` takes; or another buffer. After an error nothing has changed,
                except for what a stream, an iterator, a buffer or earlier tables gave before it.
            priorities: One for each step. Those of another buffer keep theirs by default.
        """
        given = None if priorities is None else self._priorities(priorities, "priorities")
        if type(steps) is not dict and isinstance(steps, Lent):
            steps = steps.value
        with self._lock:
            if self._guard.saves:
                self._guard.wait_for_saves()
            if self._table is not None and self._table.put(steps, True, given):
                return
            is_listed = type(steps) is list and len(steps) > 0 and type(steps[0]) is dict
            if is_listed and self._table is not None and self._table.put_each(steps, given):
                return
            like = None if self._table is None else self._table.layout.like
        if isinstance(steps, ReplayBuffer) and given is None:
            self._extend_by_buffer(steps)
            return
        steps, is_columns = read_steps(steps, like)
        if is_columns:
            self._extend_by_columns(steps, given)
        elif isinstance(steps, ArrowSteps):
            for batches, own in steps.pieces(given):
                self._extend_by_batches(batches, own)
        elif isinstance(steps, list) or (isinstance(steps, Collection) and given is not None):
            self._extend_by_list(steps, given)
        elif isinstance(steps, Iterable):
            self._extend_by_iterable(steps, given)
        else:
            raise TypeError(
                f"steps is {describe(steps)}: give arrays with a row for each step, or an iterable"
            )

    def __iter__(self) -> Iterator[Any]:
        """Copies of the steps held now, oldest first, apart from any that leave meanwhile."""
        for layout, columns, _ in self._chunks(_MOST_READ):
            yield from values.as_steps(layout, columns)

    def sample(self, n: int) -> Any:
        """`draw(n).value`: `n` steps, nested like a step. Each leaf is a new array of `n` rows.

        Example:
            >>> replay.sample(256)["obs"].shape
            (256, 4)

        Raises:
            Empty: The buffer has no step that can be drawn.
        """
        n = checked_int(n, "n", least=0)
        with self._lock:
            table = self._filled_table()
            return values.take(table, draws.pick(table, n))

    def draw(
        self,
        n: int,
        *,
        beta: float = 1.0,
        n_step: NStep | None = None,
        length: int | None = None,
        pad: bool = False,
    ) -> Draw:
        """Draw `n` steps or sequences with replacement, with their ids and importance weights.

        Example:
            >>> replay.draw(16, length=80).value["obs"].shape
            (16, 80, 4)

        Args:
            beta: The weight of a step that has the chance `P` among `N` is `(N * P) ** -beta`,
                over the largest such weight in the buffer.
            n_step: Turns each step into an n-step transition.
            length: Draws that many steps in a row from one episode, by the priority of the first.
                An episode with fewer steps is never drawn, unless with `pad`.
            pad: Lets every step begin a sequence. One that ends early is padded with zeros, and
                the draw's `mask` is true at real steps.

        Raises:
            Empty: The buffer has no step or sequence that can be drawn.
        """
        terms = draws.checked_terms(self._options, n, beta, n_step, length, pad)
        with self._lock:
            return draws.draw(self._filled_table(), *terms)

    def draws(
        self,
        n: int,
        *,
        beta: float = 1.0,
        n_step: NStep | None = None,
        length: int | None = None,
        pad: bool = False,
    ) -> Iterator[Draw]:
        """Endless draws, each made when it is asked for. After `Empty`, the iterator goes on.

        Example:
            >>> for drawn in itertools.islice(replay.draws(256), 1000):
            ...     learn(drawn.value)
        """
        draws.checked_terms(self._options, n, beta, n_step, length, pad)
        return map(partial(self.draw, beta=beta, n_step=n_step, length=length, pad=pad), repeat(n))

    def update_priorities(self, ids: Any, priorities: Any) -> None:
        """Give new priorities to the steps of a draw. Those that have left since are ignored.

        If an id is repeated, its last priority holds. After an error, nothing has changed.

        Example:
            >>> replay.update_priorities(drawn.ids, abs(td_errors) + 1e-6)
        """
        given, ids = self._priorities(priorities, "priorities"), checked_ids(ids)
        if len(ids) != len(given):
            raise ShapeError(
                f"there are {len(given):,} priorities for {len(ids):,} ids: give one for each"
            )
        with self._lock:
            if self._guard.saves:
                self._guard.wait_for_saves()
            selector = None if self._table is None else self._table.prioritized
            if len(ids) and (selector is None or not selector.update(ids, given)):
                raise ValueError(
                    f"ids runs from {ids.min()} to {ids.max()}, and not all of those have named a "
                    "step of this buffer: give the ids of one of its draws"
                )

    def __repr__(self) -> str:
        return f"<ReplayBuffer of {len(self):,} steps in {format_size(self.nbytes)}>"

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return copyreg.__newobj__, (type(self),), self._save()  # type: ignore[attr-defined]

    def __copy__(self) -> Self:
        made = object.__new__(type(self))
        made.__setstate__(self._save().copy())
        return made

    def __deepcopy__(self, memo: Any) -> Self:
        return self.__copy__()

    def __setstate__(self, state: Any) -> None:
        loader = state if isinstance(state, saving.Loader) else saving.from_dict(state)
        self._options, self._guard, self._table = loader.options, loader.guard, loader.finish()
        self._lock = self._guard.lock

    def _save(self) -> Stream:
        with self._lock:
            return saving.save(self._table, self._options, self._guard)

    def _chunks(self, most: int) -> Iterator[tuple[TableLayout, list[NDArray[Any]], Priorities]]:
        """The columns and priorities of the steps held now, up to `most` steps at a time."""
        with self._lock:
            end = 0 if self._table is None else self._table.ring.first_id + len(self)
        next_id, alpha = 0, self._options.alpha
        while True:
            with self._lock:
                table = self._table
                if table is None or (start := max(next_id, table.ring.first_id)) >= end:
                    return
                next_id = min(end, start + min(most, table.layout.chunk_rows))
                indices = np.arange(start, next_id) - table.ring.first_id
                priorities = table.selector.masses(indices) ** (1 / alpha) if alpha else None
                chunk = table.layout, values.read(table, indices), priorities
            yield chunk

    def _as_columns(self) -> tuple[Any, dict[str, Any]]:
        with self._lock:
            table = self._table
            return {} if table is None else values.take(table, np.arange(len(self))), {}

    def _priorities(self, given: Any, name: str) -> NDArray[np.float64]:
        return checked_priorities(given, name, self._options.alpha)

    def _filled_table(self) -> Table:
        if self._table is None or self._table.ring.length == 0:
            raise Empty("the replay buffer has no steps to sample yet: check len() first")
        return self._table

    def _extend_by_buffer(self, other: "ReplayBuffer") -> None:
        fields = [] if other._table is None else other._table.layout.fields
        most = chunk_rows(self._options, [f.shape for f in fields], sum(f.nbytes for f in fields))
        for layout, columns, priorities in other._chunks(most):
            steps = values.as_batch(layout, columns, (len(columns[0]),))
            self._extend_by_columns(steps, None if self._options.alpha is None else priorities)

    def _extend_by_columns(self, steps: Any, priorities: Priorities) -> None:
        self._extend_by_batches([steps], priorities)

    def _extend_by_batches(self, batches: list[Any], priorities: Priorities) -> None:
        """Store the rows of all `batches`, or after an error of none."""
        with self._lock:
            self._guard.wait_for_saves()
            table = self._table
            if table is None or len(batches) > 1 or not table.put(batches[0], True, priorities):
                self._adapt_and_put(Incoming(batches, "steps", batched=True), priorities)

    def _extend_by_list(self, items: Iterable[Any], priorities: Priorities) -> None:
        steps = [item.value if isinstance(item, Lent) else item for item in items]
        with self._lock:
            self._guard.wait_for_saves()
            if self._table is None or not steps or not self._table.put_each(steps, priorities):
                self._adapt_and_put(Incoming(steps, "steps[{}]"), priorities)

    def _extend_by_iterable(self, steps: Iterable[Any], priorities: Priorities) -> None:
        count = 0
        for count, step in enumerate(steps, 1):
            if priorities is not None and count > len(priorities):
                break
            self.append(step, priority=None if priorities is None else priorities[count - 1])
        if priorities is not None and count != len(priorities):
            raise ShapeError(
                f"there are {len(priorities):,} priorities, and the iterator has "
                f"{'more' if count > len(priorities) else 'fewer'} steps: give one for each"
            )

    def _adapt_and_put(self, steps: Incoming, priorities: Priorities) -> None:
        """Store what the table has refused, or say why not before anything changes."""
        layout, count = survey(self._table, self._options, steps)
        if priorities is not None and len(priorities) != count:
            raise ShapeError(
                f"there are {len(priorities):,} priorities for {count:,} steps: give one for each"
            )
        if layout is None:
            return
        if self._table is None:
            self._table = tables.create(layout, layout.room(), self._guard.generator)
        elif layout is not self._table.layout:
            with migration.interrupts_deferred():
                self._table = migration.migrate(self._table, layout)
        adding.store(self._table, steps, count, priorities)
