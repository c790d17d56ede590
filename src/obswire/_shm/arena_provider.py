"""What a port in shared memory needs from its surroundings."""

import weakref
from typing import Any, Protocol

from obswire._errors import Broken
from obswire._memory.native import Buffer
from obswire._shm import native
from obswire._shm.messages import BlockSpec, Message, Received
from obswire._shm.sleeping import RemoteSleep
from obswire._shm.states import Moved
from obswire._shm.waiting import Deadline, Steps

# A message that was taken but not handed over, and that could not go back into the queue.
Leftover = native.Lease | Received


class ArenaProvider(Protocol):
    """A `Connection` in a user's process, and an `OwnProvider` in a keeper."""

    leftovers: list[Leftover]
    # A service's calls that could not be released just then: their names, and how.
    unreleased: list[tuple[int, int]]
    # Calls that nobody may be listening to. Their replies must not fill the arena.
    unattended: set[weakref.ref[native.Ticket]]

    @property
    def arena(self) -> native.Arena:
        """The arena that was joined last. It may have moved or ended since."""

    def join(self, deadline: Deadline) -> Steps[native.Arena]:
        """`arena`, after joining the channel's present one if need be."""

    def can_replace(self, arena: native.Arena, error: Moved | Broken) -> bool:
        """Whether `join` may find another arena than this one, which has failed."""

    def grow(self, arena: native.Arena, size: int, deadline: Deadline) -> Steps[None]:
        """Ask for a larger arena than this one, for a backlog of messages of `size` bytes."""

    def make_room(
        self, arena: native.Arena, size: int, deadline: Deadline
    ) -> Steps[BlockSpec | None]:
        """Ask for an arena that takes such a message. Returns a stub if it must overflow."""

    def upload(self, token: int, message: Message, deadline: Deadline) -> Steps[None]: ...

    def download(self, token: int, deadline: Deadline) -> Steps[Buffer | None]: ...

    def pin(self, token: int, handles: list[Any], deadline: Deadline) -> Steps[None]: ...

    def pinned(self, token: int, deadline: Deadline) -> Steps[list[Any] | None]: ...

    def failure(self) -> Steps[bytes]: ...

    def remote_sleeper(self) -> RemoteSleep | None: ...

    def on_crowded(self, arena: native.Arena) -> None:
        """Called before a copy is handed out because too much is kept. It may raise."""
