"""The forms that a message takes on its way."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from obswire._memory.native import Buffer, decompress, private_buffer
from obswire._wire.native import Draft, MessageStacker

INLINE_LIMIT = 90_000  # Ray passes a value of up to 100 KB without using its store


def bytes_of(buffer: Buffer) -> NDArray[np.uint8]:
    return np.frombuffer(memoryview(buffer), np.uint8)


@dataclass(frozen=True)
class Encoded:
    """A whole message as an array of bytes, which is how it travels through Ray."""

    data: NDArray[np.uint8]
    handles: list[Any] | None = None
    pickled: bool = False
    order: int = 0
    expands_to: int = 0  # the message's size if `data` is compressed, and otherwise 0

    @classmethod
    def of(cls, message: "Message") -> "Encoded":
        if isinstance(message, Encoded):
            return message
        buffer = private_buffer(message.size)
        message.write(buffer)
        return cls(bytes_of(buffer), message.handles, message.pickled)

    @property
    def size(self) -> int:
        return self.expands_to or self.data.nbytes

    def expanded(self) -> "Encoded":
        if not self.expands_to:
            return self
        return replace(self, data=bytes_of(decompress(self.data, self.expands_to)), expands_to=0)

    def write(self, buffer: Buffer) -> None:
        buffer.fill(self.expanded().data)


# What can be sent: each knows its size, and writes itself into a buffer of that size.
Message = Draft | Encoded


class BlockSpec(NamedTuple):
    """The block to get for a message: its own size, or that of its stub."""

    size: int
    token: int  # names what the keeper holds for the message, or is 0


@dataclass(slots=True)
class Received:
    """A message's memory, which is now this process's to keep, and the Ray handles in it."""

    buffer: Buffer
    handles: list[Any] | None = None
    order: int = 0

    @staticmethod
    def copy_of(data: memoryview, handles: list[Any] | None = None) -> "Received":
        buffer = private_buffer(len(data))
        buffer.fill(data)
        return Received(buffer, handles)

    def encoded(self) -> Encoded:
        return Encoded(bytes_of(self.buffer), self.handles, order=self.order)


def stack_while_fit(messages: list[Received], stacker: MessageStacker) -> list[Received]:
    """Add messages to `stacker` until it refuses one, and return that one and the rest."""
    for index, message in enumerate(messages):
        if not stacker.add_buffer(message.buffer):
            return messages[index:]
    return []
