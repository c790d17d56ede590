"""A channel's keeper on a node other than its own, and the parcels that it sends home."""

import asyncio
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import ray
from numpy.typing import NDArray

from obswire._errors import Closed
from obswire._keepers.keeper import Keeper, Settings
from obswire._transport import native
from obswire._transport.port import Packed, put_back
from obswire._transport.proxy import INLINE_LIMIT
from obswire._transport.waiting import Deadline, Expired, run_async

_JOIN_BELOW = 32 * 1024  # smaller messages cost Ray less as one array than as many
_POLL = 5.0


@dataclass(frozen=True)
class Cargo:
    """Messages end to end, in order."""

    chunks: list[NDArray[np.uint8]]
    sizes: list[int]
    handles: dict[int, list[Any]]  # by a message's index

    def __iter__(self) -> Iterator[tuple[memoryview, list[Any] | None]]:
        messages = enumerate(self.sizes)
        for chunk in self.chunks:
            rest = chunk.data
            while rest:
                index, size = next(messages)
                yield rest[:size], self.handles.get(index)
                rest = rest[size:]


@dataclass(frozen=True)
class Parcel:
    """One answer to `collect`."""

    cargo: Cargo | ray.ObjectRef | None
    count: int
    nbytes: int
    next_size: int  # of the message that did not fit, or 0
    backlog: int
    sent: int
    dropped: int


class Outpost(Keeper):
    """Owned by the home keeper, which makes all the calls that move messages."""

    async def open(self, settings: Settings, transit: int) -> None:
        await self._open(settings, transit)

    async def collect(self, limit: int) -> Parcel | None:
        """Up to `limit` bytes of messages, as soon as there are any. None once none will come."""
        leases: list[native.Lease] = []
        lease = native.Lease(self._arena)
        room = limit
        try:
            first = self._port.persist(lambda: lease.take(True, room), Deadline(_POLL))
            taken: object = await run_async(first)
        except Closed:
            return None
        except Expired:
            taken = None
        with contextlib.suppress(Closed):
            while taken is True:
                leases.append(lease)
                room -= lease.size
                if len(leases) == self._settings.maxsize:
                    break
                lease = native.Lease(self._arena)
                taken = lease.take(True, room)

        cargo = await self._load(leases, limit - room) if leases else None
        count, nbytes = (0, 0) if cargo is None else (len(leases), limit - room)
        next_size = lease.size if taken is False else 0
        arena = self._arena
        return Parcel(
            cargo, count, nbytes, next_size, arena.queued_bytes, arena.sent, arena.dropped
        )

    async def _load(self, leases: list[native.Lease], nbytes: int) -> Cargo | ray.ObjectRef | None:
        """Move messages out of the arena. If Ray has no room for them, they stay."""
        is_inline = nbytes <= INLINE_LIMIT
        is_joined = is_inline or nbytes < _JOIN_BELOW * len(leases)
        parts: list[Any] = [b"".join(leases)] if is_joined else leases
        cargo = Cargo(
            [np.frombuffer(part, np.uint8) for part in parts],
            [lease.size for lease in leases],
            {i: self._pins.by_token[lease.token] for i, lease in enumerate(leases) if lease.token},
        )
        try:
            return cargo if is_inline else await asyncio.to_thread(ray.put, cargo)
        except (ray.exceptions.ObjectStoreFullError, ray.exceptions.OutOfDiskError):
            for lease in reversed(leases):
                put_back(lease)
            return None
        finally:
            if not is_inline:
                cargo.chunks.clear()
            for lease in leases:
                lease.free()

    async def mirror(self, message: Packed) -> None:
        """Make a copy of the home node's newest message the newest here, under the same number."""
        await run_async(self._port.send(message, Deadline(None), relayed=True, order=message.order))
