"""One process's way to one channel. All its handles to that channel share it."""

import contextlib
import os
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import ray

from obswire._errors import Broken
from obswire._memory.native import is_alive
from obswire._transport import native, retention, session
from obswire._transport.address import Address, ArenaRef
from obswire._transport.calls import HomeCalls, KeeperClient, Request, Rerouted, SiteCalls
from obswire._transport.local import Leftover, LocalPort
from obswire._transport.port import NO_ARENA, Port
from obswire._transport.proxy import ProxyPort
from obswire._transport.sleeping import Doze
from obswire._transport.states import Crowded, Fate, Flag, Moved, Pattern
from obswire._transport.waiting import SLICE, Await, Deadline, Expired, Steps, run_in_background

# Even a timeout of 0 allows this long to join an arena or to grow one, which may start an actor.
_JOIN_GRACE = 60.0


@dataclass(frozen=True)
class Joined:
    """An arena that this process has joined, and its keeper."""

    arena: native.Arena
    generation: int
    keeper: KeeperClient[SiteCalls]
    keeper_process: tuple[int, int]


class Connection:
    """It chooses between the two ports, and is the `Host` of the local one.

    It holds no tether, so it does not keep the channel alive.
    """

    def __init__(self, address: Address, fate: Fate | None = None) -> None:
        self.address = address
        self.leftovers: list[Leftover] = []
        self.joined: Joined | None = None
        self._session = session.current()
        self._home = KeeperClient[HomeCalls](address.keeper, address.settings.id)
        self._local = LocalPort(self)
        self._proxy = ProxyPort(self._home, address.settings.compression, self._keep)
        # A weak reference, since a future keeps the event loops that have waited for it.
        self._joining: Callable[[], Future[None] | None] = lambda: None
        self._is_mappable = True
        self._fate, self._has_warned = fate, False

    @staticmethod
    def to(address: Address) -> "Connection":
        current = session.current()
        with current.lock:
            found: Connection | None = current.connections.get(address.settings.id)
            if found is None:
                found = current.connections[address.settings.id] = Connection(address)
        return found

    @property
    def fate(self) -> Fate | None:
        """Why this process can no longer use the channel, if it knows without asking."""
        if self._fate is not None:
            return self._fate
        return None if self._session is session.current() else Fate.RAY_SHUT_DOWN

    @property
    def home(self) -> KeeperClient[HomeCalls]:
        if (fate := self.fate) is not None:
            raise Broken(fate)
        return self._home

    def port(self, deadline: Deadline, *, writing: bool) -> Steps[Port]:
        """The way to write or to read. Away from home, at most one of them is in shared memory."""
        if (fate := self.fate) is not None:
            raise Broken(fate)
        node = self._session.node
        has_outpost = node is not None and self.address.settings.has_outposts(writing=writing)
        if node == self.address.node or has_outpost:
            if self._is_mappable and not self.arena.is_attached:
                yield from self._await_join(deadline)
            if self._is_mappable:
                return self._local
        return self._proxy

    def _keep(self) -> None:
        """See that the proxy's leftovers outlive the handles."""
        self._session.watch(self)

    def destroy(self) -> Request[None] | None:
        """End the channel on this node at once, and ask its keeper to end it everywhere."""
        if self.fate is not None:
            return None
        self._fate = Fate.DESTROYED
        self.arena.raise_flags(Flag.DESTROYED)
        self.arena.detach(Fate.DESTROYED)
        self._proxy.leftovers.clear()
        self.leftovers.clear()
        # A Ray Client driver may have disconnected.
        return self._home.ask(HomeCalls.destroy) if ray.is_initialized() else None

    def tend(self) -> bool:
        """Leave an arena that has moved or ended, so that Ray gets its memory back."""
        if (joined := self.joined) is not None and joined.arena.is_attached:
            try:
                joined.arena.check()
                if not is_alive(*joined.keeper_process):
                    raise Broken(Fate.KEEPER_GONE)
            except Moved:
                self._leave(joined.arena, Fate.MOVED)
            except Broken as error:
                self._leave(joined.arena, error.args[0])
                self.leftovers.clear()
        return self.arena.is_attached or bool(self.leftovers or self._proxy.leftovers)

    @property
    def _is_away(self) -> bool:
        return self._session.node != self.address.node

    def _leave(self, arena: native.Arena, fate: Fate) -> None:
        """Detach. If an outpost has ended, only its users can tell the home what it had taken."""
        joined = self.joined
        is_outpost = self._is_away and self.fate is None
        if is_outpost and joined is not None and joined.arena is arena:
            with contextlib.suppress(Broken, Moved):  # another thread has left it already
                if fate is not Fate.MOVED or not is_alive(*joined.keeper_process):
                    arena.raise_flags(Flag.DESTROYED)  # so that the counts are final
                    counts = arena.sent, arena.dropped
                    self._home.ask(HomeCalls.note_counts, joined.keeper.site, *counts).ignore()
        arena.detach(fate)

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
            self._leave(arena, Fate.MOVED)
            return True
        # An outpost can end while the channel lives on. If the channel is gone, the call to its
        # home will say so, and with Ray's word on the cause.
        if self._is_away:
            self._leave(arena, Fate.KEEPER_GONE)
        return self._is_away or arena.fate is Fate.KEEPER_GONE

    def _await_join(self, deadline: Deadline) -> Steps[None]:
        """All who wait share one join, which goes on even if they all give up."""
        home = self.home
        with self._session.lock:
            joining = self._joining()
            if joining is None or joining.done():
                if self.arena.is_attached:
                    return
                joining = run_in_background(self._join(home))
                self._joining = weakref.ref(joining)
        while True:
            with contextlib.suppress(Expired):
                yield Await(joining, min(deadline.left(_JOIN_GRACE), SLICE))
                return
            self._session.check()  # after `ray.shutdown()` no answer will come
            deadline.check(_JOIN_GRACE)

    def _join(self, home: KeeperClient[HomeCalls]) -> Steps[None]:
        while self._is_mappable and not self.arena.is_attached:
            ref = yield from home.ask(HomeCalls.arena_on, str(self._session.node)).answer()
            self._session.check()
            if ref is None:
                self._is_mappable = False
            elif (refusal := (yield from self._try_joining(ref))) is not None:
                raise Broken(refusal)

    def _try_joining(self, ref: ArenaRef) -> Steps[str | None]:
        """Join an arena, unless it ends meanwhile. Returns a reason if no other would do either."""
        keeper = KeeperClient[SiteCalls](ref.keeper, ref.site)
        try:
            if not is_alive(*ref.keeper_process):
                # If it answers, we are in another container, and it would take us for dead too.
                yield from keeper.ask(SiteCalls.arena_ref).answer()
                self._is_mappable = False
                return None
            memory = yield from Request[Any](ref.memory).answer()
        except Broken:
            if self._is_away:
                return None
            raise
        try:
            arena = self._session.join(self.address.settings.id, memory, self.leftovers)
        except Crowded as error:
            has_grown = yield from keeper.ask(SiteCalls.grow, ref.generation, 0).answer()
            return None if has_grown else str(error)
        with contextlib.suppress(Broken):
            if not (yield from keeper.ask(SiteCalls.sees, ref.generation, os.getpid()).answer()):
                return (
                    f"Ray {ray.__version__} gave this process a copy of the channel's memory, "
                    "where obswire needs it shared. Use a Ray version that obswire was tested with."
                )
            self.joined = Joined(arena, ref.generation, keeper, ref.keeper_process)
            self._session.watch(self)
        return None

    # ---- The rest of what the local port needs ----

    @property
    def _present(self) -> Joined:
        if self.fate is not None or self.joined is None:
            raise Broken(self.fate or Fate.NOT_JOINED)
        return self.joined

    def grow(self, arena: native.Arena, size: int, deadline: Deadline) -> Steps[None]:
        joined = self._present
        if joined.arena is arena:
            request = joined.keeper.ask(SiteCalls.grow, joined.generation, size)
            yield from request.answer(deadline.left(_JOIN_GRACE))

    def pin(self, token: int, handles: list[Any], deadline: Deadline) -> Steps[None]:
        return self._present.keeper.ask(SiteCalls.pin, token, handles).answer_by(deadline)

    def pinned(self, token: int, deadline: Deadline) -> Steps[list[Any] | None]:
        return self._present.keeper.ask(SiteCalls.pinned, token).answer_by(deadline)

    def failure(self) -> Steps[bytes]:
        return self.home.ask(HomeCalls.failure).answer()

    def dozer(self) -> Doze:
        keeper, generation = self._present.keeper, self._present.generation
        return lambda wait, seconds: keeper.ask(SiteCalls.doze, generation, wait.bell, seconds).ref

    def on_crowded(self, arena: native.Arena) -> None:
        lends = self.address.settings.pattern is Pattern.CHANNEL
        if lends and not self._has_warned and retention.is_to_blame(arena):
            self._has_warned = True
            retention.warn(arena)
