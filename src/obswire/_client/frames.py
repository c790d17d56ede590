"""Several messages as one value, so that they cross between nodes in one Ray call."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from obswire._client.compression import Compressor
from obswire._errors import Closed
from obswire._memory.native import Buffer
from obswire._shm import native
from obswire._shm.local import LocalPort
from obswire._shm.messages import INLINE_LIMIT, Encoded, Received
from obswire._shm.states import Moved, Outcome
from obswire._shm.waiting import Copy, Deadline, Steps

_JOIN_BELOW = 32 * 1024  # smaller messages cost Ray less as one array than as many


@dataclass
class Frame:
    """Messages in order. Each chunk is one of them, or several end to end."""

    chunks: list[Encoded] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    handles: dict[int, list[Any]] = field(default_factory=dict)  # by a message's index
    labels: list[Any] = field(default_factory=list)  # what a pattern adds to each message

    # How the sending side stands.
    backlog: int = 0  # the bytes that wait behind this frame
    next_size: int = 0  # of the message that did not fit
    sent: int = 0  # the messages that its arena has been sent, and has dropped
    dropped: int = 0
    packing_seconds: float = 0.0  # from being asked for until it was ready

    @staticmethod
    def pack(
        messages: Sequence[Received], compressor: Compressor, *, labels: Sequence[Any]
    ) -> Steps["Frame"]:
        buffers = [message.buffer for message in messages]
        handles = {index: each.handles for index, each in enumerate(messages) if each.handles}
        frame = yield from Frame.of_buffers(buffers, compressor, may_borrow=True)
        return replace(frame, handles=handles, labels=list(labels))

    @staticmethod
    def of_buffers(buffers: list[Any], compressor: Compressor, may_borrow: bool) -> Steps["Frame"]:
        """With `may_borrow`, a large message that does not shrink stays in its own buffer."""
        sizes = [buffer.size for buffer in buffers]
        is_joined = sum(sizes) <= max(INLINE_LIMIT, _JOIN_BELOW * len(sizes))

        def make_chunks() -> list[Encoded]:
            parts = [b"".join(buffers)] if is_joined else buffers
            chunks = [compressor.shrink(Encoded(np.frombuffer(part, np.uint8))) for part in parts]
            if is_joined or may_borrow:
                return chunks
            return [each if each.expands_to else Encoded(each.data.copy()) for each in chunks]

        return Frame((yield Copy(make_chunks, sum(sizes))) if sizes else [], sizes)

    @property
    def wire_size(self) -> int:
        return sum(chunk.data.nbytes for chunk in self.chunks)

    def release(self) -> None:
        """Let go of the bytes, which may be blocks of an arena or objects in Ray's store."""
        self.chunks.clear()
        self.labels.clear()

    async def expanded(self) -> "Frame":
        """The same with no chunk compressed."""
        if not any(chunk.expands_to for chunk in self.chunks):
            return self
        expanding = Copy(lambda: [chunk.expanded() for chunk in self.chunks], sum(self.sizes))
        return replace(self, chunks=await expanding.wait_async())

    def __iter__(self) -> Iterator[tuple[memoryview, list[Any] | None]]:
        """The bytes and the Ray handles of each message."""
        messages = enumerate(self.sizes)
        for chunk in self.chunks:
            rest = chunk.expanded().data.data
            while rest:
                index, size = next(messages)
                yield rest[:size], self.handles.get(index)
                rest = rest[size:]

    def copies(self) -> Steps[list[Received]]:
        """Each message in aligned memory of its own, since keeping a chunk pins Ray's store."""
        copying = Copy(lambda: [Received.copy_of(*message) for message in self], sum(self.sizes))
        received: list[Received] = yield copying
        return received


def take_frame(
    port: LocalPort,
    most: int | None,
    room: int,
    deadline: Deadline,
    compressor: Compressor,
    may_borrow: bool = False,
) -> Steps[Frame]:
    """Take the oldest messages: at most `most`, and as many as fit in `room` bytes."""

    def take(arena: native.Arena) -> Steps[tuple[list[native.Lease], int]]:
        leases: list[native.Lease] = []
        lease, left = native.Lease(arena), room
        outcome: Outcome | native.Wait | None
        outcome = yield from port.retry(lambda: lease.take(True, left), deadline)
        with contextlib.suppress(Closed, Moved):
            while outcome is Outcome.DONE:
                leases.append(lease)
                left -= native.overflow_size(lease.token) or lease.size
                if len(leases) == most:
                    break
                lease = native.Lease(arena)
                outcome = lease.take(True, left)
        return leases, lease.size if outcome is Outcome.UNFIT else 0

    leases, next_size = yield from port.on_arena(take, deadline)
    # No object is made for each message, since thousands of them would set off garbage collections.
    buffers: list[Buffer] = list(leases)
    handles = {}
    try:
        for index, lease in enumerate(leases):
            if lease.token:
                message = yield from port.completed(lease, lease.token, deadline)
                buffers[index] = message.buffer
                if message.handles:
                    handles[index] = message.handles
        frame = yield from Frame.of_buffers(buffers, compressor, may_borrow)
    except BaseException:
        port.put_back(leases)
        raise
    finally:
        buffers.clear()
        leases.clear()
    frame.handles, frame.next_size = handles, next_size
    return frame
