"""The home keeper's side of each other node: bringing messages in, or sending the newest out."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, Concatenate, ParamSpec, TypeVar

import numpy as np
import ray

from obswire._errors import Broken, CapacityError, Closed
from obswire._keepers.outpost import Outpost, Parcel, Payload
from obswire._keepers.site import in_thread
from obswire._memory import admission
from obswire._transport.calls import KeeperClient
from obswire._transport.local import LocalPort
from obswire._transport.messages import Encoded
from obswire._transport.proxy import INLINE_LIMIT
from obswire._transport.states import Flag
from obswire._transport.stats import Census
from obswire._transport.waiting import Deadline, Expired, run_async

T = TypeVar("T")
P = ParamSpec("P")

_WINDOW = 3  # parcels under way from one node: one being packed, one moved and one unpacked
_PARCEL_LIMIT = 8 * 2**20
_CENSUS_PATIENCE = 2.0


class Budget:
    """The bytes that may be in Ray's store on their way here, handed out in turn."""

    def __init__(self, channel: str, total: int) -> None:
        self._channel, self._admitted = channel, 0
        self.total = self._free = total
        self._turn = asyncio.Lock()
        self._returned = asyncio.Event()

    async def admit(self, total: int = 0) -> None:
        """Set the bytes aside in this node's store, which waits until they are first needed."""
        if self._admitted < (total := max(total, self.total)):
            await in_thread(admission.add_transit, self._channel, total)
            self._admitted = total

    async def take(self, nbytes: int) -> None:
        async with self._turn:
            while self.total < nbytes:  # a channel that grows has let in a larger message
                try:
                    await self.admit(nbytes)
                except CapacityError:
                    continue  # admission has waited for room, and will wait again
                self._free, self.total = self._free + nbytes - self.total, nbytes
            while self._free < nbytes:
                self._returned.clear()
                await self._returned.wait()
            self._free -= nbytes

    def give(self, nbytes: int) -> None:
        self._free += nbytes
        self._returned.set()


class Branch:
    """One outpost, as its home keeper knows it."""

    def __init__(self, node: str, outpost: KeeperClient[Outpost], port: LocalPort) -> None:
        self.node = node
        self.outpost = outpost
        self.is_lost = False
        self._port = port
        self._known = Census()

    async def call(
        self,
        method: Callable[Concatenate[Outpost, P], Awaitable[T]],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T:
        """Raises `Broken` if the outpost is dead."""
        try:
            return await run_async(self.outpost.ask(method, *args, **kwargs).answer())
        except Broken:
            self._give_up()
            raise

    def _give_up(self) -> None:
        """An outpost that nobody serves must end, so that its node's users get a new one."""
        self.is_lost = True
        self.outpost.ask(Outpost.destroy)

    @contextlib.contextmanager
    def _serving(self) -> Iterator[None]:
        try:
            yield
        except Broken:  # the outpost is dead, or the channel was destroyed
            pass
        except Exception:
            logging.getLogger("obswire").exception("Giving up the outpost on node %s", self.node)
            self._give_up()

    async def raise_flags(self, flags: Flag) -> None:
        with contextlib.suppress(Broken):
            await self.call(Outpost.raise_flags, flags)

    async def destroy(self, patience: float) -> None:
        with contextlib.suppress(Broken, Expired):
            await run_async(self.outpost.ask(Outpost.destroy).answer(patience))

    async def refresh(self) -> None:
        """Get fresh figures, if the outpost gives them soon."""
        if not self.is_lost:
            with contextlib.suppress(Broken, TimeoutError):
                fresh = await asyncio.wait_for(self.call(Outpost.census), _CENSUS_PATIENCE)
                for counter in ("sent", "dropped"):  # a parcel may have brought later news
                    fresh.totals[counter] = max(fresh.totals[counter], self._known.totals[counter])
                self._known = fresh

    def share_of_stats(self) -> Census:
        """What to add to the home arena's figures as they are this instant."""
        if self.is_lost:
            return Census(lost_nodes=(self.node,))
        return Census(processes=self._known.processes)


class Inbound(Branch):
    """Pulls parcels only while there is room for them, so a full channel blocks far senders."""

    def __init__(
        self,
        node: str,
        outpost: KeeperClient[Outpost],
        port: LocalPort,
        budget: Budget,
        maxsize: int,
    ) -> None:
        super().__init__(node, outpost, port)
        self._budget = budget
        self._window = asyncio.Semaphore(1 if maxsize else _WINDOW)
        self._parcels: asyncio.Queue[tuple[Parcel, Awaitable[Payload], int] | None] = (
            asyncio.Queue()
        )
        self._collected = self._arrived = self._lost = self._bytes_under_way = 0

    async def run(self, after: "asyncio.Task[None] | None") -> None:
        """Move messages until the outpost is drained or dead, but none before `after` is done."""
        if after is not None:
            await asyncio.wait([after])
        pulling = asyncio.create_task(self._pull())
        pulling.add_done_callback(lambda _: self._parcels.put_nowait(None))
        try:
            while (next_up := await self._parcels.get()) is not None:
                with self._serving():
                    await self._unload(*next_up)
                del next_up
        finally:
            pulling.cancel()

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
                    parcel = await self.call(Outpost.collect, granted or INLINE_LIMIT)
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

    async def _unload(self, parcel: Parcel, fetched: Awaitable[Payload], used: int) -> None:
        forward = self._port.arena.forward
        try:
            for data, handles in await fetched:
                if handles or not forward(data):
                    message = Encoded(np.asarray(data), handles)
                    await run_async(self._port.send(message, Deadline(None), relayed=True))
                    forward = self._port.arena.forward
                self._arrived += 1
                self._bytes_under_way -= len(data)
        except ray.exceptions.RayError:  # its node died before the payload had crossed
            self._lost += parcel.count
            self._bytes_under_way -= parcel.nbytes
        finally:
            self._budget.give(used)
            self._window.release()

    def share_of_stats(self) -> Census:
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


async def _fetch(parcel: Parcel) -> Payload:
    if isinstance(parcel.payload, ray.ObjectRef):
        payload: Payload = await parcel.payload
        return payload
    return parcel.payload or Payload([], [], {})


class Shared:
    """The newest message as one Ray object, for all nodes to fetch."""

    def __init__(self, port: LocalPort) -> None:
        self._port = port
        self._turn = asyncio.Lock()
        self._newest: tuple[int, Any] = 0, None

    async def newest(self) -> tuple[int, Any]:
        """Its version, and a ref, which Ray turns into the `Encoded` message in a call."""
        async with self._turn:
            if (await run_async(self._port.counts())).sent > self._newest[0]:
                received = await run_async(self._port.newest(self._newest[0], Deadline(None)))
                self._newest = received.order, await in_thread(ray.put, received.encoded())
            return self._newest


class Outbound(Branch):
    """Keeps an outpost's copy of the newest message fresh, skipping those it is too slow for."""

    def __init__(
        self, node: str, outpost: KeeperClient[Outpost], port: LocalPort, shared: Shared
    ) -> None:
        super().__init__(node, outpost, port)
        self._shared = shared
        self._version = 0

    async def catch_up(self) -> None:
        version, message = await self._shared.newest()
        if version > self._version:
            await self.call(Outpost.mirror, message)
            self._version = version

    async def run(self) -> None:
        with self._serving():
            try:
                while await run_async(self._port.wait_for_newer(self._version, Deadline(None))):
                    await self.catch_up()
            except Closed:
                await self.raise_flags(Flag.SHUT | Flag.SEALED)
