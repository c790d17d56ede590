"""What a keeper holds and does for one channel on its node."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, ParamSpec, TypeVar

import ray

from obswire import _ray
from obswire._errors import Broken, Closed
from obswire._keepers.arenas import Arenas
from obswire._keepers.transit import Transit
from obswire._memory.native import this_process
from obswire._transport import native
from obswire._transport.address import ArenaRef, Settings
from obswire._transport.bundles import Bundle
from obswire._transport.calls import SiteCalls, repeatable
from obswire._transport.compression import Compressor
from obswire._transport.local import Leftover, LocalPort
from obswire._transport.states import Fate, Flag, Moved, Outcome
from obswire._transport.stats import Census
from obswire._transport.waiting import Await, Copy, Deadline, Pause, Steps, run_async, threads

T = TypeVar("T")
P = ParamSpec("P")


async def in_thread(work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """As `asyncio.to_thread`, whose few threads a handful of waiting channels would use up."""
    return await asyncio.wrap_future(threads.submit(work, *args, **kwargs))


class OwnHost:
    """The `Host` of a keeper's own port."""

    def __init__(self, settings: Settings, transit: int) -> None:
        self.leftovers: list[Leftover] = []
        self.arenas = Arenas(settings, self.leftovers, transit)
        # The object refs and actor handles of live messages, held so that Ray keeps them.
        self.pins: dict[int, list[Any]] = {}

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

    def pin(self, token: int, handles: list[Any], deadline: Deadline) -> Steps[None]:
        self.pins[token] = handles
        yield from ()

    def pinned(self, token: int, deadline: Deadline) -> Steps[list[Any] | None]:
        yield from ()
        return self.pins.get(token)

    def failure(self) -> Steps[bytes]:
        yield from ()
        return b""

    def dozer(self) -> None:
        """A keeper has no CPU to give up."""

    def on_crowded(self, arena: native.Arena) -> None:
        """A keeper keeps no views."""


class Site(SiteCalls):
    """The base of `Home` and `Outpost`. Making one admits its arena, which blocks."""

    def __init__(self, name: str, settings: Settings, transit: int = 0) -> None:
        self.name, self.settings = name, settings
        self.has_ended = False
        self._node = str(_ray.node_id())
        self._host = OwnHost(settings, transit)
        self._arenas = self._host.arenas
        self._port = LocalPort(self._host)
        self._transit = Transit(settings.id, transit)
        self._compressor = Compressor(settings.compression)
        self._tasks: set[asyncio.Task[Any]] = set()

    def _spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Start work that is cancelled when the site ends."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def tend(self) -> None:
        """The keeper calls this five times a second, from one thread."""
        self._arenas.tend()
        known = set(self._host.pins)
        if known and (live := self._arenas.tokens()) is not None:
            for token in known - live:
                self._host.pins.pop(token, None)

    def _take_bundle(
        self, most: int | None, room: int, deadline: Deadline, may_borrow: bool = False
    ) -> Steps[tuple[Bundle, int]]:
        """The oldest messages that fit in `room` bytes, and the size of the one that did not."""

        def take(arena: native.Arena) -> Steps[tuple[list[native.Lease], int]]:
            leases: list[native.Lease] = []
            lease, left = native.Lease(arena), room
            outcome: Outcome | native.Wait | None
            outcome = yield from self._port.persist(lambda: lease.take(True, left), deadline)
            with contextlib.suppress(Closed, Moved):
                while outcome is Outcome.DONE:
                    leases.append(lease)
                    left -= lease.size
                    if len(leases) == most:
                        break
                    lease = native.Lease(arena)
                    outcome = lease.take(True, left)
            return leases, lease.size if outcome is Outcome.UNFIT else 0

        leases, next_size = yield from self._port.on_arena(take, deadline)
        try:
            handles = {i: self._host.pins[e.token] for i, e in enumerate(leases) if e.token}
            bundling = partial(Bundle.of, leases, handles, self._compressor, may_borrow)
            return (yield Copy(bundling, sum(lease.size for lease in leases))), next_size
        except BaseException:
            self._port.put_back(leases)
            raise
        finally:
            leases.clear()

    @repeatable
    async def arena_ref(self) -> ArenaRef:
        live, keeper = self._arenas.live, ray.get_runtime_context().current_actor
        if self.has_ended:
            raise Broken(Fate.DESTROYED)
        return ArenaRef(live.memory, live.number, this_process(), keeper, self.name)

    async def sees(self, generation: int, pid: int) -> bool:
        live = self._arenas.live
        return generation != live.number or live.arena.has_peer(pid)

    async def grow(self, generation: int, size: int) -> bool:
        return await in_thread(self._arenas.grow, generation, size)

    async def pin(self, token: int, handles: list[Any]) -> None:
        self._host.pins[token] = handles

    async def pinned(self, token: int) -> list[Any] | None:
        return self._host.pins.get(token)

    async def doze(self, generation: int, bell: tuple[int, int, bool, int], seconds: float) -> None:
        if (live := self._arenas.live).number == generation:
            await in_thread(native.Wait(live.arena, bell).sleep, seconds)

    @repeatable
    async def raise_flags(self, flags: Flag) -> None:
        await in_thread(self._arenas.raise_flags, flags)

    @repeatable
    async def census(self) -> Census:
        return await run_async(self._arenas.census(self._node))

    async def destroy(self) -> None:
        self.has_ended = True
        for task in self._tasks:
            task.cancel()
        await in_thread(self._arenas.end)
        self._transit.release()
        self._host.pins.clear()
