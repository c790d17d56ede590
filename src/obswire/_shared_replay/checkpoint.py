"""A checkpoint: one file in the caller's process, whose blocks go to and from the stores.

docs/internals/replay-format.md has the format.
"""

import contextlib
import glob
import io
import os
import secrets
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import psutil
import ray.cloudpickle

from obswire._api.channel import Channel
from obswire._errors import Empty
from obswire._ray import unpickling
from obswire._shared_replay.client import Client
from obswire._shared_replay.messages import POLL, Request

FORMAT = 1
_MAGIC = b"obswire shared replay\n"
_FRAME = struct.Struct("<II")  # A block's size, and the CRC-32 of it and all blocks before it.
_BLOCK_BYTES = 2**20
PIPE_BLOCKS = 4


def save(client: Client, path: Path) -> None:
    parts = client.parts
    header = {"format": FORMAT, "shards": len(parts.shards), "options": dict(vars(parts.options))}
    with _replacing(path) as file, contextlib.ExitStack() as stack:
        blocks = _BlockWriter(file)
        blocks.write(ray.cloudpickle.dumps(header | parts.rate._asdict()))
        pipes = [stack.enter_context(Channel(maxsize=PIPE_BLOCKS)) for _ in parts.shards]
        # All are asked before any is read, so that they stop at nearly the same instant.
        calls = [client.submit(shard, Request("save", pipe)) for shard, pipe in enumerate(pipes)]
        for pipe, call in zip(pipes, calls, strict=True):
            block = None
            while block != b"":
                try:
                    blocks.write(block := pipe.receive(timeout=POLL).value)
                except Empty:
                    if client.is_ready(call):
                        client.result(call)


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole, and on the disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    for left in path.parent.glob(f"{glob.escape(path.name)}.*-*.partial"):  # By a killed save.
        pid = left.suffixes[-2][1:].partition("-")[0]
        if pid.isdecimal() and not psutil.pid_exists(int(pid)):
            left.unlink(missing_ok=True)
    partial = path.with_name(f"{path.name}.{os.getpid()}-{secrets.token_hex(4)}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


class _BlockWriter:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self._crc = file, 0
        file.write(_MAGIC)

    def write(self, block: bytes) -> None:
        self._crc = zlib.crc32(block, self._crc)
        self._file.write(_FRAME.pack(len(block), self._crc))
        self._file.write(block)


class Reader:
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

    def send_shard(self, pipe: Channel) -> None:
        block = None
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


def send_state(state: Any, pipe: Channel) -> None:
    """In a store: pickle `state` into `pipe`. An empty block ends it."""
    ray.cloudpickle.dump(state, _Pipe(pipe), 5)
    pipe.send(b"")


def receive_state(pipe: Channel) -> Any:
    return unpickling.load(io.BufferedReader(_Pipe(pipe)))


class _Pipe(io.RawIOBase):
    """A channel of blocks, as a file."""

    def __init__(self, channel: Channel) -> None:
        self._channel, self._unread = channel, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, into: Any) -> int:
        self._unread = self._unread or memoryview(self._channel.receive().value)
        size = min(len(into), len(self._unread))
        into[:size], self._unread = self._unread[:size], self._unread[size:]
        return size

    def write(self, data: Any) -> int:
        with memoryview(data) as view:
            for start in range(0, view.nbytes, _BLOCK_BYTES):
                self._channel.send(view.cast("B")[start : start + _BLOCK_BYTES].tobytes())
            return view.nbytes
