"""What a keeper holds and does for one channel on its node."""

import contextlib
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import ray

from obswire import _ray
from obswire._client.compression import Compressor
from obswire._client.keeper_calls import HostedCalls
from obswire._errors import Broken
from obswire._keepers.arenas import Arenas
from obswire._keepers.attachments import Attachments
from obswire._memory.native import Buffer, this_process
from obswire._relay.budget import Budget
from obswire._shm import native
from obswire._shm.address import ArenaRef, Settings
from obswire._shm.arena_provider import Leftover
from obswire._shm.background import Tasks, in_thread
from obswire._shm.local_calls import LocalServicePort
from obswire._shm.messages import BlockSpec, Message
from obswire._shm.states import EndReason, Flag, Moved
from obswire._shm.waiting import Await, Copy, Deadline, Pause, Steps, run, run_async, threads
from obswire._stats.stats import NodeStats

# Has the keeper end the channel of this name, because of this error.
OnError = Callable[[str, Exception], None]


class OwnProvider:
    """The `ArenaProvider` of a keeper's own ports."""

    def __init__(self, settings: Settings, budget: Budget, in_flight: int) -> None:
        self.leftovers: list[Leftover] = []
        self.unreleased: list[tuple[int, int]] = []
        self.unattended: set[weakref.ref[native.Ticket]] = set()
        self.arenas = Arenas(settings, self.leftovers, budget, in_flight)
        self.attachments = Attachments()

    @property
    def arena(self) -> native.Arena:
        return self.arenas.live.arena

    def join(self, deadline: Deadline) -> Steps[native.Arena]:
        while Flag.MOVED in self.arena.flags:  # another thread is just finishing the move
            yield Pause(0.001)
        return self.arena

    def can_replace(self, arena: native.Arena, error: Moved | Broken) -> bool:
        return isinstance(error, Moved)

    def grow(self, arena: native.Arena, size: int, deadline: Deadline) -> Steps[None]:
        if (live := self.arenas.live).arena is arena:
            yield Await(threads.submit(self.arenas.grow, live.number, size))

    def make_room(
        self, arena: native.Arena, size: int, deadline: Deadline
    ) -> Steps[BlockSpec | None]:
        if (live := self.arenas.live).arena is not arena:
            return None
        stub: BlockSpec | None = yield Await(threads.submit(self.make_room_in, live.number, size))
        return stub

    def make_room_in(self, generation: int, size: int) -> BlockSpec | None:
        """This blocks. It frees old bodies first, so a fast stream cannot outrun the watcher."""
        self.attachments.sweep(partial(self.arenas.tokens, wait=True))
        return self.arenas.make_room(generation, size)

    def upload(self, token: int, message: Message, deadline: Deadline) -> Steps[None]:
        yield Copy(partial(message.write, self.attachments.body_to_fill(token)), message.size)

    def download(self, token: int, deadline: Deadline) -> Steps[Buffer | None]:
        yield from ()
        return self.attachments.bodies.get(token)

    def pin(self, token: int, handles: list[Any], deadline: Deadline) -> Steps[None]:
        self.attachments.handles[token] = handles
        yield from ()

    def pinned(self, token: int, deadline: Deadline) -> Steps[list[Any] | None]:
        yield from ()
        return self.attachments.handles.get(token)

    def failure(self) -> Steps[bytes]:
        yield from ()
        return b""

    def remote_sleeper(self) -> None:
        """A keeper has no CPU to give up."""

    def on_crowded(self, arena: native.Arena) -> None:
        """A keeper keeps no views."""


class HostedChannel(HostedCalls):
    """The base of `Owner` and `Replica`. Making one admits its arena, which blocks."""

    def __init__(
        self, name: str, settings: Settings, on_error: OnError, in_flight: int = 0
    ) -> None:
        """`in_flight` is the bytes to set aside at once for frames."""
        self.name, self.settings = name, settings
        self.has_ended = False
        self._node = str(_ray.node_id())
        self._on_error = on_error
        self._tasks = Tasks(self._fail)
        self._budget = Budget(settings, self._tasks)
        self._provider = OwnProvider(settings, self._budget, in_flight)
        self._arenas, self._attachments = self._provider.arenas, self._provider.attachments
        self._port = LocalServicePort(self._provider)
        self._compressor = Compressor(settings.compression)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"

    def _fail(self, error: Exception) -> None:
        self._on_error(self.name, error)

    def tend(self) -> bool:
        """This runs in the watcher's thread, so a busy event loop cannot delay recovery."""
        with contextlib.suppress(Broken, Moved):  # it has just ended, or moved
            self._tend()
        return not self.has_ended

    def _tend(self) -> None:
        self._arenas.tend()
        run(self._port.tidy_in(self._port.arena))
        self._attachments.sweep(self._arenas.tokens)

    async def arena_ref(self) -> ArenaRef:
        live, keeper = self._arenas.live, ray.get_runtime_context().current_actor
        if self.has_ended:
            raise Broken(EndReason.DESTROYED)
        return ArenaRef(live.memory, live.number, this_process(), keeper, self.name)

    async def arena_to_join(self) -> ArenaRef | None:
        """None if the store has no room for the arena, so that only a proxy can reach it."""
        if self._arenas.live.memory is None:
            await in_thread(self._arenas.settle)
        ref = await self.arena_ref()
        return None if ref.memory is None else ref

    async def sees(self, generation: int, pid: int) -> bool:
        live = self._arenas.live
        return generation != live.number or live.arena.has_peer(pid)

    async def grow(self, generation: int, size: int) -> bool:
        return await in_thread(self._arenas.grow, generation, size)

    async def make_room(self, generation: int, size: int) -> BlockSpec | None:
        return await in_thread(self._provider.make_room_in, generation, size)

    async def write_piece(self, token: int, start: int, piece: bytes) -> None:
        self._attachments.write_piece(token, start, piece)

    async def read_piece(self, token: int, start: int) -> bytes | None:
        return self._attachments.read_piece(token, start)

    async def pin(self, token: int, handles: list[Any]) -> None:
        self._attachments.handles[token] = handles

    async def pinned(self, token: int) -> list[Any] | None:
        return self._attachments.handles.get(token)

    async def sleep(
        self, generation: int, bell: tuple[int, int, bool, int], seconds: float
    ) -> None:
        if (live := self._arenas.live).number == generation:
            await in_thread(native.Wait(live.arena, bell).sleep, seconds)

    async def raise_flags(self, flags: Flag) -> None:
        await in_thread(self._arenas.raise_flags, flags)

    async def node_stats(self) -> NodeStats:
        return await run_async(self._arenas.node_stats(self._node))

    async def destroy(self) -> None:
        self.has_ended = True
        self._tasks.cancel()
        await in_thread(self._arenas.end)
        self._budget.release()
        self._attachments.clear()
