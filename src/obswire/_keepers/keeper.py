"""The actor that owns the shared memory of one process's channels on one node."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable, Coroutine
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import ray

from obswire import _ray
from obswire._client.keeper_calls import LastState, OwnerCalls
from obswire._client.rpc import Envelope, KeeperClient
from obswire._errors import Broken, ObswireError
from obswire._keepers import growth, names
from obswire._keepers.hosted_channel import HostedChannel
from obswire._keepers.owner import Owner
from obswire._keepers.pool import KeeperPool
from obswire._keepers.replica import Replica
from obswire._keepers.rpc_cache import RpcCache
from obswire._memory import admission
from obswire._ray.keepalive import Keepalive, refs_in_scope
from obswire._relay.source_sink import RelayCalls
from obswire._shm import session
from obswire._shm.address import Address, Settings
from obswire._shm.background import Tasks, in_thread, log, report_while_running
from obswire._shm.states import EndReason
from obswire._stats.stats import Stats

T = TypeVar("T")

_REMEMBERED = 4096  # channels whose last state is kept after their end


class Keeper:
    """It takes no CPU slot, never restarts, and ends with the process that started it."""

    def __init__(self, name: str, linger: float) -> None:
        """It ends by itself once it has had no channel for `linger` seconds."""
        self._name, self._linger = name, linger
        self._hosted: dict[str, HostedChannel] = {}
        self._keepalives: dict[str, set[str]] = {}  # of each owner: the refs that handles may hold
        self._names: dict[str, bytes] = {}  # of each owner that has one: its key in the registry
        self._openings: dict[str, asyncio.Task[Any]] = {}
        self._endings: dict[str, asyncio.Task[None]] = {}
        self._last_states: OrderedDict[str, LastState] = OrderedDict()
        self._last_used, self._is_retiring = time.monotonic(), False
        self._responses = RpcCache()
        self._tasks = Tasks(lambda error: log.error("A keeper's task failed", exc_info=error))

    # ---- RPCs that are not for one channel. Each may be delivered twice. ----

    async def open_owner(
        self, settings: Settings, namespace: str
    ) -> tuple[Address, Keepalive] | None:
        """Make a channel. None if its name is taken."""
        if settings.id in self._hosted and settings.id not in self._openings:
            return await self.address_of(settings.id)
        return await self._open_once(settings.id, lambda: self._open_owner(settings, namespace))

    async def _open_once(self, name: str, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Opening takes a while, in which its RPC may be delivered again, or be cancelled."""
        if name not in self._openings:
            self._openings[name] = asyncio.create_task(work())
            self._openings[name].add_done_callback(lambda _: self._openings.pop(name))
        opened: T = await asyncio.shield(self._openings[name])
        return opened

    async def _open_owner(
        self, settings: Settings, namespace: str
    ) -> tuple[Address, Keepalive] | None:
        def make() -> Owner:
            capacity = settings.capacity or admission.default_capacity()
            ceiling = growth.ceiling(admission.channels_share())
            return Owner(replace(settings, capacity=capacity, ceiling=ceiling), self._fail, POOL)

        await self._open(make)
        if settings.name is not None:
            key = names.key(namespace, settings.name)
            if not await in_thread(names.claim_soon, key, names.Holder(self._name, settings.id)):
                await self._end(settings.id)
                return None
            self._names[settings.id] = key
        return await self.address_of(settings.id)

    async def open_replica(
        self, name: str, settings: Settings, in_flight: int, owner: KeeperClient[RelayCalls]
    ) -> None:
        make = partial(Replica, name, settings, self._fail, in_flight, owner)
        if name not in self._hosted:
            await self._open_once(name, lambda: self._open(make))

    async def _open(self, make: Callable[[], HostedChannel]) -> None:
        if self._is_retiring:
            raise Broken(EndReason.KEEPER_GONE)
        self._loop, watcher = asyncio.get_running_loop(), session.current().watcher
        self._loop.set_exception_handler(report_while_running)
        watcher.watch(self)
        try:
            hosted = await in_thread(make)
            self._hosted[hosted.name] = hosted
            watcher.watch(hosted)
        finally:
            self._last_used = time.monotonic()

    async def address_of(self, channel: str) -> tuple[Address, Keepalive]:
        """What a new handle needs. The channel lasts while any process holds the keepalive."""
        settings, me = self._find(channel).settings, ray.get_runtime_context().current_actor
        ref = me.nothing.remote()  # unlike an object that is put, its result takes no store memory
        self._keepalives.setdefault(channel, set()).add(ref.hex())
        return Address(settings, str(_ray.node_id()), me), Keepalive(ref)

    async def nothing(self) -> None:
        pass

    async def serves(self, channel: str) -> bool:
        return channel in self._hosted

    async def all_stats(self) -> dict[str, Stats]:
        owners = [each for each in self._hosted.values() if isinstance(each, Owner)]
        found = await asyncio.gather(*(owner.stats() for owner in owners), return_exceptions=True)
        return {
            owner.title: stats
            for owner, stats in zip(owners, found, strict=True)
            if isinstance(stats, Stats)
        }

    async def acknowledge(self, rpcs: list[int]) -> None:
        self._responses.forget(rpcs)

    # ---- RPCs for one channel ----

    async def dispatch(self, envelope: Envelope, /, *args: Any, **kwargs: Any) -> Any:
        """The other end of `KeeperClient.ask`."""
        return await self._deliver(envelope, args, kwargs)

    async def _deliver(self, envelope: Envelope, args: Any, kwargs: Any) -> Any:
        name, method = envelope.name, envelope.method
        self._responses.forget(envelope.acks)

        async def work() -> Any:
            if method == OwnerCalls.destroy.__name__:
                return await self._end(name)
            if method == OwnerCalls.last_state.__name__ and name in self._last_states:
                return self._last_states[name]
            return await getattr(self._find(name), method)(*args, **kwargs)

        response = work() if envelope.id is None else self._responses.once(envelope.id, work)
        return await (response if envelope.is_cancellable else asyncio.shield(response))

    def _find(self, name: str) -> HostedChannel:
        if (hosted := self._hosted.get(name)) is None:
            raise Broken(EndReason.DESTROYED)
        return hosted

    # ---- Ending channels ----

    def _fail(self, name: str, error: Exception) -> None:
        """End a channel whose background work has failed, so that nobody waits for that work."""
        if not isinstance(error, ObswireError):
            log.error("Ending %s", name, exc_info=error)
        self._tasks.spawn(self._end(name, repr(error)))

    async def _end(self, name: str, error: str = "") -> None:
        """End a channel once, however many ask for that at the same time."""
        if name in self._hosted and name not in self._endings:
            self._endings[name] = self._tasks.spawn(self._destroy(name, error))
        if name in self._endings:
            await asyncio.wait([self._endings[name]])

    async def _destroy(self, name: str, error: str) -> None:
        hosted = self._hosted[name]
        if isinstance(hosted, Owner):
            self._last_states[name] = (await hosted.last_state())._replace(error=error)
            if len(self._last_states) > _REMEMBERED:
                self._last_states.popitem(last=False)
        try:
            # The name goes first. While the channel is served, nobody can have taken it over.
            if (key := self._names.pop(name, None)) is not None:
                await in_thread(names.release, key)
        finally:
            del self._hosted[name]
            self._keepalives.pop(name, None)
            self._last_used = time.monotonic()
            try:
                await hosted.destroy()
            finally:
                del self._endings[name]

    # ---- Upkeep ----

    def tend(self) -> bool:
        self._loop.call_soon_threadsafe(lambda: self._tasks.spawn(self._end_the_unused()))
        return True

    async def _end_the_unused(self) -> None:
        self._responses.forget_the_unclaimed()
        in_scope = refs_in_scope() if self._keepalives else set()
        for name, refs in self._keepalives.items():
            refs &= in_scope
            owner = self._hosted[name]
            if not refs or (isinstance(owner, Owner) and owner.is_destroyed):
                self._tasks.spawn(self._end(name))

        is_idle = not self._hosted and not self._endings and not self._openings
        if is_idle and time.monotonic() - self._last_used > self._linger:
            self._is_retiring = True
            ray.kill(ray.get_runtime_context().current_actor)


POOL = KeeperPool(Keeper)
