"""Copies to a device that overlap the learner's work. All that is particular to CUDA is here.

This is the path that torch documents. Data is staged in pinned memory from torch's own allocator,
which reuses no block until the copies from it have ended. The copies run on a side stream, and the
learner's stream waits for an event behind them. No copy ever reads the caller's memory late.
"""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np
from numpy.typing import NDArray

from obswire._tree.arrays import is_dense

_WITH_STREAMS = {"cuda"}


def pinned_bytes(size: int) -> Any:
    import torch

    return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)


@functools.cache
def _side_stream(backend: Any, device: Any) -> Any:
    """One for each device, since torch caches the device's memory for each stream apart."""
    return backend.Stream(device)


class Streams:
    """The learner's stream on a device, as it is where this is made, and a side stream."""

    def __init__(self, device: Any) -> None:
        import torch

        self.backend = getattr(torch, device.type)
        self.main = self.backend.current_stream(device)
        self.device = self.main.device  # It has an index, since each thread has its own default.
        self.side = _side_stream(self.backend, self.device)

    @classmethod
    def of(cls, device: Any) -> "Streams | None":
        """None for a device to which copies block."""
        return cls(device) if device is not None and device.type in _WITH_STREAMS else None


def stream_setter(streams: Streams | None) -> Callable[[], None]:
    """A function that gives another thread this one's GPU and stream, for a source's own work."""
    import torch

    if streams is not None:
        return functools.partial(streams.backend.set_stream, streams.main)
    if torch.cuda.is_initialized():
        return functools.partial(torch.cuda.set_stream, torch.cuda.current_stream())
    return lambda: None


class Upload:
    """The copies of one item. One thread starts them, and another may take them over."""

    def __init__(self, streams: Streams) -> None:
        self._streams = streams
        self._tensors: list[Any] = []
        self._staged: tuple[int, Any] | None = None
        self._done = streams.backend.Event()

    def stage(self, message: memoryview) -> NDArray[np.uint8]:
        """Stage a whole message, so that its arrays need no staging. Returns the pinned copy."""
        source, pinned = np.frombuffer(message, np.uint8), pinned_bytes(message.nbytes)
        copy: NDArray[np.uint8] = pinned.numpy()
        np.copyto(copy, source)
        self._staged = source.ctypes.data, pinned
        return copy

    def takes(self, tensor: Any, device: Any) -> bool:
        """Whether this is a plain copy from the CPU to our device."""
        import torch

        is_plain = type(tensor) is torch.Tensor and is_dense(tensor) and not tensor.is_quantized
        has_data = is_plain and tensor.is_cpu and tensor.numel() > 0
        return has_data and not tensor.requires_grad and device == self._streams.device

    def start(self, tensor: Any) -> Any:
        """Start to copy `tensor`, which may change once this returns. Gives the device's tensor."""
        streams, pinned = self._streams, self._pinned(tensor)
        with streams.backend.stream(streams.side):
            self._tensors.append(pinned.to(streams.device, non_blocking=True))
        self._done.record(streams.side)
        return self._tensors[-1]

    def _pinned(self, tensor: Any) -> Any:
        import torch

        if self._staged is not None and tensor.is_contiguous():
            address, message = self._staged
            start = tensor.data_ptr() - address
            if 0 <= start <= len(message) - tensor.nbytes and start % tensor.itemsize == 0:
                return message[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        strides = torch.empty_like(tensor, device="meta").stride()  # `to` keeps the axes' order.
        pinned = pinned_bytes(tensor.nbytes).view(tensor.dtype).as_strided(tensor.shape, strides)
        return pinned.copy_(tensor)

    def hand_over(self) -> None:
        """Let this thread's current stream use the tensors. The thread itself does not wait."""
        stream = self._streams.backend.current_stream(self._streams.device)
        if self._tensors:
            stream.wait_event(self._done)
        for tensor in self._tensors:
            tensor.record_stream(stream)  # or its memory could be reused while `stream` reads it


current_upload: ContextVar[Upload | None] = ContextVar("upload", default=None)
"""While this is set, `to_torch` only starts its copies, so nothing may compute with its results."""
