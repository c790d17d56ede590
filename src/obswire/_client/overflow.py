"""Messages that need a larger arena while kept views pin the room for it.

Ray can free an arena only as a whole, so one small view pins all of it. Rather than wait for the
view, the sender gives the message to the keeper, which holds it on its heap, and queues a *stub*
in its place. The stub is a block that is never read. It gives the message its turn, and takes
enough room that the arena bounds these messages as it bounds all others.

The bytes travel in pieces that Ray passes inline, so they need no room in the store. That is much
slower than shared memory, so every message first asks for an arena again.
"""

from collections.abc import Iterator

from obswire._client.keeper_calls import HostedCalls
from obswire._client.rpc import KeeperClient
from obswire._memory.native import Buffer, private_buffer
from obswire._shm import native
from obswire._shm.messages import INLINE_LIMIT, Encoded, Message, bytes_of
from obswire._shm.waiting import Copy, Deadline, Steps

_WINDOW = 64  # pieces under way at once


def upload(
    keeper: KeeperClient[HostedCalls], token: int, message: Message, deadline: Deadline
) -> Steps[None]:
    """Put a message on the keeper's heap. The caller must own the stub that has its token."""
    data = yield Copy(lambda: Encoded.of(message).expanded().data, message.size)
    for starts in _windows(message.size):
        pieces = {start: data[start : start + INLINE_LIMIT].tobytes() for start in starts}
        for rpc in [keeper.ask(HostedCalls.write_piece, token, *each) for each in pieces.items()]:
            yield from rpc.result_by(deadline)


def download(
    keeper: KeeperClient[HostedCalls], token: int, deadline: Deadline
) -> Steps[Buffer | None]:
    """A private copy of a message on the keeper's heap, or None if it is no longer there."""
    buffer = private_buffer(native.overflow_size(token))
    data = bytes_of(buffer).data
    for starts in _windows(buffer.size):
        rpcs = {start: keeper.ask(HostedCalls.read_piece, token, start) for start in starts}
        for start, rpc in rpcs.items():
            if (piece := (yield from rpc.result_by(deadline))) is None:
                return None
            data[start : start + len(piece)] = piece
    return buffer


def _windows(size: int) -> Iterator[range]:
    starts = range(0, size, INLINE_LIMIT)
    return (starts[first : first + _WINDOW] for first in range(0, len(starts), _WINDOW))
