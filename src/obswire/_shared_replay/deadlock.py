"""Keeping the limiter from holding a thread that would be waiting for itself.

A thread that adds 1,000 steps and then draws 1,000 keeps the ratio, but runs further ahead than the
default slack, and nobody else will draw. The limiter's counts cannot show that, so this module goes
by who has called. Where the deadlock is certain, the call goes at once. Where the other side may
only be slow to start, a few steps go each second.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

PATIENCE = 1.0  # Seconds. A call with no longer a timeout asks whose turn it is, and is held.
_TRICKLE_STEPS = 256  # Added steps, or their worth of draws, for each `PATIENCE`.
_MOST_TRICKLED_STEPS = 4096  # For a thread that may well be a mere writer beside a learner.


class Caller(NamedTuple):
    """The thread that makes a call.

    Attributes:
        is_alone: It made the replay, and no other process can have a handle.
        is_patient: Its timeout is longer than `PATIENCE`.
    """

    thread: int
    is_alone: bool
    is_patient: bool


@dataclass(slots=True)
class _History:
    """Of one thread. Its two sides are the coordinator's methods "credit" and "draw"."""

    last_side: str = ""
    turns: int = 0
    drawn_steps: float = 0.0  # In this turn, by their worth in added steps.
    allowed_steps: float = 0.0  # What it may still add or draw in this turn, without a wait.
    trickled_steps: int = 0


class Deadlocks:
    def __init__(self) -> None:
        self._threads: dict[int, _History] = {}
        self._sides: dict[str, set[int]] = {"credit": set(), "draw": set()}
        self._trickled_at = -math.inf

    def note(self, caller: Caller, side: str) -> None:
        history = self._threads.get(caller.thread)
        if history is None:
            history = self._threads[caller.thread] = _History()
        if history.last_side != side:
            history.last_side = side
            history.allowed_steps, history.drawn_steps = history.drawn_steps, 0.0
            history.turns += 1
            self._sides[side].add(caller.thread)

    def note_draw(self, caller: Caller, steps: float) -> None:
        """In its next turn, the thread may add as many steps as its draws have made room for."""
        self._threads[caller.thread].drawn_steps += steps

    def is_suspected(self, caller: Caller, side: str) -> bool:
        """Whether each thread that could end this call's wait is on the caller's side too."""
        return caller.is_patient and self._others(side) <= self._sides[side]

    def is_certain(self, caller: Caller, side: str, held: Iterable[int]) -> bool:
        """Whether all of them are among the threads `held` on this side, and that is no accident.

        A learner that has only filled the replay beforehand may be about to get writers.
        """
        if caller.is_alone and len(self._threads) == 1:
            return True
        return self._threads[caller.thread].turns > 2 and self._others(side) <= set(held)

    def trickle(self, caller: Caller, side: str, steps: float, waited: float, now: float) -> bool:
        """Whether a call that is worth so many added steps may go, while it is only suspected."""
        history, others = self._threads[caller.thread], self._others(side)
        if history.allowed_steps <= 0:
            may_be_itself = not others or caller.thread in others
            has_had_enough = not may_be_itself and history.trickled_steps >= _MOST_TRICKLED_STEPS
            if has_had_enough or min(waited, now - self._trickled_at) < PATIENCE:
                return False
            history.allowed_steps, self._trickled_at = _TRICKLE_STEPS, now
            history.trickled_steps += max(_TRICKLE_STEPS, math.ceil(steps))
        history.allowed_steps -= steps
        return True

    def _others(self, side: str) -> set[int]:
        return self._sides["draw" if side == "credit" else "credit"]
