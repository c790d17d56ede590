"""What a pattern must say for its data to be relayed."""

import abc
import asyncio
from dataclasses import dataclass
from typing import Any, Protocol

from obswire._client.compression import Compressor
from obswire._client.frames import Frame
from obswire._client.rpc import KeeperClient, repeatable
from obswire._relay.budget import Budget
from obswire._shm.address import Settings
from obswire._shm.arena_provider import ArenaProvider
from obswire._shm.background import Tasks
from obswire._shm.waiting import Deadline
from obswire._stats.stats import NodeStats


class RelayCalls(Protocol):
    """What the keeper at the other end answers. `relay` is the name that both ends share."""

    @repeatable
    async def fetch(
        self, relay: str, number: int, credit: int, acknowledged: int, link_speed: float
    ) -> Frame | None:
        """See `Sender.fetch`."""

    @repeatable
    async def notify(self, relay: str, notice: Any) -> None:
        """Tell the other policy something at once. It needs no credit, and overtakes frames."""

    @repeatable
    async def node_stats(self) -> NodeStats: ...


@dataclass(frozen=True)
class RelayContext:
    """What one end of a relay has to work with."""

    name: str
    settings: Settings
    provider: ArenaProvider
    budget: Budget
    peer: KeeperClient[RelayCalls]


class Policy:
    """One end of a relay. It is a `Source`, a `Sink`, or both."""

    def __init__(self, context: RelayContext, tasks: Tasks) -> None:
        self.context, self.tasks = context, tasks
        self.compressor = Compressor(context.settings.compression)
        self.changed = asyncio.Event()  # set it to have the receiver think again

    def notify(self, notice: Any) -> None:
        raise NotImplementedError

    def stop(self) -> None:
        """Let go of everything, since the relay has ended."""

    def share_of_stats(self, replica: dict[str, Any], is_alive: bool) -> dict[str, Any]:
        """What to add to the owner's figures, given the replica's last ones."""
        return {}


class Source(Policy, abc.ABC):
    @abc.abstractmethod
    async def take(self, credit: int, deadline: Deadline) -> Frame:
        """The next frame, of at most `credit` bytes, as soon as there is anything to send.

        Raises:
            Expired: There was nothing by the deadline.
            Closed: There never will be.
        """


class Sink(Policy, abc.ABC):
    # The frames that may be under way at once: one being packed, one moved and one unpacked.
    window = 3

    @abc.abstractmethod
    async def put(self, frame: Frame) -> None:
        """Deliver a frame, waiting for room. Frames come once each, and in order."""

    def arrived(self, frame: Frame) -> None:
        """A frame has reached this node. Those before it may still have to be delivered."""

    def pause(self) -> None:
        """There is no frame to deliver just now."""

    @property
    def wants_more(self) -> bool:
        """Whether to fetch a frame even if the window is full."""
        return False
