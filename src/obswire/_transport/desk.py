"""Making and answering a service's calls in shared memory, wherever the service moves."""

import contextlib
import secrets
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, TypeVar

from obswire._errors import Closed
from obswire._transport import native
from obswire._transport.calls import Rerouted
from obswire._transport.local import Host, LocalPort
from obswire._transport.messages import Message, Received
from obswire._transport.sleeping import persist
from obswire._transport.states import Ending, Moved, Outcome
from obswire._transport.turnstile import Turnstile
from obswire._transport.waiting import SLICE, Copy, Deadline, Pause, Steps

T = TypeVar("T")


@dataclass(frozen=True)
class Reply:
    """How a call ended, with the server's answer or error if it sent one."""

    ending: Ending
    message: Received | None


class Replies(Protocol):
    """A message for each call of a group. Each must be used before another is asked for."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Message: ...


class Desk(Protocol):
    """What a process can do with a service. Each kind has its own tickets and groups.

    A caller hangs up with `ticket.hang_up()`, or by freeing the ticket. Freeing a group drops its
    open calls.
    """

    def place(self, message: Message, deadline: Deadline, *, awaited: bool) -> Steps[Any]:
        """Make a call, and return its ticket. It is `awaited` if `reply_to` follows at once."""

    def reply_to(self, ticket: Any, deadline: Deadline) -> Steps[Reply]: ...

    def take(self, group: native.Group) -> Steps[Any]:
        """Take the calls that an empty group asks for, and return the group that has them."""

    def requests_in(self, group: Any) -> Steps[list[Received]]:
        """Copies of the requests of a group that has no `value`."""

    def keep_only(self, group: Any, indices: list[int]) -> Steps[None]:
        """Return the group's other calls to the queue."""

    def answer(self, group: Any, replies: Replies, *, failed: bool) -> Steps[None]:
        """Give the group's calls their replies, passing over those that have one."""

    @property
    def is_tidy(self) -> bool:
        """Whether `tidy` has nothing to do."""

    def tidy(self) -> Steps[None]:
        """Do what must not wait for this process's next use of the service."""


class LocalDesk(LocalPort):
    """A `Desk` for a process that maps the arena."""

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self.strays: list[tuple[int, int]] = []
        # Calls that nobody may be listening to. Their replies must not fill the arena.
        self.unattended: set[weakref.ref[native.Ticket]] = set()
        self._servers = Turnstile()

    def look_after(self, ticket: native.Ticket) -> None:
        self.unattended.add(weakref.ref(ticket, self.unattended.discard))

    @property
    def is_tidy(self) -> bool:
        return not self.strays and not self.unattended

    def tidy(self) -> Steps[None]:
        def work(arena: native.Arena) -> Steps[None]:
            self.tidy_at_once(arena)
            yield from ()

        return self.on_arena(work, Deadline(None))

    def tidy_at_once(self, arena: native.Arena) -> None:
        """As much of `tidy` as takes no waiting."""
        for reference in self.unattended.copy():
            with contextlib.suppress(Closed):  # whoever asks for that reply will be told
                if (ticket := reference()) and ticket.poll(arena, False) is not Outcome.DONE:
                    continue
            self.unattended.discard(reference)
        native.settle(arena, self.strays)

    def _settled(self, work: Callable[[native.Arena], Steps[T]], deadline: Deadline) -> Steps[T]:
        """`on_arena`, after letting go of the calls that a move or a busy lock has left over."""

        def settle_first(arena: native.Arena) -> Steps[T]:
            if self.strays:
                yield from persist(partial(native.settle, arena, self.strays), deadline)
            return (yield from work(arena))

        return self.on_arena(settle_first, deadline)

    # ---- Calling ----

    def place(
        self, message: Message, deadline: Deadline, *, awaited: bool, relayed: bool = False
    ) -> Steps[native.Ticket]:
        def work(arena: native.Arena) -> Steps[native.Ticket]:
            ticket = native.Ticket(arena, self.strays)
            lease = yield from self._acquire(arena, message, deadline, relayed)
            try:
                yield Copy(partial(message.write, lease), message.size)
                commit = partial(ticket.commit, lease, awaited)
                yield from persist(commit, Deadline(max(deadline.left(), 0)))
            finally:
                lease.free()
            if not awaited:
                self.look_after(ticket)
            return ticket

        if self.unattended:  # this process's own replies may be what takes the room
            yield from self.tidy()
        return (yield from self._settled(work, deadline))

    def reply_to(self, ticket: native.Ticket, deadline: Deadline) -> Steps[Reply]:
        def work(arena: native.Arena) -> Steps[Outcome]:
            return self.persist(partial(ticket.poll, arena, True), deadline)

        if not ticket.has_ended:
            try:
                yield from self._settled(work, deadline)
            except Rerouted:
                return Reply(Ending.LOST, None)
        handles = (yield from self._host.pinned(ticket.token, deadline)) if ticket.token else None
        ticket.hang_up()
        message = None if ticket.reply is None else Received(ticket.reply, handles)
        return Reply(ticket.ending, message)

    # ---- Serving ----

    def take(
        self, group: native.Group, deadline: Deadline | None = None, *, stacks: bool = True
    ) -> Steps[native.Group]:
        deadline = deadline or Deadline(None)

        def work(arena: native.Arena) -> Steps[Outcome]:
            taking = self.persist(partial(group.take, arena, stacks), deadline)
            return self._servers.in_turn(taking, deadline)

        yield from self._settled(work, deadline)
        return group

    def requests_in(self, group: native.Group) -> Steps[list[Received]]:
        requests = []
        for buffer, token in group.messages or ():
            handles = (yield from self._host.pinned(token, Deadline(None))) if token else None
            requests.append(Received(buffer, handles))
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
            token = secrets.randbits(63) + 1 if reply.handles else 0
            lease = native.Lease(arena)
            acquire = partial(group.acquire, index, lease, reply.size, token)
            try:
                while reply.size > arena.max_message_size:
                    yield from self._host.grow(arena, reply.size, deadline)
                    arena.check()
                    yield Pause(SLICE)  # the store has no room for it yet
                while (room := (yield from persist(acquire, deadline))) is Outcome.CRAMPED:
                    yield from self._host.grow(arena, reply.size, deadline)
                if room is Outcome.DONE:
                    if reply.handles:
                        yield from self._host.pin(token, reply.handles, deadline)
                    yield Copy(partial(reply.write, lease), reply.size)
                    yield from persist(partial(group.answer, index, lease, failed), deadline)
            finally:
                lease.free()

        if group.is_open(index):
            yield from self._settled(work, deadline)

    def abandoned_in(self, group: native.Group) -> Sequence[int]:
        """The open calls of a group whose callers are known to have gone."""
        with contextlib.suppress(Moved):
            group.follow(self.arena)
            return [i for i in range(len(group)) if group.is_open(i) and group.is_abandoned(i)]
        return []
