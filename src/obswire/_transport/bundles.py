"""Several messages as one value, so that they cross between nodes in one Ray call."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from obswire._codec.native import Buffer, private_buffer
from obswire._transport.compression import Compressor
from obswire._transport.messages import Encoded, Received

INLINE_LIMIT = 90_000  # Ray passes a value of up to 100 KB without using its store
_JOIN_BELOW = 32 * 1024  # smaller messages cost Ray less as one array than as many


@dataclass(frozen=True)
class Bundle:
    """Messages in order. Each chunk is one of them, or several end to end."""

    chunks: list[Encoded]
    sizes: list[int]
    handles: dict[int, list[Any]]  # by a message's index

    @classmethod
    def of(
        cls,
        messages: Sequence[Buffer],
        handles: dict[int, list[Any]],
        compressor: Compressor,
        may_borrow: bool = False,
    ) -> Self:
        """With `may_borrow`, a large message that does not shrink stays in its own buffer."""
        sizes = [message.size for message in messages]
        is_joined = sum(sizes) <= max(INLINE_LIMIT, _JOIN_BELOW * len(sizes))
        parts: Sequence[Any] = [b"".join(messages)] if is_joined else messages
        chunks = [compressor.shrink(Encoded(np.frombuffer(part, np.uint8))) for part in parts]
        if not is_joined and not may_borrow:
            chunks = [each if each.expands_to else Encoded(each.data.copy()) for each in chunks]
        return cls(chunks, sizes, handles)

    @property
    def wire_size(self) -> int:
        return sum(chunk.data.nbytes for chunk in self.chunks)

    def expanded(self) -> "Bundle":
        return Bundle([chunk.expanded() for chunk in self.chunks], self.sizes, self.handles)

    def __iter__(self) -> Iterator[tuple[memoryview, list[Any] | None]]:
        """The bytes and the Ray handles of each message."""
        messages = enumerate(self.sizes)
        for chunk in self.chunks:
            rest = chunk.expanded().data.data
            while rest:
                index, size = next(messages)
                yield rest[:size], self.handles.get(index)
                rest = rest[size:]

    def copies(self) -> list[Received]:
        """Each message in aligned memory of its own, since keeping a chunk pins Ray's store."""
        received = []
        for data, handles in self:
            buffer = private_buffer(len(data))
            buffer.fill(data)
            received.append(Received(buffer, handles))
        return received
