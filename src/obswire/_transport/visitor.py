"""A service as seen by a process that cannot map it: the home keeper calls and serves in its stead.

Such a *visitor* holds a tether, from which the keeper learns when it has died.
"""

import contextlib
import itertools
from dataclasses import dataclass
from typing import Any, Protocol

from obswire._codec.native import Unstacker, private_buffer
from obswire._errors import Closed, TooLarge
from obswire._ray.tether import Tether
from obswire._transport import native
from obswire._transport.calls import ANSWER_GRACE, KeeperClient, Request, repeatable
from obswire._transport.compression import Compressor
from obswire._transport.desk import Replies, Reply
from obswire._transport.messages import Encoded, Message, Received
from obswire._transport.states import Ending
from obswire._transport.waiting import Copy, Deadline, Steps

LONGEST_POLL = 1.0  # so that a Ray call whose caller has died soon ends

# A visitor, and the number that it gave to one of its calls or groups.
Key = tuple[str, int]


@dataclass(frozen=True)
class Answer:
    """A `Reply` on its way through Ray."""

    ending: Ending
    message: Encoded | None

    @classmethod
    def of(cls, reply: Reply, compressor: Compressor) -> "Answer":
        message = None if reply.message is None else compressor.shrink(reply.message.encoded())
        return cls(reply.ending, message)

    @property
    def size(self) -> int:
        """The bytes that travel."""
        return 0 if self.message is None else self.message.data.nbytes

    def to_reply(self) -> Reply:
        return Reply(self.ending, None if self.message is None else _private(self.message))


class VisitorCalls(Protocol):
    """What a service's home answers for visitors. None or False means "not now"."""

    async def enroll(self) -> tuple[str, Tether]: ...

    async def place(self, key: Key, request: Encoded, awaited: bool, seconds: float) -> bool: ...

    @repeatable
    async def reply_to(self, key: Key, seconds: float) -> Answer | None: ...

    async def take(
        self, key: Key, most: int, wait: float, seconds: float
    ) -> list[tuple[int, Encoded]] | None:
        """The caller and the request of each call in a new group."""

    async def keep_only(self, key: Key, indices: list[int]) -> None: ...

    async def answer(self, key: Key, replies: list[Encoded], failed: bool) -> None: ...

    @repeatable
    async def let_go(self, key: Key, is_unseen: bool) -> None:
        """Hang up on a call, or drop a group. The calls of an unseen group return to the queue."""


class Stub:
    """A ticket or a group that the keeper has for this process. Freeing it lets go of that."""

    value = None

    def __init__(self, key: Key, strays: "list[tuple[Key, Request[Any] | None, bool]]") -> None:
        self.key, self._strays = key, strays
        self.opening: Request[Any] | None = None  # the Ray call that makes it, until that returns
        self.requests: list[tuple[int, Encoded]] = []
        self.is_open, self.is_unseen = True, True

    def hang_up(self) -> None:
        # A finalizer must not call Ray, so this only leaves a note.
        if self.is_open:
            self.is_open = False
            self._strays.append((self.key, self.opening, self.is_unseen))

    __del__ = hang_up

    def __len__(self) -> int:
        return len(self.requests)

    def caller(self, index: int) -> int:
        return self.requests[index][0]

    def reply(self, rows: Unstacker) -> bool:
        """There is no quick way, as there is for a `native.Group`."""
        return False


class VisitorDesk:
    """A `Desk` that works by copy."""

    def __init__(self, home: KeeperClient[VisitorCalls], compressor: Compressor) -> None:
        self._home, self._compressor = home, compressor
        self._enrolment: tuple[str, Tether] | None = None
        self._numbers = itertools.count()
        self._strays: list[tuple[Key, Request[Any] | None, bool]] = []

    @property
    def is_tidy(self) -> bool:
        return not self._strays

    def tidy(self) -> Steps[None]:
        while self._strays:
            key, opening, is_unseen = self._strays.pop(0)
            with contextlib.suppress(Closed, TooLarge):  # then it opened nothing
                if opening is None or (yield from opening.answer()):  # Ray calls are not ordered
                    self._home.ask(VisitorCalls.let_go, key, is_unseen).ignore()

    def _new_stub(self) -> Steps[Stub]:
        if self._enrolment is None:
            enrolment = yield from self._home.ask(VisitorCalls.enroll).answer()
            self._enrolment = self._enrolment or enrolment
        return Stub((self._enrolment[0], next(self._numbers)), self._strays)

    def place(self, message: Message, deadline: Deadline, *, awaited: bool) -> Steps[Stub]:
        request = yield Copy(lambda: self._compressor.shrink(Encoded.of(message)), message.size)
        stub = yield from self._new_stub()
        try:
            while True:
                seconds = _poll(deadline)
                stub.opening = self._home.ask(
                    VisitorCalls.place, stub.key, request, awaited, seconds
                )
                if (yield from stub.opening.answer(_patience(deadline))):
                    stub.opening = None
                    return stub
                deadline.check()
        except BaseException:
            stub.hang_up()
            raise

    def reply_to(self, ticket: Stub, deadline: Deadline) -> Steps[Reply]:
        while True:
            asking = self._home.ask(VisitorCalls.reply_to, ticket.key, _poll(deadline))
            if (answer := (yield from asking.answer(_patience(deadline)))) is not None:
                ticket.hang_up()
                return answer.to_reply()
            deadline.check()

    def take(self, group: native.Group) -> Steps[Stub]:
        stub = yield from self._new_stub()
        try:
            while not stub.requests:
                stub.opening = self._home.ask(
                    VisitorCalls.take, stub.key, group.most, group.wait, LONGEST_POLL
                )
                stub.requests = (yield from stub.opening.answer()) or []
        except BaseException:
            stub.hang_up()
            raise
        stub.opening, stub.is_unseen = None, False
        return stub

    def requests_in(self, group: Stub) -> Steps[list[Received]]:
        yield from ()
        return [_private(request) for _, request in group.requests]

    def keep_only(self, group: Stub, indices: list[int]) -> Steps[None]:
        if len(indices) < len(group):
            group.requests = [group.requests[index] for index in indices]
            yield from self._home.ask(VisitorCalls.keep_only, group.key, indices).answer()

    def answer(self, group: Stub, replies: Replies, *, failed: bool) -> Steps[None]:
        encoded = [self._compressor.shrink(Encoded.of(replies[i])) for i in range(len(replies))]
        yield from self._home.ask(VisitorCalls.answer, group.key, encoded, failed).answer()
        group.is_open = False


def _private(message: Encoded) -> Received:
    """A copy, since keeping the original would pin Ray's store."""
    buffer = private_buffer(message.size)
    message.write(buffer)
    return Received(buffer, message.handles)


def _poll(deadline: Deadline) -> float:
    return max(0.0, min(deadline.left(), LONGEST_POLL))


def _patience(deadline: Deadline) -> float:
    return max(deadline.left(), 0) + ANSWER_GRACE
