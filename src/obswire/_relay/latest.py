"""The policy of a `Latest`: the newest version goes from the owner to a replica.

The owner puts a version in Ray's store once, for all nodes, and a frame carries only its ref.
"""

import asyncio
import weakref
from typing import Any, NamedTuple

import ray

from obswire._client.compression import Compressor
from obswire._client.frames import Frame
from obswire._client.rpc import Rpc
from obswire._relay.source_sink import RelayContext, Sink, Source
from obswire._shm.background import Tasks, in_thread
from obswire._shm.local import LocalPort
from obswire._shm.messages import Encoded
from obswire._shm.waiting import Deadline, run_async


class Version(NamedTuple):
    number: int = 0
    ref: ray.ObjectRef | None = None  # of the `Encoded` message
    nbytes: int = 0


class _Newest:
    """The newest version as a Ray object. The sources of all nodes share it."""

    def __init__(self, context: RelayContext) -> None:
        self.port = LocalPort(context.provider)
        self._compressor, self._budget = Compressor(context.settings.compression), context.budget
        self._version, self._turn = Version(), asyncio.Lock()

    async def get(self) -> Version:
        async with self._turn:
            if (await run_async(self.port.counts())).sent > self._version.number:
                reading = self.port.newest(self._version.number, Deadline(None), relayed=True)
                newest = await run_async(reading)
                message = await in_thread(self._compressor.shrink, newest.encoded())
                self._budget.ask_for(message.data.nbytes)
                ref = await in_thread(ray.put, message)
                self._version = Version(newest.order, ref, message.data.nbytes)
            return self._version


_newest_by_id: weakref.WeakValueDictionary[str, _Newest] = weakref.WeakValueDictionary()


class VersionSource(Source):
    def __init__(self, context: RelayContext, tasks: Tasks) -> None:
        super().__init__(context, tasks)
        self._newest = _newest_by_id.setdefault(context.settings.id, _Newest(context))
        self._sent: int | None = None

    async def take(self, credit: int, deadline: Deadline) -> Frame:
        if self._sent is not None:  # the first frame goes at once, since a reader waits for it
            await run_async(self._newest.port.wait_for_newer(self._sent, deadline))
        version = await self._newest.get()
        self._sent = version.number
        return Frame(labels=[version] if version.number else [])

    def share_of_stats(self, replica: dict[str, Any], is_alive: bool) -> dict[str, Any]:
        return {name: replica[name] for name in ("received", "copied", "starved_seconds")}

    def stop(self) -> None:
        self._newest = _Newest(self.context)  # so that the shared one goes with its last source


class VersionSink(Sink):
    window = 1  # so that a slow node skips versions

    async def put(self, frame: Frame) -> None:
        port, budget = LocalPort(self.context.provider), self.context.budget
        for number, ref, nbytes in frame.labels:
            budget.ask_for(nbytes)
            message = await run_async(Rpc[Encoded](ref).result())
            await run_async(port.send(message, Deadline(None), relayed=True, order=number))
