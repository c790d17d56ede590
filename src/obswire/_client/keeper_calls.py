"""The RPCs that a keeper answers for one channel. `obswire._keepers` implements them.

A channel is hosted as its *owner* on its own node, and as a *replica* on any other.
"""

from typing import Any, NamedTuple, Protocol

import ray

from obswire._client.frames import Frame
from obswire._client.rpc import cancellable, repeatable
from obswire._ray.keepalive import Keepalive
from obswire._shm.address import ArenaRef
from obswire._shm.messages import BlockSpec, Encoded
from obswire._shm.port import Counts
from obswire._shm.states import Flag
from obswire._stats.stats import NodeStats, Stats

# A client of the proxy, and the number that it gave to one of its calls or groups.
Key = tuple[str, int]


class LastState(NamedTuple):
    """How a channel stood when it was destroyed."""

    was_closed: bool = False
    was_finished: bool = False  # closed in good order, with nothing left to receive
    sent: int = 0
    error: str = ""  # the keeper's own, if that is what ended it


class HostedCalls(Protocol):
    """What both an owner and a replica answer."""

    @repeatable
    async def arena_ref(self) -> ArenaRef: ...

    @repeatable
    async def sees(self, generation: int, pid: int) -> bool:
        """Whether the row that a process wrote on joining shows here: is the memory shared?"""

    @repeatable
    async def grow(self, generation: int, size: int) -> bool:
        """Move to a larger arena, for a backlog of messages of `size` bytes. False if it cannot."""

    @repeatable
    async def make_room(self, generation: int, size: int) -> BlockSpec | None:
        """Try to move to an arena that takes such a message. Returns a stub if it must overflow."""

    @repeatable
    async def write_piece(self, token: int, start: int, piece: bytes) -> None:
        """Hold part of a message that has overflowed, until no block has its token."""

    @repeatable
    async def read_piece(self, token: int, start: int) -> bytes | None: ...

    async def pin(self, token: int, handles: list[Any]) -> None:
        """Hold the Ray handles in a message, until no block has its token."""

    @repeatable
    async def pinned(self, token: int) -> list[Any] | None: ...

    @repeatable
    async def sleep(
        self, generation: int, bell: tuple[int, int, bool, int], seconds: float
    ) -> None:
        """Sleep for a task, which gives up its CPU while it waits for the response."""

    @repeatable
    async def raise_flags(self, flags: Flag) -> None: ...

    @repeatable
    async def node_stats(self) -> NodeStats: ...

    @repeatable
    async def destroy(self) -> None: ...


class ProxyCalls(Protocol):
    """What an owner does for a process that cannot map its arena: the work of a `Port`.

    Those that take `seconds` wait that long at most, and then return None.
    """

    async def enroll(self) -> tuple[str, Keepalive]:
        """An id for a new client. What is held for it is freed when its keepalive is gone."""

    @cancellable
    async def send(
        self, client: str, message: Encoded, seconds: float, order: int
    ) -> int | None: ...

    async def send_all(self, messages: list[Encoded]) -> bool: ...

    async def receive(self, limit: int) -> Frame | None:
        """This never waits, or it could take a message for a client that has died meanwhile."""

    async def receive_all(self, count: int) -> Frame | None: ...

    @repeatable
    async def wait_for_message(self, seconds: float) -> bool | None: ...

    @repeatable
    async def newest(self, newer_than: int, seconds: float) -> Frame | None:
        """Its label is the version."""

    @repeatable
    async def counts(self) -> Counts: ...

    async def place(self, key: Key, request: Encoded, awaited: bool, seconds: float) -> bool | None:
        """Make a call to a service."""

    @repeatable
    async def reply_to(self, key: Key, seconds: float) -> Frame | None:
        """Its label is the call's `Ending`."""

    async def take(
        self, key: Key, most: int, wait: float, window: int, seconds: float
    ) -> Frame | None:
        """The requests of a new group."""

    async def keep_only(self, key: Key, indices: list[int]) -> None: ...

    async def answer(self, key: Key, replies: list[Encoded], failed: bool) -> None: ...

    @repeatable
    async def release(self, key: Key, is_unseen: bool) -> None:
        """Hang up on a call, or drop a group. The calls of an unseen group return to the queue."""


class OwnerCalls(HostedCalls, ProxyCalls, Protocol):
    """What only the owner answers."""

    @repeatable
    async def arena_on(self, node: str) -> ArenaRef | None:
        """That node's arena, which is made whenever it has none. None means: use the proxy."""

    @repeatable
    async def note_counts(self, replica: str, sent: int, dropped: int) -> None:
        """A sender's last sight of a replica that has ended, so that its losses are counted."""

    @repeatable
    async def note_server(self) -> None:
        """A process is still in its loop over a service's calls."""

    @repeatable
    async def close(self) -> None: ...

    async def close_after(self, refs: list[ray.ObjectRef], ignore_failures: bool) -> bool:
        """False if it was called before."""

    @repeatable
    async def failure(self) -> bytes:
        """The pickled error of the task whose failure closed the channel, or nothing."""

    @repeatable
    async def last_state(self) -> LastState:
        """The keeper answers this even after the channel has ended."""

    @repeatable
    async def stats(self) -> Stats: ...

    async def export_metrics(self, label: str, interval: float) -> None: ...
