"""One process's way to one channel. All its handles to that channel share it."""

import contextlib
import os
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import ray

from obswire._client import overflow
from obswire._client.keeper_calls import HostedCalls, LastState, OwnerCalls
from obswire._client.proxy import ProxyPort
from obswire._client.rpc import KeeperClient, Rpc
from obswire._errors import Broken, Closed, ObswireError
from obswire._memory.native import Buffer, is_alive
from obswire._shm import native, retention, session
from obswire._shm.address import Address, ArenaRef
from obswire._shm.arena_provider import Leftover
from obswire._shm.background import run_in_background
from obswire._shm.local_calls import LocalServicePort
from obswire._shm.messages import BlockSpec, Message
from obswire._shm.port import NO_ARENA, ServicePort
from obswire._shm.sleeping import RemoteSleep
from obswire._shm.states import EndReason, Flag, Moved, NoRow, Pattern, Rerouted
from obswire._shm.waiting import SLICE, Await, Deadline, Expired, Steps

# Even a timeout of 0 allows this long to join an arena or to grow one, which may start an actor.
_JOIN_GRACE = 60.0


@dataclass(frozen=True)
class Joined:
    """An arena that this process has joined, and its keeper."""

    arena: native.Arena
    generation: int
    keeper: KeeperClient[HostedCalls]
    keeper_process: tuple[int, int]


class Connection:
    """It chooses between the two ports, and is the `ArenaProvider` of the local one.

    It holds no keepalive, so it does not keep the channel alive.
    """

    def __init__(self, address: Address, end_reason: EndReason | None = None) -> None:
        self.address = address
        self.leftovers: list[Leftover] = []
        self.unreleased: list[tuple[int, int]] = []
        self.unattended: set[weakref.ref[native.Ticket]] = set()
        self.joined: Joined | None = None
        self._session = session.current()
        self._owner = KeeperClient[OwnerCalls](address.keeper, address.settings.id)
        self.local = LocalServicePort(self)
        self.proxy = ProxyPort(self._owner, address.settings.compression, self._keep)
        # A weak reference, since a future keeps the event loops that have waited for it.
        self._joining: Callable[[], Future[None] | None] = lambda: None
        self._is_mappable = True
        self._end_reason, self._has_warned = end_reason, False
        self.last_state: LastState | None = None

    @staticmethod
    def to(address: Address) -> "Connection":
        current = session.current()
        with current.lock:
            found: Connection | None = current.connections.get(address.settings.id)
            if found is None:
                found = current.connections[address.settings.id] = Connection(address)
        return found

    @property
    def end_reason(self) -> EndReason | None:
        """Why this process can no longer use the channel, if it knows without asking."""
        if self._end_reason is not None:
            return self._end_reason
        return None if self._session is session.current() else EndReason.RAY_SHUT_DOWN

    @property
    def owner(self) -> KeeperClient[OwnerCalls]:
        if (end_reason := self.end_reason) is not None:
            raise Broken(end_reason)
        return self._owner

    def port(self, deadline: Deadline, *, writing: bool) -> Steps[ServicePort]:
        """The port for writing or for reading. A replica serves only one of the two."""
        if (end_reason := self.end_reason) is not None:
            raise Broken(end_reason)
        node = self._session.node
        has_replica = node is not None and self.address.settings.has_replicas(writing=writing)
        if node == self.address.node or has_replica:
            if self._is_mappable and not self.arena.is_attached:
                yield from self._await_join(deadline)
            if self._is_mappable:
                return self.local
        return self.proxy

    def _keep(self) -> None:
        """See that the proxy's leftovers outlive the handles."""
        self._session.watcher.watch(self)

    def destroy(self) -> Rpc[None] | None:
        """End the channel on this node at once, and ask its keeper to end it everywhere."""
        if self.end_reason is not None:
            return None
        self._end_reason = EndReason.DESTROYED
        self.arena.raise_flags(Flag.DESTROYED)
        self.arena.detach(EndReason.DESTROYED)
        self.proxy.drop_leftovers()
        self.leftovers.clear()
        return self._owner.ask(OwnerCalls.destroy)

    def explain(self, error: Broken, *, writing: bool) -> Steps[ObswireError]:
        """The error to raise for a channel that is gone: `Closed` if that is all it comes to."""
        can_ask = self.address.keeper is not None and self._session is session.current()
        if error.args[:1] != (EndReason.DESTROYED,) or not can_ask:
            return error
        if self.last_state is None:
            try:
                asking = self._owner.ask(OwnerCalls.last_state)
                self.last_state = yield from asking.result_by(Deadline(0))
            except (Broken, Expired):
                return error
        was_closed, was_finished, _, keepers_error = self.last_state
        if keepers_error:
            return Broken(f"Its keeper actor has ended it, after this error: {keepers_error}")
        return Closed(EndReason.CLOSED) if (was_closed if writing else was_finished) else error

    def tend(self) -> bool:
        """Leave an arena that has moved or ended, so that Ray gets its memory back."""
        if (joined := self.joined) is not None and joined.arena.is_attached:
            try:
                joined.arena.check()
                if not is_alive(*joined.keeper_process):
                    raise Broken(EndReason.KEEPER_GONE)
            except Moved:
                self._leave(joined.arena, EndReason.MOVED)
            except Broken as error:
                self._leave(joined.arena, error.args[0])
                self.leftovers.clear()
        return self.arena.is_attached or bool(self.leftovers) or self.proxy.has_leftovers

    @property
    def _is_away(self) -> bool:
        return self._session.node != self.address.node

    def _leave(self, arena: native.Arena, end_reason: EndReason) -> None:
        """Detach. If a replica has ended, only its users can tell the owner what it had taken."""
        joined = self.joined
        is_replica = self._is_away and self.end_reason is None
        if is_replica and joined is not None and joined.arena is arena:
            with contextlib.suppress(Broken, Moved):  # another thread has left it already
                if end_reason is not EndReason.MOVED or not is_alive(*joined.keeper_process):
                    arena.raise_flags(Flag.DESTROYED)  # so that the counts are final
                    counts = arena.sent, arena.dropped
                    self._owner.ask(OwnerCalls.note_counts, joined.keeper.name, *counts).ignore()
        arena.detach(end_reason)

    # ---- Joining ----

    @property
    def arena(self) -> native.Arena:
        return NO_ARENA if self.joined is None else self.joined.arena

    def join(self, deadline: Deadline) -> Steps[native.Arena]:
        while not self.arena.is_attached:
            if not self._is_mappable:
                raise Rerouted
            yield from self._await_join(deadline)
        return self.arena

    def can_replace(self, arena: native.Arena, error: Moved | Broken) -> bool:
        if isinstance(error, Moved):
            self._leave(arena, EndReason.MOVED)
            return True
        # A replica can end while the channel lives on. If the channel is gone, the call to its
        # owner will say so, and with Ray's word on the cause.
        if self._is_away:
            self._leave(arena, EndReason.KEEPER_GONE)
        return self._is_away or arena.end_reason is EndReason.KEEPER_GONE

    def _await_join(self, deadline: Deadline) -> Steps[None]:
        """All who wait share one join, which goes on even if they all give up."""
        owner = self.owner
        with self._session.lock:
            joining = self._joining()
            if joining is None or joining.done():
                if self.arena.is_attached:
                    return
                joining = run_in_background(self._join(owner))
                self._joining = weakref.ref(joining)
        while True:
            with contextlib.suppress(Expired):
                yield Await(joining, min(deadline.left(_JOIN_GRACE), SLICE))
                return
            self._session.check()  # after `ray.shutdown()` no answer will come
            deadline.check(_JOIN_GRACE)

    def _join(self, owner: KeeperClient[OwnerCalls]) -> Steps[None]:
        while self._is_mappable and not self.arena.is_attached:
            ref = yield from owner.ask(OwnerCalls.arena_on, str(self._session.node)).result()
            self._session.check()
            if ref is None:
                self._is_mappable = False
            elif (refusal := (yield from self._try_joining(ref))) is not None:
                raise Broken(refusal)

    def _try_joining(self, ref: ArenaRef) -> Steps[str | None]:
        """Join an arena, unless it ends meanwhile. Returns a reason if no other would do either."""
        keeper = KeeperClient[HostedCalls](ref.keeper, ref.name)
        try:
            if not is_alive(*ref.keeper_process):
                # If it answers, we are in another container, and it would take us for dead too.
                yield from keeper.ask(HostedCalls.arena_ref).result()
                self._is_mappable = False
                return None
            memory = yield from Rpc[Any](ref.memory).result()
        except Broken:
            if self._is_away:
                return None
            raise
        try:
            arena = self._session.join(self.address.settings.id, memory, self.leftovers)
        except NoRow as error:
            has_grown = yield from keeper.ask(HostedCalls.grow, ref.generation, 0).result()
            return None if has_grown else str(error)
        with contextlib.suppress(Broken):
            if not (yield from keeper.ask(HostedCalls.sees, ref.generation, os.getpid()).result()):
                return (
                    f"Ray {ray.__version__} gave this process a copy of an object, "
                    "where obswire needs it shared. Use a Ray version that obswire was tested with."
                )
            self.joined = Joined(arena, ref.generation, keeper, ref.keeper_process)
            self._session.watcher.watch(self)
        return None

    # ---- The rest of what the local port needs ----

    @property
    def _present(self) -> Joined:
        if self.end_reason is not None or self.joined is None:
            raise Broken(self.end_reason or EndReason.NOT_JOINED)
        return self.joined

    def grow(self, arena: native.Arena, size: int, deadline: Deadline) -> Steps[None]:
        joined = self._present
        if joined.arena is arena:
            request = joined.keeper.ask(HostedCalls.grow, joined.generation, size)
            yield from request.result(deadline.left(_JOIN_GRACE))

    def make_room(
        self, arena: native.Arena, size: int, deadline: Deadline
    ) -> Steps[BlockSpec | None]:
        joined = self._present
        if joined.arena is not arena:
            return None
        request = joined.keeper.ask(HostedCalls.make_room, joined.generation, size)
        return (yield from request.result(deadline.left(_JOIN_GRACE)))

    def upload(self, token: int, message: Message, deadline: Deadline) -> Steps[None]:
        return overflow.upload(self._present.keeper, token, message, deadline)

    def download(self, token: int, deadline: Deadline) -> Steps[Buffer | None]:
        return overflow.download(self._present.keeper, token, deadline)

    def pin(self, token: int, handles: list[Any], deadline: Deadline) -> Steps[None]:
        return self._present.keeper.ask(HostedCalls.pin, token, handles).result_by(deadline)

    def pinned(self, token: int, deadline: Deadline) -> Steps[list[Any] | None]:
        return self._present.keeper.ask(HostedCalls.pinned, token).result_by(deadline)

    def failure(self) -> Steps[bytes]:
        return self.owner.ask(OwnerCalls.failure).result()

    def remote_sleeper(self) -> RemoteSleep:
        keeper, generation = self._present.keeper, self._present.generation
        return lambda wait, seconds: (
            keeper.ask(HostedCalls.sleep, generation, wait.bell, seconds).ref
        )

    def on_crowded(self, arena: native.Arena) -> None:
        lends = self.address.settings.pattern is Pattern.CHANNEL
        if lends and not self._has_warned and retention.is_to_blame(arena):
            self._has_warned = True
            retention.warn(arena)
