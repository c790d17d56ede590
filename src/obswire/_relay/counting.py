"""Accounting for each message between its sender's node and the owner's arena."""

import abc
from typing import Any

from obswire._client.frames import Frame
from obswire._relay.source_sink import RelayContext, Sink
from obswire._shm import native
from obswire._shm.background import Tasks


def stamp(frame: Frame, arena: native.Arena, next_size: int) -> Frame:
    """Say in a frame how the replica that it comes from stands."""
    frame.backlog, frame.next_size = arena.queued_bytes, next_size
    frame.sent, frame.dropped = arena.sent, arena.dropped
    return frame


class CountingSink(Sink):
    """A sink at the owner, whose figures keep `sent == received + dropped + lost + queued`."""

    def __init__(self, context: RelayContext, tasks: Tasks) -> None:
        super().__init__(context, tasks)
        self._sent = self._dropped = 0  # on the replica, as of the newest frame
        # The messages that have reached this node. The owner's arena counts the delivered ones.
        self._arrived = self._delivered = self._withdrawn = self._lost = 0
        self._waiting_bytes = 0

    @abc.abstractmethod
    async def put_each(self, frame: Frame) -> None:
        """Deliver the messages of an expanded frame, and call `count` after each."""

    def count(self, size: int, *, is_withdrawn: bool = False) -> None:
        self._waiting_bytes -= size
        if is_withdrawn:
            self._withdrawn += 1
        else:
            self._delivered += 1

    @property
    def waiting(self) -> int:
        """The messages that have reached this node, and wait for room in its arena."""
        return self._arrived - self._delivered - self._withdrawn - self._lost

    def arrived(self, frame: Frame) -> None:
        self._sent, self._dropped = max(self._sent, frame.sent), max(self._dropped, frame.dropped)
        self._arrived += len(frame.sizes)
        self._waiting_bytes += sum(frame.sizes)

    async def put(self, frame: Frame) -> None:
        before = self._delivered + self._withdrawn
        try:
            await self.put_each(await frame.expanded())
        finally:
            undelivered = frame.sizes[self._delivered + self._withdrawn - before :]
            self._lost += len(undelivered)
            self._waiting_bytes -= sum(undelivered)

    def share_of_stats(self, replica: dict[str, Any], is_alive: bool) -> dict[str, Any]:
        sent, dropped = max(self._sent, replica["sent"]), max(self._dropped, replica["dropped"])
        on_replica = sent - dropped - self._arrived
        queued = on_replica if is_alive else 0
        return {
            "sent": sent - self._delivered,
            "dropped": dropped + self._withdrawn,
            "lost": self._lost + on_replica - queued,
            "queued": self.waiting + queued,
            "queued_bytes": self._waiting_bytes + (replica["queued_bytes"] if queued else 0),
            "queued_elsewhere": self.waiting + queued,
            "elsewhere_seconds": replica["queued_seconds"] + replica["served_seconds"],
            "pickled": replica["pickled"],
            "blocked_seconds": replica["blocked_seconds"],
        }
