"""What a process can do with a channel, whether it maps the channel's memory or not."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from obswire._shm import native
from obswire._shm.messages import Message, Received
from obswire._shm.replies import Replies, Reply
from obswire._shm.sleeping import Sleep
from obswire._shm.waiting import Deadline, Get, Steps
from obswire._wire.native import MessageStacker

NO_ARENA = native.Arena()


class Counts(NamedTuple):
    """The messages that have been sent to an arena, and those that are still in it."""

    sent: int
    queued: int


class Port(Protocol):
    """A `LocalPort` works in shared memory, and a `ProxyPort` by calls to the owner keeper.

    A method that raises `Expired` at its deadline, or is interrupted, has changed nothing.
    """

    @property
    def arena(self) -> native.Arena:
        """The arena in which the extension may try the next call by itself, or `NO_ARENA`."""

    def send(self, message: Message, deadline: Deadline, *, order: int = 0) -> Steps[int]:
        """Queue a message, and return its place in the order of all.

        A version may have an `order` of its own. If that is not above the newest, this returns 0.
        """

    def send_all(self, messages: Sequence[Message]) -> Steps[None]:
        """Queue all of the messages if there is room for all at once, and otherwise none."""

    def reserve(self, message: Message, deadline: Deadline) -> Steps[native.Lease | None]:
        """A block for a message, which the caller must commit or free; None without an arena."""

    def receive(self, deadline: Deadline) -> Steps[Received]:
        """Take the oldest message."""

    def receive_some(
        self, limit: int, deadline: Deadline, stacker: MessageStacker
    ) -> Steps[list[Received]]:
        """Take from 1 to `limit` messages, waiting only for the first.

        They are added to `stacker` until it refuses one. Copies of that and the rest are returned.
        """

    def receive_all(self, count: int) -> Steps[list[Received]]:
        """Take copies of the `count` oldest messages if there are that many, and otherwise none."""

    def unreceive(self, messages: Sequence[Received]) -> None:
        """Return unused messages, oldest first, so that they are the next to be received."""

    def newest(self, newer_than: int, deadline: Deadline) -> Steps[Received]:
        """A copy of the newest message, which stays where it is."""

    def share_newest(self, newer_than: int, deadline: Deadline) -> Steps[Received]:
        """The newest message where it lies, or a copy if keeping that could block a sender."""

    def watch(self) -> Steps[Sleep | Get | None]:
        """None if a message is there, and otherwise what to sleep on until one may be."""

    def counts(self) -> Steps[Counts]: ...

    def failure(self) -> Steps[bytes]:
        """The pickled error of the task whose failure closed the channel, or nothing."""


class ServicePort(Port, Protocol):
    """What a process can do with a service. Each kind of port has its own tickets and groups.

    A caller hangs up with `ticket.hang_up()`, or by freeing the ticket. A server drops the open
    calls of a group with `group.drop_all()`, or by freeing the group.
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
