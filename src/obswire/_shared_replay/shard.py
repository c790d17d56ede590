"""One shard's buffer, with the counts that it reports."""

from typing import Any

import numpy as np

from obswire._codec.batch import Batch
from obswire._replay import shards
from obswire._replay.buffer import ReplayBuffer
from obswire._replay.windows import NStep
from obswire._shared_replay.messages import LIST, MARK, STEP, UPDATE, Report, Totals, pickled


class Buffer:
    """Callers name `part`, `sequence_mass` and `update`.

    Attributes:
        has_news: Whether something has changed since the last report.
        is_urgent: Whether a writer may be waiting for that.
    """

    def __init__(self, replay: ReplayBuffer, added: int = 0, refused: int = 0) -> None:
        self.replay, self.added, self.refused = replay, added, refused
        self.has_news, self.is_urgent, self.has_ended = True, False, False
        self._arrived: dict[int, int] = {}
        self._refusals: dict[int, bytes] = {}
        self._unreadable: dict[Any, bytes] = {}  # By sender, until a message names its writer.
        self._marks: list[int] = []
        self._highest = 0.0  # Of the other shards.

    def take(self, batch: Batch) -> None:
        """Apply a message. What the buffer refuses is kept for its writer alone."""
        self.has_news = True
        try:
            kind, writer, count, value, priorities = batch.value
        except Exception as error:  # As for a class that cannot be imported here.
            self.refused += 1
            self._unreadable.setdefault(batch.sender, pickled(error))
            return
        if self._unreadable and batch.sender in self._unreadable:
            self._refusals.setdefault(writer, self._unreadable.pop(batch.sender))
            self.is_urgent = True
        if count:
            self._arrived[writer] = self._arrived.get(writer, 0) + count
            if priorities is None and self._highest and not self.added:
                priorities = np.full(count, self._highest)
        try:
            if kind == STEP:
                self.replay.append(value, priority=None if priorities is None else priorities[0])
            elif kind == UPDATE:
                self.replay.update_priorities(value, priorities)
            elif kind == MARK:
                self._marks.append(value)
                self.is_urgent = True
            elif kind == LIST:  # Its writer has read it as steps, which a piece may not show.
                self.replay._extend_by_list(value, priorities)
            else:
                self.replay.extend(value, priorities=priorities)
        except Exception as error:
            self.refused += count
            self._refusals.setdefault(writer, pickled(error))
            self.is_urgent = True
        else:
            self.added += count

    def update(self, ids: Any, priorities: Any) -> None:
        self.replay.update_priorities(ids, priorities)
        self.has_news = True

    def raise_highest(self, highest: float) -> None:
        """Let the default priority be the highest that any shard has been given."""
        if highest > self._highest:
            shards.raise_highest(self.replay, highest)
            self._highest = highest

    def part(self, n: int, beta: float, n_step: NStep | None, length: int | None) -> Any:
        """The fields of a `Draw`, and the least mass, on which its weights are based."""
        drawn = self.replay.draw(n, beta=beta, n_step=n_step, length=length)
        least = shards.masses_of(self.replay).least
        return drawn.value, drawn.ids, drawn.weights, drawn.discounts, least

    def sequence_mass(self, length: int, n_step: NStep | None) -> float:
        return shards.sequence_mass(self.replay, length, n_step)

    def report(self, nbytes: int) -> Report:
        masses = shards.masses_of(self.replay)
        totals = Totals(self.added, self.refused, len(self.replay), nbytes, masses, self.has_ended)
        report = Report(totals, self._arrived, self._refusals, self._marks)
        self._arrived, self._refusals, self._marks = {}, {}, []
        self.has_news = self.is_urgent = False
        return report
