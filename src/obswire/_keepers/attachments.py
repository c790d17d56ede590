"""What a keeper holds outside the arena for the messages in it, by their blocks' tokens."""

import time
from collections.abc import Callable
from typing import Any

from obswire._memory.native import Buffer, private_buffer
from obswire._shm import native
from obswire._shm.messages import INLINE_LIMIT, bytes_of

_READER_GRACE = 2.0  # seconds between two pieces, after which a reader is taken to have stopped


class Attachments:
    """Ray handles, held so that Ray keeps them, and the bytes of messages that have overflowed."""

    def __init__(self) -> None:
        self.handles: dict[int, list[Any]] = {}
        self.bodies: dict[int, Buffer] = {}  # oldest first
        self._read_at: dict[int, float] = {}  # of the bodies that are being read

    def body_to_fill(self, token: int) -> Buffer:
        if (body := self.bodies.get(token)) is None:
            body = self.bodies[token] = private_buffer(native.overflow_size(token))
        return body

    def write_piece(self, token: int, start: int, piece: bytes) -> None:
        bytes_of(self.body_to_fill(token)).data[start : start + len(piece)] = piece

    def read_piece(self, token: int, start: int) -> bytes | None:
        if (body := self.bodies.get(token)) is None:
            return None
        self._read_at[token] = time.monotonic()
        return bytes_of(body)[start : start + INLINE_LIMIT].tobytes()

    def sweep(self, live_tokens: Callable[[], set[int] | None]) -> None:
        """Let go of what no block refers to.

        The readers of a `Latest` own no block. So the oldest body that is being read is spared,
        and one reader always finishes, however fast versions come.
        """
        known = dict.fromkeys([*self.bodies.copy(), *self.handles.copy()])
        if not known or (live := live_tokens()) is None:
            return
        dead = [token for token in known if token not in live]
        since = time.monotonic() - _READER_GRACE
        spared = next((token for token in dead if self._read_at.get(token, since) > since), None)
        for token in dead:
            if token != spared:
                for held in (self.handles, self.bodies, self._read_at):
                    held.pop(token, None)

    def clear(self) -> None:
        self.handles.clear()
        self.bodies.clear()
