"""Pickling large arrays piece by piece, so that neither side ever holds a second copy of them.

A pickler remembers every bytes object and array until it is done, and so does an unpickler. So
with protocol 5 each piece is a bytearray, which is emptied once it has served. Older protocols
copy a bytearray to bytes, and there each piece is an int, which is never remembered.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import NDArray

from obswire._errors import CapacityError
from obswire._replay.budget import admit

STALL_SECONDS = 5.0
_BLOCK_BYTES = range(2**12, 2**22)
_INT_BYTES = range(2**8, 2**14)  # A thousand list items are in memory at once.


def as_bytes(array: NDArray[Any]) -> NDArray[np.uint8]:
    """The bytes of `array`, as a view if it is contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


class ArraySource:
    """The bytes of arrays that must not change until they have been read."""

    def __init__(self, arrays: Iterable[NDArray[Any]]) -> None:
        self._arrays = deque(as_bytes(array) for array in arrays if array.nbytes)
        self._lock = threading.Lock()
        self._thread = threading.get_ident()
        self._released = threading.Event()
        self.nbytes = sum(array.nbytes for array in self._arrays)
        """How many are left."""
        if not self._arrays:
            self._released.set()

    @property
    def is_released(self) -> bool:
        return self._released.is_set()

    def read(self, most: int) -> bytearray:
        """A copy of the next bytes, of which there are `most` unless they end."""
        piece = bytearray()
        with self._lock:
            while self._arrays and len(piece) < most:
                array, size = self._arrays.popleft(), most - len(piece)
                piece += array[:size].data
                if len(array) > size:
                    self._arrays.appendleft(array[size:])
            self.nbytes -= len(piece)
            if not self._arrays:
                self._released.set()
        return piece

    def close(self) -> None:
        self._arrays = deque()
        self._released.set()

    def release(self) -> None:
        """Return once the arrays may change.

        That is when they have been read. If the reader is this very thread, or has stalled, it is
        given a copy of the rest instead.
        """
        is_own = self._thread == threading.get_ident()
        left = self.nbytes
        while not self._released.wait(0 if is_own else STALL_SECONDS):
            if self.nbytes == left:
                try:
                    self._copy_the_rest()
                except CapacityError:
                    if is_own:
                        raise
            left = self.nbytes

    def _copy_the_rest(self) -> None:
        admit(self.nbytes, "changing a replay buffer that is being saved", "let the save end first")
        with self._lock:
            self._arrays = deque([array.copy() for array in tuple(self._arrays)])
            self._released.set()


class ArraySink:
    """Fills arrays with the bytes of an `ArraySource`. The unpickler treats it as a list."""

    def __init__(self, arrays: Iterable[NDArray[Any]]) -> None:
        self._arrays = deque(as_bytes(array) for array in arrays if array.nbytes)

    @property
    def is_full(self) -> bool:
        return not self._arrays

    def write(self, piece: Any) -> None:
        data = np.frombuffer(piece, np.uint8)
        while len(data):
            if self.is_full:
                raise ValueError("the steps are damaged: they have too many bytes")
            array = self._arrays.popleft()
            size = min(len(array), len(data))
            array[:size], data = data[:size], data[size:]
            if len(array) > size:
                self._arrays.appendleft(array[size:])

    def append(self, piece: int | bytes | None) -> None:
        if isinstance(piece, int):
            self.write(piece.to_bytes(piece.bit_length() // 8 + 1, "little")[:-1])
        elif piece is not None:
            self.write(piece)

    def extend(self, pieces: Iterable[int | bytes | None]) -> None:
        for piece in pieces:
            self.append(piece)


class Stream:
    """Is pickled as the `ArraySink` that `make_sink(header)` returns, filled from `source`."""

    def __init__(
        self, make_sink: Callable[[Any], ArraySink], header: Any, source: ArraySource
    ) -> None:
        self._make_sink, self._header, self._source = make_sink, header, source
        self._block = bytearray()

    def __del__(self) -> None:
        self._source.close()  # Writers need not wait for a pickle that has failed.

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return self._make_sink, (self._header,), None, self._pieces(protocol.__index__())

    def copy(self) -> ArraySink:
        """What pickling and unpickling would give."""
        sink, size = self._make_sink(self._header), self._size(32, _BLOCK_BYTES)
        while piece := self._source.read(size):
            sink.write(piece)
        return sink

    def next_block(self, size: int) -> bytearray:
        self._block.clear()  # The pickler has written it by now.
        self._block = self._source.read(size)
        return self._block

    def _size(self, count: int, sizes: range) -> int:
        return min(max(self._source.nbytes // count, sizes.start), sizes.stop)

    def _pieces(self, protocol: int) -> Iterator[Any]:
        if protocol >= 5:
            size = self._size(32, _BLOCK_BYTES)
            yield from (_Block(self, size) for _ in range(0, self._source.nbytes, size))
            return
        size = self._size(32_000, _INT_BYTES)
        while piece := self._source.read(size):
            # A last byte of 1 keeps the zeros before it. Protocols 0 and 1 spell ints in decimal.
            yield int.from_bytes(piece + b"\1", "little") if protocol >= 2 else bytes(piece)


class _Block:
    """Reads its bytes only when the pickler gets to it, which may list many in advance."""

    def __init__(self, stream: Stream, size: int) -> None:
        self._stream, self._size = stream, size

    def __reduce__(self) -> tuple[Any, ...]:
        return load_block, (self._stream, self._stream.next_block(self._size))


def load_block(sink: ArraySink, block: bytearray) -> None:
    """Stored pickles name this function."""
    sink.write(block)
    block.clear()
