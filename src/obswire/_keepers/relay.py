"""The home keeper's side of each other node: bringing messages in, or sending the newest out."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Iterator
from typing import Any

import numpy as np
import ray

from obswire._errors import Broken, Closed
from obswire._keepers.outpost import Cargo, Parcel
from obswire._transport import native, stats
from obswire._transport.calls import answer
from obswire._transport.port import Packed, Port
from obswire._transport.proxy import INLINE_LIMIT
from obswire._transport.waiting import Deadline, Expired, run_async

_WINDOW = 3  # parcels under way from one node: one being packed, one moved and one unpacked
_PARCEL_LIMIT = 8 * 2**20
_CENSUS_PATIENCE = 2.0


class Budget:
    """The bytes that may be in Ray's store on their way here, handed out in turn."""

    def __init__(self, total: int) -> None:
        self.total = self._free = total
        self._turn = asyncio.Lock()
        self._returned = asyncio.Event()

    async def take(self, nbytes: int) -> None:
        async with self._turn:
            while self._free < nbytes:
                self._returned.clear()
                await self._returned.wait()
            self._free -= nbytes

    def give(self, nbytes: int) -> None:
        self._free += nbytes
        self._returned.set()


class Branch:
    """One outpost, as its home keeper knows it."""

    def __init__(self, node: str, outpost: Any, port: Port) -> None:
        self.node = node
        self.outpost = outpost
        self.is_lost = False
        self._port = port
        self._known = stats.Census()

    async def call(self, method: str, *args: Any, seconds: float = float("inf")) -> Any:
        """Raises `Broken` if the outpost is dead."""
        try:
            return await run_async(answer(getattr(self.outpost, method).remote(*args), seconds))
        except Broken:
            self._give_up()
            raise

    def _give_up(self) -> None:
        """An outpost that nobody serves must die, so that its node's users get a new one."""
        self.is_lost = True
        ray.kill(self.outpost)

    @contextlib.contextmanager
    def _serving(self) -> Iterator[None]:
        try:
            yield
        except Broken:  # the outpost is dead, or the channel was destroyed
            pass
        except Exception:
            logging.getLogger("obswire").exception("Giving up the outpost on node %s", self.node)
            self._give_up()

    async def raise_flags(self, flags: int, seconds: float = float("inf")) -> None:
        with contextlib.suppress(Broken, Expired):
            await self.call("raise_flags", flags, seconds=seconds)

    async def refresh(self) -> None:
        """Get fresh figures, if the outpost gives them soon."""
        if not self.is_lost:
            with contextlib.suppress(Broken, Expired):
                fresh = await self.call("census", seconds=_CENSUS_PATIENCE)
                for counter in ("sent", "dropped"):  # a parcel may have brought later news
                    fresh.totals[counter] = max(fresh.totals[counter], self._known.totals[counter])
                self._known = fresh

    def share_of_stats(self) -> stats.Census:
        """What to add to the home arena's figures as they are this instant."""
        if self.is_lost:
            return stats.Census(lost_nodes=(self.node,))
        return stats.Census(processes=self._known.processes)


class Inbound(Branch):
    """Pulls parcels only while there is room for them, so a full channel blocks far senders."""

    def __init__(self, node: str, outpost: Any, port: Port, budget: Budget) -> None:
        super().__init__(node, outpost, port)
        self._budget = budget
        self._window = asyncio.Semaphore(1 if port.arena.maxsize else _WINDOW)
        self._parcels: asyncio.Queue[tuple[Parcel, Awaitable[Cargo], int] | None] = asyncio.Queue()
        self._collected = self._arrived = self._lost = self._bytes_under_way = 0

    async def run(self, after: "asyncio.Task[None] | None") -> None:
        """Move messages until the outpost is drained or dead, but none before `after` is done."""
        if after is not None:
            await asyncio.wait([after])
        pulling = asyncio.create_task(self._pull())
        pulling.add_done_callback(lambda _: self._parcels.put_nowait(None))
        while (next_up := await self._parcels.get()) is not None:
            with self._serving():
                await self._unload(*next_up)
            del next_up

    async def _pull(self) -> None:
        wanted = 0
        with self._serving():
            while True:
                await self._window.acquire()
                granted = wanted if wanted > INLINE_LIMIT else 0
                if granted:
                    await self._budget.take(granted)
                parcel = None
                try:
                    parcel = await self.call("collect", granted or INLINE_LIMIT)
                finally:
                    used = parcel.nbytes if parcel and granted else 0
                    self._budget.give(granted - used)
                if parcel is None:
                    return
                share = min(parcel.backlog, self._budget.total // _WINDOW, _PARCEL_LIMIT)
                wanted = max(parcel.next_size, share)
                self._note(parcel)
                self._parcels.put_nowait((parcel, asyncio.create_task(_fetch(parcel)), used))

    def _note(self, parcel: Parcel) -> None:
        known = self._known.totals
        known["sent"] = max(known["sent"], parcel.sent)
        known["dropped"] = max(known["dropped"], parcel.dropped)
        known["queued_bytes"] = parcel.backlog
        self._collected += parcel.count
        self._bytes_under_way += parcel.nbytes

    async def _unload(self, parcel: Parcel, fetched: Awaitable[Cargo], used: int) -> None:
        forward = self._port.arena.forward
        try:
            for data, handles in await fetched:
                if handles or not forward(data):
                    message = Packed(np.asarray(data), handles)
                    await run_async(self._port.send(message, Deadline(None), relayed=True))
                self._arrived += 1
                self._bytes_under_way -= len(data)
        except ray.exceptions.RayError:  # its node died before the cargo had crossed
            self._lost += parcel.count
            self._bytes_under_way -= parcel.nbytes
        finally:
            self._budget.give(used)
            self._window.release()

    def share_of_stats(self) -> stats.Census:
        share, known = super().share_of_stats(), self._known.totals
        on_node = known["sent"] - known["dropped"] - self._collected
        share.totals.update(
            sent=known["sent"] - self._arrived,
            dropped=known["dropped"],
            pickled=known["pickled"],
            blocked_seconds=known["blocked_seconds"],
            lost=self._lost + (on_node if self.is_lost else 0),
            queued=self._collected - self._arrived - self._lost + (0 if self.is_lost else on_node),
            queued_bytes=self._bytes_under_way + (0 if self.is_lost else known["queued_bytes"]),
        )
        return share


async def _fetch(parcel: Parcel) -> Cargo:
    if isinstance(parcel.cargo, ray.ObjectRef):
        cargo: Cargo = await parcel.cargo
        return cargo
    return parcel.cargo or Cargo([], [], {})


class Shared:
    """The newest message as one Ray object, for all nodes to fetch."""

    def __init__(self, port: Port) -> None:
        self._port = port
        self._turn = asyncio.Lock()
        self._newest: tuple[int, ray.ObjectRef | None] = 0, None

    async def newest(self) -> tuple[int, ray.ObjectRef | None]:
        async with self._turn:
            if self._port.arena.sent > self._newest[0]:
                received = await run_async(self._port.newest(self._newest[0], Deadline(None)))
                self._newest = received.order, await asyncio.to_thread(ray.put, received.packed())
            return self._newest


class Outbound(Branch):
    """Keeps an outpost's copy of the newest message fresh, skipping those it is too slow for."""

    def __init__(self, node: str, outpost: Any, port: Port, shared: Shared) -> None:
        super().__init__(node, outpost, port)
        self._shared = shared
        self._version = 0

    async def catch_up(self) -> None:
        version, message = await self._shared.newest()
        if version > self._version:
            await self.call("mirror", message)
            self._version = version

    async def run(self) -> None:
        def has_news() -> bool | native.Wait:
            return self._port.arena.has_newer(self._version)

        with self._serving():
            try:
                while await run_async(self._port.persist(has_news, Deadline(None))):
                    await self.catch_up()
            except Closed:
                await self.raise_flags(native.SHUT | native.SEALED)
