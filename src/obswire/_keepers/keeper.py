"""The actor that owns the shared memory of one process's channels on one node."""

import asyncio
import contextlib
import logging
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import ray

from obswire import _ray
from obswire._errors import Broken
from obswire._keepers import names
from obswire._keepers.answers import Answers
from obswire._keepers.home import Home
from obswire._keepers.patterns import HOMES, OUTPOSTS
from obswire._keepers.pool import KeeperPool
from obswire._keepers.site import Site, in_thread
from obswire._memory import admission
from obswire._ray.tether import Tether, refs_in_scope
from obswire._transport.address import Address, Settings
from obswire._transport.calls import Envelope
from obswire._transport.states import Fate, Moved
from obswire._transport.stats import Stats

_TEND_EVERY = 0.2


class Keeper:
    """It takes no CPU slot, never restarts, and ends with the process that started it."""

    def __init__(self, name: str, linger: float) -> None:
        """It ends by itself once it has had no channel for `linger` seconds."""
        self._name, self._linger = name, linger
        self._sites: dict[str, Site] = {}
        self._tethers: dict[str, set[str]] = {}  # of each home: the refs that handles may hold
        self._names: dict[str, bytes] = {}  # of each home that has one: its key in the registry
        self._opening, self._last_used, self._is_retiring = 0, time.monotonic(), False
        self._is_tended = False
        self._answers = Answers()

    # ---- Calls that are not for one site. Each may be delivered twice. ----

    async def open_home(self, settings: Settings, namespace: str) -> tuple[Address, Tether] | None:
        """Make a channel. None if its name is taken."""

        def make() -> Home:
            capacity = settings.capacity or admission.default_capacity()
            return HOMES[settings.pattern](replace(settings, capacity=capacity), POOL)

        if settings.id in self._sites:
            return await self.address_of(settings.id)
        await self._open(make)
        found = await self.address_of(settings.id)
        if settings.name is not None:
            key = names.key(namespace, settings.name)
            if not await in_thread(names.claim_soon, key, names.Holder(self._name, settings.id)):
                await self._end(settings.id)
                return None
            self._names[settings.id] = key
        return found

    async def open_outpost(self, name: str, settings: Settings, transit: int) -> None:
        if name not in self._sites:
            await self._open(lambda: OUTPOSTS[settings.pattern](name, settings, transit))

    async def _open(self, make: Callable[[], Site]) -> None:
        if self._is_retiring:
            raise Broken(Fate.KEEPER_GONE)
        if not self._is_tended:
            self._is_tended, loop = True, asyncio.get_running_loop()
            threading.Thread(target=self._tend, args=[loop], name="obswire", daemon=True).start()
        self._opening += 1
        try:
            site = await in_thread(make)
            self._sites[site.name] = site
        finally:
            self._opening -= 1
            self._last_used = time.monotonic()

    async def address_of(self, channel: str) -> tuple[Address, Tether]:
        """What a new handle needs. The channel lasts while any process holds the tether."""
        settings, me = self._site(channel).settings, ray.get_runtime_context().current_actor
        ref = me.nothing.remote()  # unlike an object that is put, its result takes no store memory
        self._tethers.setdefault(channel, set()).add(ref.hex())
        return Address(settings, str(_ray.node_id()), me), Tether(ref)

    async def nothing(self) -> None:
        pass

    async def serves(self, channel: str) -> bool:
        return channel in self._sites

    async def all_stats(self) -> dict[str, Stats]:
        homes = [site for site in self._sites.values() if isinstance(site, Home)]
        found = await asyncio.gather(*(home.stats() for home in homes), return_exceptions=True)
        return {
            home.title: stats
            for home, stats in zip(homes, found, strict=True)
            if isinstance(stats, Stats)
        }

    # ---- Calls for one site ----

    async def dispatch(self, envelope: Envelope, /, *args: Any, **kwargs: Any) -> Any:
        """The other end of `KeeperClient.ask`."""
        return await self._deliver(envelope, args, kwargs)

    async def _deliver(self, envelope: Envelope, args: Any, kwargs: Any) -> Any:
        site, method, call, receipts = envelope
        self._answers.settle(receipts)

        async def work() -> Any:
            if method == Site.destroy.__name__:
                return await self._end(site)
            return await getattr(self._site(site), method)(*args, **kwargs)

        return await (work() if call is None else self._answers.once(call, work))

    async def settle(self, receipts: list[int]) -> None:
        self._answers.settle(receipts)

    def _site(self, name: str) -> Site:
        if (site := self._sites.get(name)) is None:
            raise Broken(Fate.DESTROYED)
        return site

    async def _end(self, name: str) -> None:
        # The name goes first. While the site is served, nobody else can have taken the name over.
        if (key := self._names.pop(name, None)) is not None:
            await in_thread(names.release, key)
        if (site := self._sites.pop(name, None)) is not None:
            self._tethers.pop(name, None)
            self._last_used = time.monotonic()
            await site.destroy()

    # ---- Upkeep ----

    def _tend(self, loop: asyncio.AbstractEventLoop) -> None:
        """This has its own thread, so that a busy event loop cannot delay recovery from a death."""
        while True:
            time.sleep(_TEND_EVERY)
            self._tend_sites()
            asyncio.run_coroutine_threadsafe(self._end_the_unused(), loop)

    def _tend_sites(self) -> None:
        for site in list(self._sites.values()):
            try:
                with contextlib.suppress(Broken, Moved):  # it has just ended, or moved
                    site.tend()
            except Exception:
                logging.getLogger("obswire").exception("Could not tend %s", site.name)

    async def _end_the_unused(self) -> None:
        self._answers.forget_the_unclaimed()
        in_scope = refs_in_scope() if self._tethers else set()
        for refs in self._tethers.values():
            refs &= in_scope
        await asyncio.gather(*(self._end(name) for name, r in self._tethers.items() if not r))

        is_idle = not self._sites and not self._opening
        if is_idle and time.monotonic() - self._last_used > self._linger:
            self._is_retiring = True
            ray.kill(ray.get_runtime_context().current_actor)


POOL = KeeperPool(Keeper)
