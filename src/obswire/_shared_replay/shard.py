"""One shard's buffer, with the counts that it reports."""

from collections import defaultdict
from typing import Any

import numpy as np

from obswire._replay import shards
from obswire._replay.buffer import ReplayBuffer
from obswire._replay.windows import NStep
from obswire._shared_replay.messages import (
    LIST,
    MARK,
    MESSAGE_BYTES,
    NUMBERED,
    PROBE,
    STEP,
    UPDATE,
    Message,
    ShardReport,
    Totals,
    pickled,
)
from obswire._shared_replay.outbox import Arrivals
from obswire._wire.batch import Batch


class ShardBuffer:
    """Callers name `part`, `sequence_mass`, `update`, `receipt` and `take_again`.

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
        self._arrivals: defaultdict[int, Arrivals] = defaultdict(Arrivals)  # By far writer.
        self._lost = 0
        self._highest = 0.0  # Of the other shards.

    def take(self, batch: Batch) -> None:
        """Apply a message. What the buffer refuses is kept for its writer alone."""
        self.has_news = True
        try:
            message = batch.value
        except Exception as error:  # As for a class that cannot be imported here.
            self.refused += 1
            self._unreadable.setdefault(batch.sender, pickled(error))
            return
        if self._unreadable and batch.sender in self._unreadable:
            self._refusals.setdefault(message[1], self._unreadable.pop(batch.sender))
            self.is_urgent = True
        if message[0] == NUMBERED:
            self._take_numbered(message, is_again=False)
        else:
            self._apply(message)

    def receipt(self, writer: int) -> tuple[int, list[int]]:
        """The highest number that has come from a far writer, and those below it that have not."""
        arrivals = self._arrivals[writer]
        return arrivals.last, list(arrivals.missing)

    def take_again(self, messages: list[Message]) -> None:
        self.has_news = True
        for message in messages:
            self._take_numbered(message, is_again=True)

    def _take_numbered(self, numbered: Message, *, is_again: bool) -> None:
        """Steps are stored once. Priorities and marks that are sent again take effect again."""
        _, writer, count, data, (number, steps_before) = numbered
        arrivals = self._arrivals[writer]
        self._lost -= arrivals.steps_lost
        is_new = arrivals.note(number, steps_before, count)
        self._lost += arrivals.steps_lost
        if not (is_new or (is_again and count == 0)):
            return
        try:
            message = Batch.from_buffer(data).value
        except Exception as error:
            self._refuse(writer, count, error)
            return
        if message[0] != PROBE and not (message[0] == MARK and arrivals.missing):
            self._apply(message)

    def _apply(self, message: Message) -> None:
        kind, writer, count, value, priorities = message
        if type(priorities) is float:
            self.raise_highest(priorities)
            priorities = None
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
            self._refuse(writer, count, error)
        else:
            if self._highest and not self.added:  # Until now there was no table to tell.
                shards.raise_highest(self.replay, self._highest)
            self.added += count

    def _refuse(self, writer: int, count: int, error: Exception) -> None:
        self.refused += count
        self._refusals.setdefault(writer, pickled(error))
        self.is_urgent = True

    def update(self, ids: Any, priorities: Any) -> None:
        self.replay.update_priorities(ids, priorities)
        self.has_news = True

    def raise_highest(self, highest: float) -> None:
        """Let the default priority be the highest that any shard has been given."""
        if highest > self._highest:
            shards.raise_highest(self.replay, highest)
            self._highest = highest

    def part(self, n: int, beta: float, n_step: NStep | None, length: int | None, pad: bool) -> Any:
        """The fields of a `Draw`, and the least mass, on which its weights are based."""
        drawn = self.replay.draw(n, beta=beta, n_step=n_step, length=length, pad=pad)
        least = shards.masses_of(self.replay).least
        return drawn.value, drawn.ids, drawn.weights, drawn.discounts, drawn.mask, least

    def steps_among(self, ids: range | None) -> tuple[Any, range]:
        return shards.steps_among(self.replay, ids, MESSAGE_BYTES)

    def sequence_mass(self, length: int, n_step: NStep | None) -> float:
        return shards.sequence_mass(self.replay, length, n_step)

    def report(self, nbytes: int) -> ShardReport:
        masses = shards.masses_of(self.replay)
        counts = self.added, self.refused, self._lost, len(self.replay)
        totals = Totals(*counts, nbytes, masses, self.has_ended)
        report = ShardReport(totals, self._arrived, self._refusals, self._marks)
        self._arrived, self._refusals, self._marks = {}, {}, []
        self.has_news = self.is_urgent = False
        return report
