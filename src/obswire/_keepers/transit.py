"""The room in a node's object store for one channel's messages on their way between nodes."""

import asyncio

from obswire._errors import CapacityError
from obswire._memory import admission
from obswire._transport.waiting import threads

_RETRY_AFTER = 5.0  # seconds after the store has refused more


class Transit:
    """It counts toward the channels' share of the store, and grows with what is under way."""

    def __init__(self, channel: str, admitted: int = 0) -> None:
        self._channel, self._admitted, self._taken = channel, admitted, 0
        self._turn, self._changed = asyncio.Lock(), asyncio.Event()
        self._asking: asyncio.Task[None] | None = None

    async def admit(self, total: int) -> None:
        """See that `total` bytes are set aside. Raises `CapacityError`."""
        if self._admitted < total:
            await asyncio.wrap_future(threads.submit(admission.add_transit, self._channel, total))
            self._admitted = max(self._admitted, total)
            self._changed.set()

    def ask_for(self, total: int) -> None:
        """Begin to set `total` bytes aside, without waiting to see whether the store has them."""
        if self._admitted < total and (self._asking is None or self._asking.done()):
            self._asking = asyncio.create_task(self._ask(total))

    async def _ask(self, total: int) -> None:
        try:
            await self.admit(total)
        except (CapacityError, LookupError):  # the second means that the channel has ended
            await asyncio.sleep(_RETRY_AFTER)
            self._changed.set()

    async def take(self, nbytes: int) -> None:
        """Wait for room, in turn. A parcel that would travel alone never waits."""
        async with self._turn:
            while True:
                self.ask_for(self._taken + nbytes)
                if not self._taken or self._taken + nbytes <= self._admitted:
                    break
                self._changed.clear()
                await self._changed.wait()
            self._taken += nbytes

    def give(self, nbytes: int) -> None:
        self._taken -= nbytes
        self._changed.set()

    def release(self) -> None:
        """Give the store back what was set aside, until it is needed again."""
        admission.drop_transit(self._channel)
        self._admitted = 0
