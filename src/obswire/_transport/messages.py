"""The forms that a message takes on its way."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from obswire._codec.native import Buffer, Draft, Stacker, private_buffer


def bytes_of(buffer: Buffer) -> NDArray[np.uint8]:
    return np.frombuffer(memoryview(buffer), np.uint8)


@dataclass(frozen=True)
class Encoded:
    """A whole message as an array of bytes, which is how it travels through Ray."""

    data: NDArray[np.uint8]
    handles: list[Any] | None = None
    pickled: bool = False
    order: int = 0

    @classmethod
    def of(cls, message: "Message") -> "Encoded":
        if isinstance(message, Encoded):
            return message
        buffer = private_buffer(message.size)
        message.write(buffer)
        return cls(bytes_of(buffer), message.handles, message.pickled)

    @property
    def size(self) -> int:
        return self.data.nbytes

    def write(self, buffer: Buffer) -> None:
        buffer.fill(self.data)


# What can be sent: each knows its size, and writes itself into a buffer of that size.
Message = Draft | Encoded


@dataclass(frozen=True)
class Received:
    """A message's memory, which is now this process's to keep, and the Ray handles in it."""

    buffer: Buffer
    handles: list[Any] | None = None
    order: int = 0

    def encoded(self) -> Encoded:
        return Encoded(bytes_of(self.buffer), self.handles, order=self.order)


def stack_while_fit(messages: list[Received], stacker: Stacker | None) -> list[Received]:
    """Add messages to `stacker` until it refuses one, and return that one and the rest."""
    for index, message in enumerate(messages):
        if stacker is None or not stacker.add_buffer(message.buffer):
            return messages[index:]
    return []
