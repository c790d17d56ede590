"""One end of the relay between an owner and one of its replicas."""

from collections.abc import Callable

from obswire._client.frames import Frame
from obswire._errors import Broken
from obswire._relay.channel import MessageSink, MessageSource
from obswire._relay.latest import VersionSink, VersionSource
from obswire._relay.receiver import FrameReceiver
from obswire._relay.sender import FrameSender
from obswire._relay.service import OwnerEnd, ReplicaEnd
from obswire._relay.source_sink import Policy, RelayContext, Sink, Source
from obswire._shm.background import Tasks
from obswire._shm.states import EndReason, Pattern

AT_OWNER: dict[Pattern, type[Policy]] = {
    Pattern.CHANNEL: MessageSink,
    Pattern.LATEST: VersionSource,
    Pattern.SERVICE: OwnerEnd,
}
AT_REPLICA: dict[Pattern, type[Policy]] = {
    Pattern.CHANNEL: MessageSource,
    Pattern.LATEST: VersionSink,
    Pattern.SERVICE: ReplicaEnd,
}


class Relay:
    """It has a sender if its policy is a source, and a receiver if that is a sink."""

    def __init__(
        self, policy: type[Policy], context: RelayContext, on_error: Callable[[Exception], None]
    ) -> None:
        self.tasks = Tasks(on_error)
        self.policy = made = policy(context, self.tasks)
        self.sender = FrameSender(made) if isinstance(made, Source) else None
        self.receiver = FrameReceiver(made, on_error) if isinstance(made, Sink) else None

    async def fetch(
        self, number: int, credit: int, acknowledged: int, link_speed: float
    ) -> Frame | None:
        if self.sender is None:
            raise Broken(EndReason.DESTROYED)
        self.policy.compressor.link_speed = link_speed
        return await self.sender.fetch(number, credit, acknowledged)

    def end(self) -> None:
        """Move no more frames. Those that have arrived are still delivered."""
        if self.sender is not None:
            self.sender.stop()
        if self.receiver is not None:
            self.receiver.stop_fetching()
        self.policy.stop()

    def stop(self) -> None:
        """End at once, and discard what has arrived."""
        self.end()
        self.tasks.cancel()
