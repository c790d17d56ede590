"""What the shards of a replay have in common: the limiter, the schema and the waiting calls."""

import bisect
import pickle
import time
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

import numpy as np
from ray.util.metrics import Gauge

from obswire._api.requests import Requests
from obswire._errors import Broken, Closed, Empty
from obswire._ray import unpickling
from obswire._shared_replay.client import GRACE, NotYet
from obswire._shared_replay.deadlock import Caller, Deadlocks
from obswire._shared_replay.limiter import Limiter
from obswire._shared_replay.messages import (
    NO_MORE_STEPS,
    Mark,
    Parts,
    ReplayStats,
    ReplyKind,
    ShardReport,
    Totals,
    pickled,
    reply,
)
from obswire._shared_replay.shard import ShardBuffer

_MOST_REMEMBERED = 4096  # Marks, refusals and draws, which a killed process never comes back for.
_SPARE_CREDIT = 64


@dataclass(slots=True)
class _Held:
    """A call that waits. `since` allows for the earlier calls that its caller made for it."""

    since: float
    until: float
    mark: Mark | None
    caller: Caller | None
    call: Requests
    method: str
    args: tuple[Any, ...]
    is_limited: bool = False


class Coordinator:
    """Callers name its public methods. Those that may raise `NotYet` are called through `hold`.

    Attributes:
        held: The calls that wait, oldest first.
    """

    def __init__(self, parts: Parts, buffer: ShardBuffer, seed: int | None) -> None:
        self._parts, self._buffer, self._limiter = parts, buffer, Limiter(parts.rate)
        self.held: list[_Held] = []
        self._schema = 0, pickle.dumps(None)  # A version, and `Schema.empty`.
        self._totals = [Totals()] * len(parts.shards)
        self._marks = OrderedDict[int, set[int]]()  # The shards that each has reached.
        self._refusals = OrderedDict[int, bytes]()
        self._raised = OrderedDict[int, tuple[int, bytes]]()  # The last that each writer fetched.
        self._draws = OrderedDict[int, int | None]()  # The steps of each; None once given back.
        has_default_slack = parts.rate.samples_per_insert and parts.rate.slack is None
        self._deadlocks = Deadlocks() if has_default_slack else None
        self._random = np.random.default_rng(None if seed is None else [seed, 1])
        self._waited, self._looked_at = {"credit": 0.0, "draw": 0.0}, time.monotonic()
        self._is_closed = self._has_ended = False
        self._failure: Broken | None = None  # Of a task that was given to `close_after`.
        self._gauges: dict[str, Gauge] = {}
        self._export_interval = self._exported_at = 0.0

    def state(self) -> dict[str, Any]:
        """For a checkpoint. The steps that were added are counted by the shards."""
        limiter = self._limiter
        return {"drawn": limiter.drawn, "forgiven": limiter.forgiven, "schema": self._schema}

    def restore(self, state: dict[str, Any]) -> None:
        self._limiter.drawn, self._limiter.forgiven = state["drawn"], state["forgiven"]
        self._schema = state["schema"]

    def catch_up(self) -> None:
        """Take the report of its own shard."""
        if self._buffer.has_news:
            self.report(0, self._buffer.report(nbytes=0))  # `stats` adds those.

    # ---- Calls that wait ----

    def hold(
        self,
        call: Requests,
        seconds: float,
        waited: float,
        mark: tuple[Any, ...] | None,
        caller: tuple[Any, ...] | None,
        method: str,
        args: tuple[Any, ...],
    ) -> None:
        """Serve `call` as soon as that can be done, or tell it after `seconds` to come again."""
        now = self._count_waiting()
        if method == "credit":
            writer, count, unused = args
            self._limiter.spend(writer, unused)
            args = writer, count
        after = None if mark is None else Mark(*mark)
        held = _Held(now - waited, now + seconds, after, None, call.defer(), method, args)
        if caller is not None and self._deadlocks is not None:
            held.caller = Caller(*caller)
            self._deadlocks.note(held.caller, method)
        bisect.insort(self.held, held, key=lambda each: each.since)
        self.serve_held()

    def serve_held(self) -> None:
        """Each side is served in the order in which it came, so no large call waits for ever."""
        self.catch_up()
        now, count = self._count_waiting(), 0
        while len(self.held) not in (0, count):  # A call of one side may let the other go on.
            count, reasons = len(self.held), dict[str, str]()
            self.held = [held for held in self.held if not self._serve(held, reasons, now)]

    def _serve(self, held: _Held, reasons: dict[str, str], now: float) -> bool:
        """Answer `held` if it is time to. `reasons` has why earlier calls of each method wait."""
        if not self._has_passed(held.mark):
            # However short its timeout, a call waits a little for the steps that came before it.
            if is_late := now >= max(held.until, held.since + GRACE / 2):
                reply(
                    held.call, ReplyKind.LATER, "time: the shards are working through their queues"
                )
            return is_late
        try:
            if self._answer(held, reasons, now):
                if self._deadlocks is not None and held.caller and held.method == "draw":
                    self._deadlocks.note_draw(held.caller, self._worth(self._draws[held.args[0]]))
                return True
        except Exception as error:
            if held.method == "draw":  # Its reply may have been too large.
                self._give_back(held.args[0], is_starved=False)
            reply(held.call, ReplyKind.FAILED, pickled(error))
            return True
        held.is_limited = True
        if is_late := now >= held.until:
            reply(held.call, ReplyKind.LATER, reasons[held.method])
        return is_late

    def _answer(self, held: _Held, reasons: dict[str, str], now: float) -> bool:
        if held.method not in reasons:
            try:
                reply(held.call, ReplyKind.DONE, getattr(self, held.method)(*held.args))
                return True
            except NotYet as reason:
                reasons[held.method] = str(reason)
        if is_answered := (result := self._break_deadlock(held, now)) is not None:
            reply(held.call, ReplyKind.DONE, result)
        return is_answered

    def _break_deadlock(self, held: _Held, now: float) -> Any:
        """Serve a call in spite of the limiter if it is waiting for itself, or return None."""
        deadlocks, limiter, caller, side = self._deadlocks, self._limiter, held.caller, held.method
        if deadlocks is None or caller is None or not deadlocks.is_suspected(caller, side):
            return None
        threads = (h.caller.thread for h in self.held if h.caller and h.method == side)
        is_certain, waited = deadlocks.is_certain(caller, side, threads), now - held.since
        if side == "credit":
            writer, count = held.args
            if is_certain or deadlocks.trickle(caller, side, count, waited, now):
                return limiter.force_grant(writer, count + _SPARE_CREDIT * is_certain, now)
            return None
        token, n, _, _, length, *_ = held.args
        count = n * (length or 1)
        if self._is_closed or token in self._draws or not limiter.is_earned(count):
            return None
        if is_certain or deadlocks.trickle(caller, side, self._worth(count), waited, now):
            limiter.drawn += count
            self._remember_draw(token, count)
            return self.draw(*held.args)
        return None

    def _worth(self, drawn: int | None) -> float:
        """Drawn steps, in added ones."""
        return (drawn or 0) / (self._limiter.rate.samples_per_insert or 1)

    def _has_passed(self, mark: Mark | None) -> bool:
        if mark is None:
            return True
        reached = self._marks.get(mark.number, ())
        return all(
            shard in reached or (is_near and self._totals[shard].has_ended)
            for shard, is_near in enumerate(mark.near)
        )

    def _count_waiting(self) -> float:
        now = time.monotonic()
        for method in {held.method for held in self.held if held.is_limited}:
            self._waited[method] += now - self._looked_at
        self._looked_at = now
        return now

    def credit(self, writer: int, count: int) -> int:
        if self._is_closed:
            raise Closed(NO_MORE_STEPS)
        if granted := self._limiter.grant(writer, count, time.monotonic()):
            return granted
        raise NotYet("draws: the writers are as far ahead as samples_per_insert and slack allow")

    def draw(
        self,
        token: int,
        n: int,
        beta: float,
        n_step: Any,
        length: int | None,
        pad: bool,
        in_loop: bool,
    ) -> Any:
        """With one shard, a part that is the whole draw. With more, a seed and all their masses.

        A draw counts once, however often its `token` comes.
        """
        if token not in self._draws:
            self._count_draw(token, n * (length or 1), in_loop)
        elif self._draws[token] is None:
            raise Empty("the draw was given up")
        if len(self._totals) > 1:
            return int(self._random.integers(2**63)), [tuple(t.masses) for t in self._totals]
        try:
            return self._buffer.part(n, beta, n_step, length, pad)
        except Empty:
            self.refund(token, is_starved=True)
            raise

    def _count_draw(self, token: int, count: int, in_loop: bool) -> None:
        limiter = self._limiter
        if self._has_ended and in_loop and limiter.rate.samples_per_insert is None:
            raise self._end()
        if not limiter.take(count):
            if self._has_ended:
                raise self._end()
            if limiter.added < (least := limiter.rate.min_steps):
                raise NotYet(f"steps: {limiter.added:,} have come, and min_steps is {least:,}")
            raise NotYet("steps: the learners are as far ahead as samples_per_insert allows")
        self._remember_draw(token, count)

    def _remember_draw(self, token: int, count: int | None) -> None:
        self._draws[token] = count
        _forget_oldest(self._draws)

    def refund(self, token: int, is_starved: bool) -> None:
        """Do not count a draw that its learner never got, even if its call is still to come."""
        self._give_back(token, is_starved=is_starved)
        if is_starved and self._has_ended:
            raise self._end()

    def _give_back(self, token: int, *, is_starved: bool) -> None:
        if (count := self._draws.get(token)) is not None:
            self._limiter.refund(count, is_starved=is_starved)
        self._remember_draw(token, None)

    def _end(self) -> Exception:
        if self._failure is not None:
            return self._failure
        return Closed("This shared replay was closed, and allows no more draws.")

    # ---- Calls that are answered at once ----

    def report(self, shard: int, report: ShardReport) -> float:
        """Take in a shard's report, and return the highest priority that any has been given."""
        self._limiter.added += report.totals.added - self._totals[shard].added
        self._totals[shard] = report.totals
        for writer, count in report.arrived.items():
            self._limiter.spend(writer, count)
        if report.totals.has_ended:
            self._has_ended = all(totals.has_ended for totals in self._totals)
        for mark in report.marks:
            self._marks.setdefault(mark, set()).add(shard)
            _forget_oldest(self._marks)
        if report.refusals.keys() - self._refusals.keys():
            for writer, error in report.refusals.items():
                self._refusals.setdefault(writer, error)
            _forget_oldest(self._refusals)
            self._parts.refusals.publish(np.array(list(self._refusals)))
        if shard > 0:
            self._buffer.raise_highest(report.totals.masses.highest)
        return max(totals.masses.highest for totals in self._totals)

    def schema(self, offer: tuple[int, bytes] | None) -> tuple[int, bytes]:
        if offer is not None and offer[0] == self._schema[0] + 1:
            unpickling.loads(offer[1])  # A class that the stores lack must not become everyone's.
            self._schema = offer
        return self._schema

    def rebase(self) -> None:
        self._limiter.rebase()

    def refusal(self, writer: int, fetched: int) -> bytes | None:
        """The writer's next error, once it has `fetched` so many. A lost answer is given again."""
        number, error = self._raised.get(writer, (None, None))
        if number == fetched:
            return error
        if (error := self._refusals.pop(writer, None)) is not None:
            self._raised[writer] = fetched, error
            _forget_oldest(self._raised)
        return error

    def is_closed(self) -> bool:
        """Whether the user has closed it, as opposed to a store's death."""
        try:
            if not self._is_closed:
                self._parts.closing.receive(timeout=0)
        except Empty:
            pass
        except Closed:
            self._is_closed = True
        except Broken as error:
            if error.__cause__ is None:
                raise
            self._failure, self._is_closed = error, True
        return self._is_closed

    def parts(self) -> Parts:
        return self._parts

    def stats(self) -> ReplayStats:
        self._count_waiting()
        return ReplayStats(
            added=self._limiter.added,
            held=sum(totals.held for totals in self._totals),
            drawn=self._limiter.drawn,
            refused=sum(totals.refused for totals in self._totals),
            lost=sum(totals.lost for totals in self._totals),
            nbytes=self._buffer.replay.nbytes + sum(totals.nbytes for totals in self._totals),
            writers_waited_seconds=self._waited["credit"],
            learners_waited_seconds=self._waited["draw"],
        )

    def export_metrics(self, name: str, interval: float) -> None:
        self._export_interval, self._exported_at = interval, -interval
        self._gauges = {
            field: Gauge(f"obswire_replay_{field}", f"ReplayStats.{field}", tag_keys=("replay",))
            for field in vars(self.stats())
        }
        for gauge in self._gauges.values():
            gauge.set_default_tags({"replay": name})

    def tick(self) -> None:
        now = time.monotonic()
        self._limiter.expire(now)
        if self._gauges and now - self._exported_at >= self._export_interval:
            self._exported_at = now
            for field, figure in vars(self.stats()).items():
                self._gauges[field].set(figure)


def _forget_oldest(entries: OrderedDict[int, Any]) -> None:
    while len(entries) > _MOST_REMEMBERED:
        entries.popitem(last=False)
