"""The home keeper's side of a node that reads a `Latest`: sending the newest message out."""

import asyncio
import time
from typing import Any

import ray

from obswire._errors import Closed
from obswire._keepers.branch import Branch, State
from obswire._keepers.outpost import Outpost
from obswire._keepers.site import in_thread
from obswire._keepers.transit import Transit
from obswire._transport.calls import KeeperClient
from obswire._transport.compression import Compressor
from obswire._transport.local import LocalPort
from obswire._transport.states import Flag
from obswire._transport.waiting import Deadline, run_async

_IDLE_WORKER = "ray::IDLE"  # how the name of a Ray worker begins while it has no task


class Shared:
    """The newest message as one Ray object, for all nodes to fetch."""

    def __init__(self, port: LocalPort, compressor: Compressor, transit: Transit) -> None:
        self.port, self._compressor, self._transit = port, compressor, transit
        self._turn = asyncio.Lock()
        self._newest: tuple[int, Any] = 0, None

    async def newest(self) -> tuple[int, Any]:
        """Its version, and a ref, which Ray turns into the `Encoded` message in a call."""
        async with self._turn:
            if (await run_async(self.port.counts())).sent > self._newest[0]:
                received = await run_async(self.port.newest(self._newest[0], Deadline(None)))
                message = await in_thread(self._compressor.shrink, received.encoded())
                self._transit.ask_for(message.data.nbytes)
                self._newest = received.order, await in_thread(ray.put, message)
            return self._newest

    def release(self) -> None:
        self._newest = 0, None


class Outbound(Branch):
    """Keeps an outpost's copy of the newest message fresh, skipping those it is too slow for."""

    has_senders = False

    def __init__(self, node: str, outpost: KeeperClient[Outpost], shared: Shared) -> None:
        super().__init__(node, outpost)
        self._shared = shared
        self._version = 0

    async def catch_up(self) -> None:
        version, message = await self._shared.newest()
        if version > self._version:
            await self.call(Outpost.mirror, message)
            self._version = version

    async def run(self) -> None:
        port = self._shared.port
        with self._serving():
            try:
                while await run_async(port.wait_for_newer(self._version, Deadline(None))):
                    await self.catch_up()
            except Closed:
                await self.raise_flags(Flag.SHUT | Flag.SEALED)

    async def note_use(self) -> None:
        """Reading leaves no trace, so any process that has joined and is at work may be reading."""
        await self.refresh()
        if any(not row.name.startswith(_IDLE_WORKER) for row in self._known.processes):
            self.last_used = time.monotonic()

    async def begin_retiring(self) -> None:
        if self.state is State.SERVING:
            self.state = State.RETIRING
