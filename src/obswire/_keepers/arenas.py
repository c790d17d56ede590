"""The memory of one channel on one node, as it grows and shrinks.

An arena never changes its size. The keeper admits another, moves the queued messages there, and
tells everyone to follow. The old arena is *retired*: it lasts until its last view is released.
"""

import contextlib
import itertools
import secrets
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import ray

from obswire._errors import CapacityError, TooLarge
from obswire._keepers import growth
from obswire._keepers.counters import Count, Counters
from obswire._memory import admission
from obswire._memory.admission import KeptMark, Pinned, Urgency
from obswire._memory.native import private_buffer
from obswire._relay.budget import Budget
from obswire._shm import native, session
from obswire._shm.address import Settings
from obswire._shm.arena_provider import Leftover
from obswire._shm.messages import BlockSpec, bytes_of
from obswire._shm.sleeping import LOCK_GRACE, retry
from obswire._shm.states import EndReason, Flag, Moved, Outcome, Pattern
from obswire._shm.waiting import Deadline, Expired, Pause, Steps, run, threads
from obswire._stats.stats import NodeStats
from obswire._units import exact_size

T = TypeVar("T")

_RETRY_AFTER = 1.0  # seconds after the store has refused a larger arena
# Seconds of little use before a channel shrinks. This doubles each time, so that a channel which
# is used in bursts soon stays as it is.
_FIRST_QUIET_SPELL, _LONGEST_QUIET_SPELL = 3.0, 60.0
_KEPT_AFTER = 0.1  # seconds of holding a message, after which it counts as kept
_BUSY_STREAM = 8  # messages between two rounds of tending


@dataclass(frozen=True)
class Generation:
    """One arena of a channel."""

    number: int
    memory: ray.ObjectRef | None  # None if it has ended, or is on the keeper's heap
    arena: native.Arena
    kept: KeptMark | None = None  # None if it is on the keeper's heap

    def mark_kept(self, is_kept: bool) -> None:
        if self.kept is not None:
            self.kept.set(is_kept)


class Arenas:
    """The methods that change it block, so the keeper calls them in threads."""

    def __init__(
        self, settings: Settings, leftovers: list[Leftover], budget: Budget, in_flight: int
    ) -> None:
        self._settings, self._leftovers, self._budget = settings, leftovers, budget
        self._changing = threading.Lock()  # held while messages or flags might be left behind
        self.live = self._make(0, growth.initial(settings), Urgency.NEEDED, in_flight)
        self._retired: list[Generation] = []
        self._counters = Counters(settings.pattern)
        self._has_ended = False
        self._adjusting: Future[None] | None = None
        self._refused_until = 0.0
        self._quiet_spell, self._quiet_since = _FIRST_QUIET_SPELL, time.monotonic()
        self._peak_need = self._sent_before = self._refused_pins = 0
        self._spared_until = 0.0  # it gives no room up until then, or until it has used that room
        self._stub_serials = itertools.count()
        self._versions_kept = 1  # of a `Latest`: how many its readers should be able to share
        self._offer_growth()

    def grow(self, generation: int, size: int) -> bool:
        """Move on from that arena, for a backlog of such messages. Returns whether it has."""
        with self._changing:
            if generation != self.live.number:
                return True
            if not self._settings.grows:
                return False
            arena, limit = self.live.arena, self._settings.capacity
            larger = max(growth.for_backlog(arena.capacity, limit), self._for_stream(size))
            # A larger arena would let in more stubs, and so more bytes on the keeper's heap.
            has_stubs = size and any(map(native.overflow_size, self._tokens() or ()))
            has_grown = arena.capacity < limit and not has_stubs and self._try_moving(larger)
            if not has_grown:
                self._refused_until = time.monotonic() + _RETRY_AFTER
                self._offer_growth()
            return has_grown

    def _for_stream(self, size: int) -> int:
        """No arena may take a message that the owner's store could not."""
        settings, size = self._settings, size * self._versions_kept
        return min(growth.for_stream(size, settings.capacity, settings.pattern), settings.ceiling)

    def make_room(self, generation: int, size: int) -> BlockSpec | None:
        """Try to move on from that arena to one that takes a message of `size` bytes.

        If kept views are in the way, the message overflows, and this returns its stub.
        Publishing never waits for room, so a `Latest` raises `CapacityError` if there is none.
        """
        with self._changing:
            if generation != self.live.number or not self._settings.grows:
                return None
            self._check_size(size)
            try:
                self._grow_for_message(size)
            except Pinned:
                token = native.stub_token(size, next(self._stub_serials))
                # It takes the same part of this arena as the message would of the right one.
                arena = self.live.arena
                share = -(-size * arena.capacity // self._for_stream(size))
                return BlockSpec(min(share, arena.max_message_size), token)
            except CapacityError:
                if self._settings.pattern is Pattern.LATEST:
                    raise
            return None

    def _check_size(self, size: int) -> None:
        pattern = self._settings.pattern
        own_ceiling = growth.ceiling(admission.channels_share())
        largest = native.max_message_size(min(own_ceiling, self._settings.ceiling), pattern)
        if size > largest:
            whose = "this node" if own_ceiling <= self._settings.ceiling else "the receiver's node"
            raise TooLarge(
                f"This message takes {exact_size(size)}, and the object store of {whose} allows "
                f"at most {exact_size(largest)}. Nothing was sent. Send it in parts, or start Ray "
                "with a larger `object_store_memory`."
            )

    def _grow_for_message(self, size: int) -> None:
        if self._try_moving(self._for_stream(size)):
            return
        # Our own budget and arena may be what takes the room, so give those back first.
        self._budget.release()
        pattern, arena = self._settings.pattern, self.live.arena
        least, small = growth.least_for_message(size, pattern), growth.initial(self._settings)
        self.live.mark_kept(is_kept := _is_kept(arena))
        if is_kept or arena.capacity <= small:  # leaving it would free nothing
            self._move(least, Urgency.FOR_MESSAGE)
        elif pattern is Pattern.LATEST:
            self._move_through_heap(least)
        elif arena.queued_bytes >= small // 2:  # the sender asks again, as receivers drain it
            self._move(least, Urgency.FOR_MESSAGE, patience=0)
        else:
            self._move(small, Urgency.FOR_MESSAGE)
            if not self._try_moving(least, Urgency.FOR_MESSAGE):
                # The small arena lies behind the old one, and may cut the free room in two. Now
                # that the old one is gone, another will take its place.
                self._try_moving(small, Urgency.FOR_MESSAGE)
                self._move(least, Urgency.FOR_MESSAGE)

    def _move_through_heap(self, capacity: int) -> None:
        """The present version waits on the keeper's heap while the old arena makes way."""
        before = self.live.arena.capacity
        admission.check_room_in_place_of(self._settings.id, before, capacity)
        if self.live.memory is not None and not self._move_to(self._make_on_heap(before)):
            return
        try:
            self._move(capacity, Urgency.FOR_MESSAGE)
        except CapacityError:
            # A reader may have begun to keep a view just now, and left no room for the same size.
            if not self._try_moving(before, Urgency.FOR_MESSAGE):
                self._try_moving(self._for_stream(self.live.arena.queued_bytes))
            raise

    def settle(self) -> None:
        """Wait for any move that is under way."""
        with self._changing:
            pass

    def _try_moving(self, capacity: int, urgency: Urgency = Urgency.OPTIONAL) -> bool:
        with contextlib.suppress(CapacityError):
            return self._move(capacity, urgency)
        return False

    def _move(self, capacity: int, urgency: Urgency, patience: float | None = None) -> bool:
        replacing = 0 if self.live.memory is None else self.live.arena.capacity
        number = self.live.number + 1
        return self._move_to(self._make(number, capacity, urgency, 0, replacing, patience))

    def _move_to(self, new: Generation) -> bool:
        old, outcome = self.live, None
        with contextlib.suppress(Expired):  # a paused process has the lock
            outcome = run(retry(partial(native.move, old.arena, new.arena), Deadline(1)))
        if outcome is not Outcome.DONE:
            return False
        self._counters.carry_over(native.stats(old.arena, True))
        self._retired.append(replace(old, memory=None))
        self.live = new
        self._refused_until, self._peak_need, self._quiet_since = 0, 0, time.monotonic()
        self._spared_until = self._quiet_since + _FIRST_QUIET_SPELL
        self._offer_growth()
        return True

    def _make(
        self,
        number: int,
        capacity: int,
        urgency: Urgency,
        in_flight: int = 0,
        replacing: int = 0,
        patience: float | None = None,
    ) -> Generation:
        settings = self._settings
        ref, view = admission.allocate(
            settings.id,
            capacity,
            in_flight=in_flight,
            urgency=urgency,
            replacing=replacing,
            patience=patience,
        )
        name = secrets.randbits(63)
        native.format_arena(view, name, settings.pattern, settings.on_full, settings.maxsize)
        arena = session.current().join(settings.id, view, self._leftovers)
        return Generation(number, ref, arena, KeptMark(settings.id, view))

    def _make_on_heap(self, capacity: int) -> Generation:
        """An arena that takes nothing from the store, and that no other process can join."""
        settings, memory = self._settings, bytes_of(private_buffer(capacity))
        # Only what precedes the blocks must be zeros. Pages that are never touched take no memory.
        memory[: capacity - 3 * native.max_message_size(capacity, settings.pattern)] = 0
        name = secrets.randbits(63)
        native.format_arena(memory, name, settings.pattern, settings.on_full, settings.maxsize)
        return Generation(self.live.number + 1, None, native.Arena(memory, self._leftovers))

    def _all(self) -> list[native.Arena]:
        return [each.arena for each in [self.live, *self._retired]]

    def _offer_growth(self) -> None:
        settings, arena = self._settings, self.live.arena
        has_backlog = settings.grows and settings.pattern is not Pattern.LATEST
        is_allowed = arena.capacity < settings.capacity and time.monotonic() >= self._refused_until
        native.allow_growth(arena, has_backlog and is_allowed)

    # ---- Five times a second. Nothing here may wait, since other channels are tended next. ----

    def tend(self) -> None:
        """Free what dead processes held, give back unused arenas, and see to the size."""
        for arena in self._all():
            _try_briefly(partial(native.reap, arena))
        for retired in list(self._retired):
            if load := _try_briefly(partial(native.load, retired.arena)):
                retired.mark_kept(load[0] > 0)
                if not load[0]:
                    self._retired.remove(retired)
                    retired.arena.detach(EndReason.MOVED)
        if (adjusting := self._adjusting) is not None and adjusting.done():
            self._adjusting = None
            adjusting.result()  # so that the watcher reports an error
        if self._settings.grows and self._adjusting is None and self._changing.acquire(False):
            try:
                self._offer_growth()
                if capacity := self._better_capacity():
                    self._adjusting = threads.submit(self._adjust, self.live.number, capacity)
            finally:
                self._changing.release()

    def _better_capacity(self) -> int | None:
        arena, limit, now = self.live.arena, self._settings.capacity, time.monotonic()
        if (load := _try_briefly(partial(native.load, arena))) is None:
            return None
        blocks, nbytes, largest = load
        if self.live.memory is None:  # the store has refused to take it back from the heap
            return arena.capacity if now >= self._refused_until else None
        # A reader that keeps one version until it has the next needs room to share two.
        is_crowded, self._refused_pins = arena.refused_pins > self._refused_pins, arena.refused_pins
        if is_crowded:
            self._versions_kept = 2
        for_stream = self._for_stream(largest)
        if is_crowded and now >= self._refused_until and for_stream >= 1.5 * arena.capacity:
            return for_stream
        is_busy = arena.sent - self._sent_before >= _BUSY_STREAM
        self._sent_before = arena.sent
        if is_busy and arena.growth_would_help and for_stream >= 1.5 * arena.capacity:
            return for_stream

        need = max(for_stream, growth.for_load(blocks, nbytes, 0))
        self._peak_need = max(self._peak_need, need)
        if self._gives_way(for_stream, now):
            if need >= arena.capacity // 2:
                return None
        else:
            if now - self._quiet_since < self._quiet_spell:
                return None
            need, self._peak_need, self._quiet_since = self._peak_need, 0, now
            is_worth_it = need <= arena.capacity // 2 or need <= growth.first(limit)
            # A view that is kept would pin the old arena, and then a move would free nothing.
            if not is_worth_it or self._retired or _oldest_hold(arena) > self._quiet_spell / 2:
                return None
        need = max(need, growth.for_load(0, 0, len(native.stats(arena, True)[1])))
        return need if need < arena.capacity else None

    def _gives_way(self, for_stream: int, now: float) -> bool:
        """Whether to shrink at once for another channel. If a view prevents that, it says so."""
        arena = self.live.arena
        has_room_to_spare = for_stream < arena.capacity // 2
        if not has_room_to_spare:
            self._spared_until = 0
        is_asked = has_room_to_spare and now >= self._spared_until and admission.is_room_wanted()
        is_held = arena.held > 0
        if is_asked or not is_held:
            self.live.mark_kept(is_held)
        return is_asked and not is_held

    def _adjust(self, generation: int, capacity: int) -> None:
        with self._changing:
            if generation != self.live.number or self._has_ended:
                return
            if capacity > self.live.arena.capacity or self.live.memory is None:
                if not self._try_moving(capacity):
                    self._refused_until = time.monotonic() + _RETRY_AFTER
            elif self._try_moving(capacity, Urgency.NEEDED):
                self._quiet_spell = min(2 * self._quiet_spell, _LONGEST_QUIET_SPELL)

    def tokens(self, wait: bool = False) -> set[int] | None:
        """The tokens of all live messages, or None if they cannot be had just now."""
        if not self._changing.acquire(wait):
            return None
        try:
            return self._tokens()
        finally:
            self._changing.release()

    def _tokens(self) -> set[int] | None:
        try:
            found = [_try_briefly(partial(native.tokens, arena)) for arena in self._all()]
        except Moved:  # a retired arena has just been given back
            return None
        return None if None in found else set().union(*filter(None, found))

    # ---- Looking, and ending ----

    def node_stats(self, node: str) -> Steps[NodeStats]:
        """The figures as they are at the instant when this returns."""
        deadline = Deadline(LOCK_GRACE)
        while True:
            # A lock that stays busy belongs to a paused process. That is just when a user wants to
            # see who holds what, so then we do without it.
            force = deadline.left() <= 0
            live, *old = self._all()
            with contextlib.suppress(Moved):
                counts = [_count(arena, force) for arena in [live, *old]]
                if Flag.MOVED in live.flags:
                    raise Moved
                if None not in counts:
                    first, *retired = filter(None, counts)
                    return self._counters.node_stats(node, first, retired)
            yield Pause(0.001)

    def capacity(self) -> int:
        """The bytes of the live arena, and of those that kept views pin."""
        return sum(arena.capacity for arena in self._all())

    def raise_flags(self, flags: Flag) -> None:
        with self._changing:
            self.live.arena.raise_flags(flags)

    def end_if_unused(self) -> bool:
        """Refuse all further use if the live arena is empty, and return whether it was."""
        if not self._changing.acquire(False):
            return False
        try:
            return _try_briefly(partial(native.end_if_unused, self.live.arena)) is Outcome.DONE
        finally:
            self._changing.release()

    def end(self) -> None:
        with self._changing:
            self._has_ended = True
            for each in [self.live, *self._retired]:
                each.mark_kept(False)
                each.arena.raise_flags(Flag.DESTROYED)
                each.arena.detach(EndReason.DESTROYED)
            self.live = replace(self.live, memory=None)  # or Ray would keep the object


def _oldest_hold(arena: native.Arena) -> float:
    """For how many seconds the oldest view of it has been held."""
    return max(float(row["held_seconds"]) for row in native.stats(arena, True)[1].values())


def _is_kept(arena: native.Arena) -> bool:
    """Whether views of it stay, after a moment for receivers to finish with theirs."""
    deadline = Deadline(_KEPT_AFTER)
    while native.stats(arena, True)[0]["held"]:
        if deadline.left() <= 0 or _oldest_hold(arena) >= _KEPT_AFTER:
            return True
        time.sleep(0.01)
    return False


def _try_briefly(attempt: Callable[[], T | native.Wait]) -> T | None:
    """The answer, unless the lock stays busy. Its holder may be paused, or dead."""
    for _ in range(3):
        if not isinstance(outcome := attempt(), native.Wait):
            return outcome
        outcome.sleep(0.002)
    return None


def _count(arena: native.Arena, force: bool) -> Count | None:
    count = native.stats(arena, True) if force else native.stats(arena, False)
    return None if isinstance(count, native.Wait) else count
