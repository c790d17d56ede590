"""The rate limiter. It only counts: it has no clock, lock or queue."""

import math
from collections.abc import Hashable
from typing import NamedTuple

_LEAST_SLACK = 64  # Added steps, in the default slack.
LEASE = 1.0  # Seconds after which credit that has not been used is forgotten.


class Rate(NamedTuple):
    """What `SharedReplay` was given, under the same names."""

    min_steps: int
    samples_per_insert: float | None
    slack: float | None


class Limiter:
    """Keeps `abs(surplus) <= slack`, where the surplus is the steps that are due to be drawn.

    A call of more steps than `slack` goes when its side is not ahead, so one side can always go.

    Writers ask for credit before they send, and so queued steps count. Credit counts against the
    writers from when it is granted, and for the learners only when its steps have been stored.
    Spare credit saves a writer further calls. All of it together leaves room for a call of either
    side, so a writer that is idle or dead holds up nobody.
    """

    def __init__(self, rate: Rate) -> None:
        self.rate, self.added, self.drawn = rate, 0, 0
        self.forgiven = 0.0  # A surplus that no longer counts, from before the rate was changed.
        self._ratio = rate.samples_per_insert or 0.0
        self._credit: dict[Hashable, int] = {}
        self._granted_at: dict[Hashable, float] = {}
        self._last_draw = self._last_insert = 0.0  # Both in drawn steps.
        self._is_starved = False

    @property
    def surplus(self) -> float:
        return self._ratio * (self.added - self.rate.min_steps) - self.drawn - self.forgiven

    @property
    def slack(self) -> float:
        if self.rate.slack is not None:
            return self.rate.slack
        return _LEAST_SLACK * self._ratio + max(self._last_draw, self._last_insert)

    def rebase(self) -> None:
        """Begin afresh with neither side ahead, for counts that were made at another rate."""
        self.forgiven = self._ratio * max(self.added - self.rate.min_steps, 0) - self.drawn

    def grant(self, writer: Hashable, count: int, now: float) -> int:
        """Credit for `count` steps and perhaps more; or 0, if the writer must wait."""
        self._last_insert = self._ratio * count
        granted = sum(self._credit.values())
        ahead = self.surplus + self._ratio * granted
        if ahead > 0 and ahead + self._last_insert > self.slack and not self._is_starved:
            return 0
        free = (self.slack - max(self._last_draw, self._last_insert)) / self._ratio
        room = free if self._is_starved else (self.slack - ahead) / self._ratio - count
        spare = min(free / (len(self._credit) + 1), free - granted - count, room)
        return self.force_grant(writer, count + max(0, math.floor(spare)), now)

    def force_grant(self, writer: Hashable, count: int, now: float) -> int:
        self._credit[writer] = self._credit.get(writer, 0) + count
        self._granted_at[writer], self._is_starved = now, False
        return count

    def spend(self, writer: Hashable, count: int) -> None:
        """End credit whose steps have arrived, or that its writer has given back."""
        if writer in self._credit:
            self._credit[writer] -= count
            if self._credit[writer] <= 0:
                del self._credit[writer], self._granted_at[writer]

    def expire(self, now: float) -> None:
        for writer in [writer for writer, then in self._granted_at.items() if now - then > LEASE]:
            del self._credit[writer], self._granted_at[writer]

    def take(self, count: int) -> bool:
        """Count a draw of `count` steps, unless the learner must wait."""
        self._last_draw = count
        if self.added < self.rate.min_steps:
            return False
        if self._ratio and (surplus := self.surplus) < 0 and surplus - count < -self.slack:
            return False
        self.drawn += count
        return True

    def is_earned(self, count: int) -> bool:
        """Whether a draw is within the slack if the first `min_steps` steps earn draws too."""
        earned = self.surplus + self._ratio * self.rate.min_steps
        return self.added >= self.rate.min_steps and earned - count >= -self.slack

    def refund(self, count: int, *, is_starved: bool) -> None:
        """Undo `take`. If no step could be drawn, only more steps help, so a writer may go on."""
        self.drawn -= count
        self._is_starved |= is_starved
        if not is_starved:  # A draw that was refused for its size must not widen the slack.
            self._last_draw = 0
