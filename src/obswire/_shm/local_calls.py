"""Making and answering a service's calls in shared memory, wherever the service moves."""

import contextlib
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from typing import TypeVar

from obswire._errors import Closed
from obswire._shm import native
from obswire._shm.arena_provider import ArenaProvider
from obswire._shm.local import LocalPort
from obswire._shm.messages import Message, Received
from obswire._shm.replies import Replies, Reply
from obswire._shm.sleeping import Sleep, retry
from obswire._shm.states import Ending, Outcome, Rerouted
from obswire._shm.waiting import SLICE, Deadline, Steps

T = TypeVar("T")


class LocalServicePort(LocalPort):
    """A `ServicePort` for a process that maps the arena."""

    def __init__(self, provider: ArenaProvider) -> None:
        super().__init__(provider)
        self.unreleased, self.unattended = provider.unreleased, provider.unattended

    def look_after(self, ticket: native.Ticket) -> None:
        """Have `tidy` copy the call's reply out of the arena."""
        self.unattended.add(weakref.ref(ticket, self.unattended.discard))

    @property
    def is_tidy(self) -> bool:
        return not self.unreleased and not self.unattended

    def tidy(self) -> Steps[None]:
        return self.on_arena(self.tidy_in, Deadline(None))

    def tidy_in(self, arena: native.Arena) -> Steps[None]:
        """It waits for nothing but the keeper, and so not at all in a keeper."""
        for reference in self.unattended.copy():
            with contextlib.suppress(Closed):  # whoever asks for that reply will be told
                if (ticket := reference()) and ticket.poll(arena, False) is not Outcome.DONE:
                    continue
                if ticket and native.overflow_size(ticket.token):
                    yield from self._reply_in(ticket, Deadline(None))
            self.unattended.discard(reference)
        native.release_calls(arena, self.unreleased)

    def _reply_in(self, ticket: native.Ticket, deadline: Deadline) -> Steps[Received | None]:
        """The reply to a call that has ended. A stub's room is given back if that loses nothing."""
        if ticket.reply is None:
            return None
        reply = yield from self._fetch(ticket.reply, ticket.token, deadline)
        if not ticket.token:  # another thread may have fetched it meanwhile
            return Received(ticket.reply)
        if reply is not None and not reply.handles:
            ticket.replace_reply(reply.buffer)
        return reply

    def _after_releasing(
        self, work: Callable[[native.Arena], Steps[T]], deadline: Deadline
    ) -> Steps[T]:
        """`on_arena`, after releasing the calls that a move or a busy lock has left over."""

        def release_first(arena: native.Arena) -> Steps[T]:
            if self.unreleased:
                yield from retry(partial(native.release_calls, arena, self.unreleased), deadline)
            return (yield from work(arena))

        return self.on_arena(release_first, deadline)

    # ---- Calling ----

    def place(
        self, message: Message, deadline: Deadline, *, awaited: bool, relayed: bool = False
    ) -> Steps[native.Ticket]:
        def work(arena: native.Arena) -> Steps[native.Ticket]:
            ticket = native.Ticket(arena, self.unreleased)
            lease = yield from self._written(arena, message, deadline, relayed)
            try:
                commit = partial(ticket.commit, lease, awaited)
                yield from retry(commit, Deadline(max(deadline.left(), 0)))
            finally:
                lease.free()
            if not awaited:
                self.look_after(ticket)
            return ticket

        if self.unattended:  # this process's own replies may be what takes the room
            yield from self.tidy()
        return (yield from self._after_releasing(work, deadline))

    def reply_to(self, ticket: native.Ticket, deadline: Deadline) -> Steps[Reply]:
        def work(arena: native.Arena) -> Steps[Outcome]:
            return self.retry(partial(ticket.poll, arena, True), deadline)

        if not ticket.has_ended:
            try:
                yield from self._after_releasing(work, deadline)
            except Rerouted:
                return Reply(Ending.LOST, None)
        reply = yield from self._reply_in(ticket, deadline)
        ticket.hang_up()
        is_lost = reply is None and ticket.reply is not None  # with this node's keeper
        return Reply(Ending.LOST if is_lost else ticket.ending, reply)

    def poll(
        self, tickets: Mapping[int, native.Ticket]
    ) -> Steps[tuple[list[int], list[native.Wait]]]:
        """The keys of the calls that have ended, and the few things that the others wait on."""

        def work(arena: native.Arena) -> Steps[tuple[list[int], list[native.Wait]]]:
            yield from ()
            ended, waits = [], {}
            for key, ticket in tickets.items():
                with contextlib.suppress(Closed):  # its caller is told too, and hangs up
                    if isinstance(outcome := ticket.poll(arena, True), native.Wait):
                        waits[outcome.key] = outcome
                    else:
                        ended.append(key)
            return ended, list(waits.values())

        return self.on_arena(work, Deadline(None))

    # ---- Serving ----

    def take(
        self, group: native.Group, deadline: Deadline | None = None, *, copy_limit: int = 0
    ) -> Steps[native.Group]:
        deadline = deadline or Deadline(None)

        def work(arena: native.Arena) -> Steps[Outcome]:
            taking = self.retry(partial(group.take, arena, copy_limit), deadline)
            return self._receivers.in_turn(taking, deadline)

        yield from self._after_releasing(work, deadline)
        return group

    def requests_in(self, group: native.Group) -> Steps[list[Received]]:
        requests = []
        for buffer, token in group.messages or ():
            requests.append((yield from self.completed(buffer, token, Deadline(None))))
        return requests

    def keep_only(self, group: native.Group, indices: list[int]) -> Steps[None]:
        group.keep_only(indices)
        yield from ()

    def answer(self, group: native.Group, replies: Replies, *, failed: bool) -> Steps[None]:
        # The largest goes first, so that if any is too large, none has been sent.
        for index in sorted(range(len(replies)), key=lambda index: -replies[index].size):
            yield from self.answer_one(group, index, replies[index], failed)

    def answer_one(
        self, group: native.Group, index: int, reply: Message, failed: bool
    ) -> Steps[None]:
        deadline = Deadline(None)

        def work(arena: native.Arena) -> Steps[None]:
            group.follow(arena)
            spec = yield from self._spec_for(arena, reply, deadline)
            lease = native.Lease(arena)
            acquire = partial(group.acquire, index, lease, *spec)
            try:
                while (room := (yield from retry(acquire, deadline))) is Outcome.MUST_GROW:
                    yield from self.provider.grow(arena, spec.size, deadline)
                if room is Outcome.DONE:
                    yield from self._write(reply, lease, deadline)
                    yield from retry(partial(group.answer, index, lease, failed), deadline)
            finally:
                lease.free()

        if group.is_open(index):
            yield from self._after_releasing(work, deadline)

    def abandoned(self, calls: Mapping[int, tuple[native.Group, int]]) -> Steps[list[int]]:
        """The keys of the taken calls whose callers have gone. If none have, it first waits."""

        def work(arena: native.Arena) -> Steps[list[int]]:
            wait, found = arena.until_abandoned(), []
            for key, (group, index) in calls.items():
                group.follow(arena)
                if group.is_abandoned(index):
                    found.append(key)
            if not found:
                yield Sleep(wait, SLICE)
            return found

        return self.on_arena(work, Deadline(None))
