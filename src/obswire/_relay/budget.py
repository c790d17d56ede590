"""The room in a node's object store for one channel's frames, while they are in flight."""

import asyncio
import contextlib

from obswire._errors import CapacityError
from obswire._memory import admission
from obswire._shm import native
from obswire._shm.address import Settings
from obswire._shm.background import Tasks, in_thread

_RETRY_AFTER = 5.0  # seconds after the store has refused more


class Budget:
    """It counts toward the channels' share of the store, and grows with what is in flight."""

    def __init__(self, settings: Settings, tasks: Tasks) -> None:
        # It holds unless one message is larger.
        self.limit = native.max_message_size(settings.capacity, settings.pattern)
        self.receivers = 0  # which share it
        self._channel, self._tasks, self._taken = settings.id, tasks, 0
        self._turn, self._changed = asyncio.Lock(), asyncio.Event()
        self._asking: asyncio.Task[None] | None = None

    @property
    def admitted(self) -> int:
        return admission.in_flight_of(self._channel)

    @property
    def share(self) -> int:
        """The bytes that the frames from one node may take."""
        return self.limit // max(self.receivers, 1)

    async def admit(self, total: int) -> None:
        """See that `total` bytes are set aside. Raises `CapacityError`."""
        if self.admitted < total:
            with contextlib.suppress(LookupError):  # it has no arena in the store to count them for
                await in_thread(admission.add_in_flight, self._channel, total)
                self._changed.set()

    def ask_for(self, total: int) -> None:
        """Begin to set `total` bytes aside, without waiting to see whether the store has them."""
        if self.admitted < total and (self._asking is None or self._asking.done()):
            self._asking = self._tasks.spawn(self._ask(total))

    async def _ask(self, total: int) -> None:
        with contextlib.suppress(CapacityError):
            await self.admit(total)
        if self.admitted < total:
            await asyncio.sleep(_RETRY_AFTER)
            self._changed.set()

    async def take(self, nbytes: int) -> None:
        """Wait for room, in turn. A frame that would travel alone never waits."""
        async with self._turn:
            while True:
                self.ask_for(self._taken + nbytes)
                if not self._taken or self._taken + nbytes <= self.admitted:
                    break
                self._changed.clear()
                await self._changed.wait()
            self._taken += nbytes

    def give(self, nbytes: int) -> None:
        self._taken -= nbytes
        self._changed.set()

    def release(self) -> None:
        """Give the store back what was set aside, until it is needed again."""
        admission.drop_in_flight(self._channel)
