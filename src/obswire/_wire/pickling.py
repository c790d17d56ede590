"""What the extension cannot pack goes through Ray's cloudpickle, with its arrays out of band."""

import io
import pickle
import sys
import zlib
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import ray
from numpy.typing import NDArray
from ray.cloudpickle import CloudPickler

from obswire import _pickling, _ray
from obswire._batch.sequences import is_received
from obswire._errors import ShapeError, TooLarge
from obswire._ray import unpickling
from obswire._tree.arrays import is_dense, is_tensor
from obswire._tree.devices import view_key
from obswire._tree.libraries import is_tensordict
from obswire._tree.tree import Attribute, KeyPath, children, format_path
from obswire._wire.header import damaged

_CHECKSUM_SIZE = 4
_ARRAY_HOOKS = ("__reduce_ex__", "__reduce__", "__setstate__")
_TENSOR_HOOKS = (*_ARRAY_HOOKS, "__getstate__", "__torch_dispatch__")


class Pickled(NamedTuple):
    payload: bytes
    """The pickle, and after it a checksum of the pickle and of `sizes`."""
    sizes: NDArray[np.int64]
    buffers: list[Any]
    """The sources of its out-of-band buffers."""
    handles: list[Any] | None
    """The object refs and actor handles that it refers to."""
    contents: Callable[[], Iterable[int]]
    """Gives the ids of the objects in the pickle, all of which it keeps alive."""
    views: dict[Hashable, Any]
    """Its tensors, by their `view_key`."""


def dumps(parts: list[Any], value: Any) -> Pickled:
    """Pickle some parts of `value`. An error says where in `value` its cause lies."""
    try:
        return _Pickler().run(parts)
    except (MemoryError, ShapeError):
        raise
    except Exception as error:
        if isinstance(error, RecursionError) or isinstance(error.__cause__, RecursionError):
            raise TooLarge("The value is nested too deeply for pickle. Flatten it.") from error
        path, culprit = _find_unpicklable(value)
        raise TypeError(
            f"{format_path(path)} is of type {type(culprit).__name__}, which cannot be pickled: "
            f"{error}. Nothing was sent. Leave it out, or send the data that it stands for."
        ) from error


def loads(
    payload: Any,
    sizes: NDArray[np.int64],
    buffers: list[Any],
    handles: list[Any] | None,
    is_shared: bool = False,
) -> list[Any]:
    """The parts that `dumps` was given. A damaged pickle could do anything, so none is run."""
    data = memoryview(payload)
    pickled, checksum = data[:-_CHECKSUM_SIZE], data[-_CHECKSUM_SIZE:]
    if not pickled or checksum != _checksum(pickled, sizes):
        raise damaged("its pickle does not match its checksum")
    return list(loads_unchecked(pickled, buffers, handles, is_shared))


def loads_unchecked(
    payload: Any, buffers: list[Any], handles: list[Any] | None, is_shared: bool
) -> Any:
    """Unpickle. In format 1, pickles had no checksum."""
    before, was_received = (
        _pickling.current.set(_pickling.Unpickling(handles, is_shared)),
        is_received.set(True),
    )
    try:
        return unpickling.loads(payload, buffers=buffers)
    except (pickle.UnpicklingError, EOFError) as error:
        raise damaged(f"its pickle cannot be read ({error})") from error
    finally:
        _pickling.current.reset(before)
        is_received.reset(was_received)


def _checksum(pickled: Any, sizes: NDArray[np.int64]) -> bytes:
    return zlib.crc32(sizes.data, zlib.crc32(pickled)).to_bytes(_CHECKSUM_SIZE, "little")


class _Pickler(CloudPickler):  # type: ignore[misc]
    def __init__(self) -> None:
        self._file = io.BytesIO()
        self._handles: list[Any] = []
        self._sources: list[Any] = []
        self._views: dict[Hashable, Any] = {}
        self._stand_ins: dict[int, tuple[pickle.PickleBuffer, Any]] = {}
        # A bound method would make a cycle, which keeps the arrays until the next collection.
        sources, stand_ins = self._sources, self._stand_ins

        def set_aside(buffer: pickle.PickleBuffer) -> None:
            entry = stand_ins.pop(id(buffer), None)
            sources.append(np.asarray(buffer.raw()) if entry is None else entry[1])

        super().__init__(self._file, protocol=5, buffer_callback=set_aside)

    def run(self, value: Any) -> Pickled:
        self.dump(value)
        pickled = self._file.getvalue()
        sizes = np.array([source.nbytes for source in self._sources], np.int64)
        payload = pickled + _checksum(pickled, sizes)
        handles = self._handles or None
        return Pickled(payload, sizes, self._sources, handles, self.memo.copy, self._views)

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is pa.Table or kind is pa.RecordBatch:
            stream = self._out_of_band(_ArrowStream(value))
            return _pickling.restore_table, (stream, kind is pa.Table)
        if isinstance(value, ray.ObjectRef) or _ray.is_actor(value):
            # Pickled as they are, these would be pinned for good. They travel beside the message.
            self._handles.append(value)
            return _pickling.restore_handle, (len(self._handles) - 1,)
        if issubclass(kind, np.ndarray) and kind not in self.dispatch:
            return self._reduce_array(value)
        if is_tensor(value) and kind not in self.dispatch and _has_plain_data(value):
            return self._reduce_tensor(value)
        if is_tensordict(kind) and getattr(value.device, "type", "cpu") not in ("cpu", "meta"):
            return _pickling.restore_tensordict, (value.copy().clear_device_(), value.device.type)
        return super().reducer_override(value)

    def _reduce_tensor(self, tensor: Any) -> Any:
        """Torch's own pickle has the whole storage, and opens only where its device is."""
        kind, plain = type(tensor), sys.modules["torch"].Tensor
        if kind is not plain or vars(tensor):
            if tensor.is_cpu or not _is_simple_subclass(kind):
                return NotImplemented
            data = tensor.as_subclass(plain).detach()
            return _pickling.restore_subclass, (kind, data, tensor.requires_grad, vars(tensor))
        if (first := self._views.setdefault(view_key(tensor), tensor)) is not tensor:
            return _pickling.restore_tied, (first, tensor.requires_grad)
        dtype = str(tensor.dtype).removeprefix("torch.")
        device = () if tensor.is_cpu else (tensor.device.type,)
        return _pickling.restore_tensor, (_host_array(tensor), dtype, tensor.requires_grad, *device)

    def _reduce_array(self, array: Any) -> Any:
        kind = type(array)
        if array.dtype.hasobject or not array.itemsize:
            return NotImplemented
        if kind is np.ndarray:
            return np.ndarray, (array.shape, array.dtype, self._out_of_band(array))
        if kind is np.ma.MaskedArray:
            mask = np.ma.getmaskarray(array)
            return _pickling.restore_masked, (array.data, mask, array._fill_value)
        if any(getattr(kind, hook) is not getattr(np.ndarray, hook) for hook in _ARRAY_HOOKS):
            return NotImplemented
        buffer = self._out_of_band(np.asarray(array))
        return _pickling.restore_array, (kind, array.shape, array.dtype, buffer)

    def _out_of_band(self, source: Any) -> pickle.PickleBuffer:
        """An empty buffer that stands for `source`, which may be strided, or not written yet."""
        stand_in = pickle.PickleBuffer(bytearray())
        self._stand_ins[id(stand_in)] = stand_in, source
        return stand_in


class _ArrowStream:
    """A table that writes itself as Arrow IPC, which leaves out what a slice does not cover."""

    def __init__(self, table: pa.Table | pa.RecordBatch) -> None:
        self._table = table
        counter = pa.MockOutputStream()
        self._write_to(counter)
        self.nbytes = counter.size()

    def write(self, target: NDArray[np.uint8]) -> None:
        self._write_to(pa.FixedSizeBufferWriter(pa.py_buffer(target)))

    def _write_to(self, sink: pa.NativeFile) -> None:
        with pa.ipc.new_stream(sink, self._table.schema) as writer:
            writer.write(self._table)


def _has_plain_data(tensor: Any) -> bool:
    return is_dense(tensor) and not (tensor.is_quantized or tensor.is_meta)


def _is_simple_subclass(kind: Any) -> bool:
    """Whether an instance of this kind of tensor is its elements and its `__dict__`."""
    base = sys.modules["torch"].Tensor
    is_usual = all(getattr(kind, hook, None) is getattr(base, hook, None) for hook in _TENSOR_HOOKS)
    return is_usual and not hasattr(kind, "__slots__")


def _host_array(tensor: Any) -> NDArray[Any]:
    """Its own elements. A device's are copied now, in the order of the caller's stream."""
    data = tensor.detach().cpu().resolve_conj().resolve_neg()
    try:
        return np.asarray(data.numpy())
    except TypeError:  # numpy lacks the dtype, so it carries the bits as integers
        bits = getattr(sys.modules["torch"], f"int{8 * data.element_size()}")
        return np.asarray(data.view(bits).numpy())


def _find_unpicklable(value: Any) -> tuple[KeyPath, Any]:
    """The innermost part of `value` that pickle refuses, and the way there."""
    path: KeyPath = ()
    # These are not tried again: the parts that pickle took, and the containers on the way here.
    cleared = {id(value): value}
    while True:
        for key, part in _parts(value):
            if id(part) not in cleared and not _can_pickle(part, cleared):
                path, value = (*path, key), part
                cleared[id(part)] = part
                break
        else:
            return path, value


def _parts(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, np.ndarray) and value.dtype == object:
        return [(at[0] if len(at) == 1 else at, part) for at, part in np.ndenumerate(value)]
    attributes = {} if isinstance(value, type) else getattr(value, "__dict__", {})
    return [*(children(value) or ()), *((Attribute(k), part) for k, part in attributes.items())]


class _Trial(_Pickler):
    def __init__(self, cleared: dict[int, Any]) -> None:
        self._cleared = cleared
        super().__init__()

    def persistent_id(self, part: Any) -> bool | None:
        # A function or a class may be about to be called, so it has to be the real one.
        return True if id(part) in self._cleared and not callable(part) else None


def _can_pickle(value: Any, cleared: dict[int, Any]) -> bool:
    trial = _Trial(cleared)
    try:
        trial.dump(value)
    except Exception:
        return False
    cleared.update((address, part) for address, (_, part) in trial.memo.copy().items())
    return True
