"""A torch device, "sim", that holds data and whose asynchronous copies complete late.

It is torch's own PrivateUse1 device, with kernels in Python. Its tensors are plain `torch.Tensor`s
with storages, views and strides. Their memory is the host's, which only the kernels here can see.
Torch cannot remove a device, so `install` is for a process of its own.

Streams behave as CUDA's may at their worst. A non-blocking copy is made only when a stream that
waits for it next computes. Until then its target holds garbage, and it reads whatever its source
then holds. Pinned memory is reused as soon as torch's allocator would allow.
"""

import contextlib
import ctypes
import threading
import weakref
from types import SimpleNamespace

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from obswire._batch import uploads

aten = torch.ops.aten
GARBAGE = 0x5A
_EXTENSION_DEVICE = 12  # DLPack's kDLExtDev, which torch reads as PrivateUse1
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_libraries, _thread, _free_pinned = [], threading.local(), []

counts = SimpleNamespace(blocking_copies=0, reused_pinned=0)
recorded = {}
"""For the address of each tensor that was given to `record_stream`, that stream."""


class Stream:
    def __init__(self, device=None):
        self.device, self.work = torch.device("sim", 0), []

    def wait_event(self, event):
        self.work += event.work

    def catch_up(self):
        while self.work:
            self.work.pop(0).complete()


class Event:
    work = ()

    def record(self, stream):
        self.work = [copy for copy in stream.work if copy.parts]


class LateCopy:
    def __init__(self, target, source):
        # Holding the source stands for the event by which torch keeps pinned memory in use.
        self.parts = _on_host(target), _on_host(source), (target, source)

    def complete(self):
        parts, self.parts = self.parts, None
        if parts:
            parts[0].copy_(parts[1])


def current_stream(device=None):
    return getattr(_thread, "stream", _default_stream)


def set_stream(new):
    _thread.stream = new


@contextlib.contextmanager
def stream(new):
    before = current_stream()
    set_stream(new)
    yield
    set_stream(before)


def synchronize():
    current_stream().catch_up()


def _pinned_bytes(size):
    memory = next((each for each in _free_pinned if len(each) == size), None)
    if memory is None:
        memory = bytearray(size)
    else:
        _free_pinned[:] = [each for each in _free_pinned if each is not memory]
        counts.reused_pinned += 1
    array = np.frombuffer(memory, np.uint8)
    array[:] = GARBAGE
    weakref.finalize(array, _free_pinned.append, memory)
    return torch.from_numpy(array)


def _on_host(tensor):
    """A CPU tensor over the same memory, which does not keep that alive."""
    storage = tensor.untyped_storage()
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype)
    memory = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
    flat = torch.frombuffer(memory, dtype=torch.uint8).view(tensor.dtype)
    return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _empty_strided(size, stride, dtype=None, **_):
    dtype = dtype or torch.get_default_dtype()
    span = 1 + sum(max(n - 1, 0) * step for n, step in zip(size, stride, strict=True))
    memory = torch.full([span * dtype.itemsize], GARBAGE, dtype=torch.uint8).view(dtype)
    capsule = torch.to_dlpack(memory)
    device_type = _pointer_in(capsule, b"dltensor") + ctypes.sizeof(ctypes.c_void_p)
    ctypes.c_int32.from_address(device_type).value = _EXTENSION_DEVICE
    return torch.from_dlpack(capsule).as_strided_(size, stride)


def _empty(size, dtype=None, **_):
    return _empty_strided(size, torch.empty(size, device="meta").stride(), dtype)


def _copy_from(source, target, non_blocking=False):
    if non_blocking:
        current_stream().work.append(LateCopy(target, source))
        return target
    current_stream().catch_up()
    counts.blocking_copies += source.is_cpu
    _on_host(target).copy_(_on_host(source))
    return target


def _on_cpu(operator, *args, **kwargs):
    """Any other operator runs the CPU's kernel."""
    current_stream().catch_up()
    originals = {}

    def seen_from_host(tensor):
        host = _on_host(tensor)
        originals[id(host)] = tensor, host
        return host

    def back(result):
        return originals[id(result)][0] if id(result) in originals else result.to("sim")

    assert all(not t.is_cpu or not t.ndim for t in tree_leaves(args) if torch.is_tensor(t))
    args, kwargs = tree_map_only(torch.Tensor, seen_from_host, (args, kwargs))
    return tree_map_only(torch.Tensor, back, operator(*args, **kwargs))


def _like_cpu(operator):
    """A view changes only a tensor's description, so the CPU's kernel serves as it is."""
    return lambda *args, **kwargs: operator._op_dk(torch._C.DispatchKey.CPU, *args, **kwargs)


def install():
    global _default_stream
    _setup_privateuseone_for_python_backend("sim")
    _default_stream = Stream()
    for member in (Stream, Event, current_stream, set_stream, stream, synchronize):
        setattr(torch.sim, member.__name__, member)
    kernels, others = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    _libraries.extend([kernels, others])
    for view in (aten.as_strided, aten.view, aten._reshape_alias):
        kernels.impl(view.default, _like_cpu(view.default), "PrivateUse1")
    kernels.impl("empty.memory_format", _empty, "PrivateUse1")
    kernels.impl("empty_strided", _empty_strided, "PrivateUse1")
    kernels.impl("_copy_from", _copy_from, "PrivateUse1")
    others.fallback(_on_cpu, "PrivateUse1")
    torch.Tensor.record_stream = lambda self, used: recorded.update({self.data_ptr(): used})
    uploads.pinned_bytes = _pinned_bytes
    uploads._WITH_STREAMS.add("sim")
