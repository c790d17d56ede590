"""A channel's site on a node other than its own, and the parcels that it sends home."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import ray
from numpy.typing import NDArray

from obswire._errors import Closed
from obswire._keepers.site import Site, in_thread
from obswire._transport import native
from obswire._transport.messages import Encoded
from obswire._transport.proxy import INLINE_LIMIT
from obswire._transport.states import Moved, Outcome
from obswire._transport.waiting import Deadline, Expired, Steps, run_async

_JOIN_BELOW = 32 * 1024  # smaller messages cost Ray less as one array than as many
_POLL = 5.0


@dataclass(frozen=True)
class Payload:
    """The messages of a parcel, end to end and in order."""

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

    payload: Payload | ray.ObjectRef | None
    count: int
    nbytes: int
    next_size: int  # of the message that did not fit, or 0
    backlog: int
    sent: int
    dropped: int


class Outpost(Site):
    """The home site makes all the calls that move messages."""

    async def collect(self, limit: int) -> Parcel | None:
        """Up to `limit` bytes of messages, as soon as there are any. None once none will come."""
        deadline = Deadline(_POLL)
        try:
            taking = self._port.on_arena(lambda arena: self._take(arena, limit, deadline), deadline)
            leases, next_size = await run_async(taking)
        except Closed:
            return None
        except Expired:
            leases, next_size = [], 0

        nbytes = sum(lease.size for lease in leases)
        payload = await self._load(leases, nbytes) if leases else None
        count, nbytes = (0, 0) if payload is None else (len(leases), nbytes)
        arena = self._port.arena
        return Parcel(
            payload, count, nbytes, next_size, arena.queued_bytes, arena.sent, arena.dropped
        )

    def _take(
        self, arena: native.Arena, room: int, deadline: Deadline
    ) -> Steps[tuple[list[native.Lease], int]]:
        """The oldest messages that fit in `room`, and the size of the one that did not."""
        leases: list[native.Lease] = []
        lease = native.Lease(arena)
        outcome: Outcome | native.Wait | None
        outcome = yield from self._port.persist(lambda: lease.take(True, room), deadline)
        with contextlib.suppress(Closed, Moved):
            while outcome is Outcome.DONE:
                leases.append(lease)
                room -= lease.size
                if len(leases) == self.settings.maxsize:
                    break
                lease = native.Lease(arena)
                outcome = lease.take(True, room)
        return leases, lease.size if outcome is Outcome.UNFIT else 0

    async def _load(
        self, leases: list[native.Lease], nbytes: int
    ) -> Payload | ray.ObjectRef | None:
        """Move messages out of the arena. If Ray has no room for them, they stay."""
        is_inline = nbytes <= INLINE_LIMIT
        is_joined = is_inline or nbytes < _JOIN_BELOW * len(leases)
        parts: list[Any] = [b"".join(leases)] if is_joined else leases
        payload = Payload(
            [np.frombuffer(part, np.uint8) for part in parts],
            [lease.size for lease in leases],
            {i: self._host.pins[lease.token] for i, lease in enumerate(leases) if lease.token},
        )
        try:
            return payload if is_inline else await in_thread(ray.put, payload)
        except (ray.exceptions.ObjectStoreFullError, ray.exceptions.OutOfDiskError):
            self._port.put_back(leases)
            return None
        finally:
            if not is_inline:
                payload.chunks.clear()
            for lease in leases:
                lease.free()

    async def mirror(self, message: Encoded) -> None:
        """Make a copy of the home node's newest message the newest here, under the same number."""
        await run_async(self._port.send(message, Deadline(None), relayed=True, order=message.order))
