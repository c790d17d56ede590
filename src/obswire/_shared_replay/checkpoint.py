"""A checkpoint: one file in the caller's process, whose blocks go to and from the stores.

docs/internals/replay-format.md has the format.
"""

import contextlib
import io
import itertools
import os
import struct
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, Self, TypeVar

import ray.cloudpickle

from obswire._api.channel import Channel
from obswire._errors import Broken, Closed, Empty, ObswireError
from obswire._ray import unpickling
from obswire._shared_replay.client import Client, Lost
from obswire._shared_replay.messages import POLL, Request
from obswire._shared_replay.replacing import replacing

T = TypeVar("T")

FORMAT = 1
_MAGIC = b"obswire shared replay\n"
_FRAME = struct.Struct("<II")  # A block's size, and the CRC-32 of it and all blocks before it.
_BLOCK_BYTES = 2**20
PIPE_BLOCKS = 4
_ATTEMPTS = 5


class BlocksLost(ObswireError):
    """A keeper has died with some of a checkpoint's blocks, on their way to or from a store."""


def until_whole(attempt: Callable[[], T]) -> T:
    """Save or load, and begin again if blocks are lost."""
    for _ in range(_ATTEMPTS):
        try:
            return attempt()
        except (BlocksLost, Lost) as error:
            cause = error
    raise Broken(
        f"Each of {_ATTEMPTS} attempts lost a part of the checkpoint between two nodes, as when "
        "keeper actors are killed. No file was changed."
    ) from cause


def save(client: Client, path: Path) -> None:
    until_whole(lambda: _save(client, path))


def _save(client: Client, path: Path) -> None:
    parts = client.parts
    header = {"format": FORMAT, "shards": len(parts.shards), "options": dict(vars(parts.options))}
    with replacing(path, _MAGIC) as file, contextlib.ExitStack() as stack:
        blocks = _BlockWriter(file)
        blocks.write(ray.cloudpickle.dumps(header | parts.rate._asdict()))
        channels = [stack.enter_context(Channel(maxsize=PIPE_BLOCKS)) for _ in parts.shards]
        # All are asked before any is read, so that they stop at nearly the same instant.
        calls = [client.submit(shard, Request("save", each)) for shard, each in enumerate(channels)]
        for pipe, call in zip(map(_Pipe, channels), calls, strict=True):
            block = None
            while block != b"":
                try:
                    blocks.write(block := pipe.receive(POLL))
                except Empty:
                    if client.is_ready(call):
                        client.result(call)
                except Broken as error:  # This process's own keeper has died.
                    raise BlocksLost from error


class _BlockWriter:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self._crc = file, 0

    def write(self, block: bytes) -> None:
        self._crc = zlib.crc32(block, self._crc)
        self._file.write(_FRAME.pack(len(block), self._crc))
        self._file.write(block)


class CheckpointReader:
    """Reads a checkpoint from start to end. No block is handed on before it has been checked."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._crc, self._size = file, 0, os.fstat(file.fileno()).st_size
        if file.read(len(_MAGIC)) != _MAGIC:
            raise ValueError(
                f"{file.name} is not a checkpoint that `SharedReplay.save` has written"
            )
        self.header: dict[str, Any] = unpickling.loads(self._block())
        if self.header["format"] > FORMAT:
            raise ValueError(
                f"{file.name} was saved in format {self.header['format']}, and this release of "
                f"obswire reads formats up to {FORMAT}: upgrade obswire"
            )
        self._first_shard = file.tell(), self._crc

    def rewound(self) -> Self:
        start, self._crc = self._first_shard
        self._file.seek(start)
        return self

    def send_shard(self, channel: Channel) -> None:
        pipe, block = _Pipe(channel), None
        while block != b"":
            pipe.send(block := self._block())

    def _block(self) -> bytes:
        start, frame = self._file.tell(), self._file.read(_FRAME.size)
        if len(frame) == _FRAME.size:
            size, crc = _FRAME.unpack(frame)
            if size <= self._size - self._file.tell():
                block = self._file.read(size)
                self._crc = zlib.crc32(block, self._crc)
                if crc == self._crc:
                    return block
        raise ValueError(
            f"the checkpoint {self._file.name} is damaged: the block at byte {start:,} is changed "
            "or cut short. Load an earlier one"
        )


def send_state(state: Any, channel: Channel) -> None:
    """In a store: pickle `state` into `channel`. An empty block ends it."""
    ray.cloudpickle.dump(state, pipe := _Pipe(channel), 5)
    pipe.send(b"")


def receive_state(channel: Channel) -> Any:
    return unpickling.load(io.BufferedReader(_Pipe(channel)))


class _Pipe(io.RawIOBase):
    """One end of a channel of blocks, which also serves as a file.

    The blocks are numbered, and the channel is closed after the empty one, so any loss shows.
    """

    def __init__(self, channel: Channel) -> None:
        self._channel, self._unread = channel, memoryview(b"")
        self._numbers = itertools.count()

    def send(self, block: bytes) -> None:
        self._channel.send((next(self._numbers), block))
        if not block:
            self._channel.close()

    def receive(self, timeout: float | None = None) -> bytes:
        try:
            number, block = self._channel.receive(timeout=timeout).value
        except Closed as error:
            raise BlocksLost from error
        if number != next(self._numbers):
            raise BlocksLost
        return bytes(block)

    def readable(self) -> bool:
        return True

    def readinto(self, into: Any) -> int:
        self._unread = self._unread or memoryview(self.receive())
        size = min(len(into), len(self._unread))
        into[:size], self._unread = self._unread[:size], self._unread[size:]
        return size

    def write(self, data: Any) -> int:
        with memoryview(data) as view:
            for start in range(0, view.nbytes, _BLOCK_BYTES):
                self.send(view.cast("B")[start : start + _BLOCK_BYTES].tobytes())
            return view.nbytes
