"""Compressing what goes between nodes, for as long as that saves time."""

import time
from dataclasses import replace

import lz4.block
import numpy as np

from obswire._shm.messages import Encoded
from obswire._shm.states import Compression

_SMALLEST = 4096  # below this, a Ray call takes the same time whatever its size
_LARGEST = 2**30  # LZ4 refuses a block of twice this
_LONGEST_REST = 64
_EXPANDING = 0.5  # the time to decompress, as a part of the time to compress
_GIGABIT = 125e6
_MEASURABLE = 256 * 1024  # the time of a smaller transfer is mostly latency


class Compressor:
    """Decides for one stream. After each try that did not pay, it skips twice as many chances."""

    def __init__(self, compression: Compression) -> None:
        self.link_speed = _GIGABIT  # bytes a second, which its user updates if it can measure them
        self._compression = compression
        self._rest = self._rest_left = 0

    def shrink(self, message: Encoded) -> Encoded:
        """The message compressed, or else as it was."""
        if not self._should_try(message):
            return message
        start = time.thread_time()
        data = np.frombuffer(lz4.block.compress(message.data, store_size=False), np.uint8)
        cost = (time.thread_time() - start) * (1 + _EXPANDING)
        saved = message.size - data.nbytes
        has_shrunk = saved > message.size // 16
        has_paid = has_shrunk and saved / self.link_speed > cost
        self._rest = self._rest_left = 0 if has_paid else min(2 * self._rest + 1, _LONGEST_REST)
        return replace(message, data=data, expands_to=message.size) if has_shrunk else message

    def _should_try(self, message: Encoded) -> bool:
        if self._compression is Compression.NEVER or message.expands_to or message.size > _LARGEST:
            return False
        if self._compression is Compression.ALWAYS:
            return True
        if message.size < _SMALLEST:
            return False
        self._rest_left -= 1
        return self._rest_left < 0


class Speedometer:
    """Estimates a link's bytes a second from recent transfers, which may overlap."""

    def __init__(self) -> None:
        self._bytes, self._seconds = float(_MEASURABLE), _MEASURABLE / _GIGABIT
        self._busy_until = 0.0

    @property
    def speed(self) -> float:
        return self._bytes / self._seconds

    def note(self, nbytes: int, start: float, end: float) -> None:
        if nbytes >= _MEASURABLE:
            self._bytes = 0.9 * self._bytes + nbytes
            self._seconds = 0.9 * self._seconds + max(end - max(start, self._busy_until), 1e-6)
            self._busy_until = end
