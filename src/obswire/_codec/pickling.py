"""Values that the extension cannot pack: Ray's cloudpickle, with their arrays out of band.

Saved messages name the `restore_` functions here, so those must keep their names and arguments.
"""

import io
import pickle
import sys
from contextvars import ContextVar
from typing import Any

import numpy as np
import pyarrow as pa
import ray
from numpy.typing import NDArray
from ray.cloudpickle import CloudPickler

from obswire import _ray
from obswire._errors import ShapeError, TooLarge
from obswire._values.tensors import array_as_tensor
from obswire._values.tree import Attribute, KeyPath, children, format_path

_handles: ContextVar[list[Any] | None] = ContextVar("handles")


def dumps(value: Any) -> tuple[bytes, list[Any], list[Any] | None]:
    """A pickle of `value`, the sources of its buffers, and the Ray handles that it refers to."""
    try:
        return _Pickler().run(value)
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


def loads(payload: NDArray[np.uint8], buffers: list[Any], handles: list[Any] | None) -> Any:
    before = _handles.set(handles)
    try:
        return pickle.loads(payload.data, buffers=buffers)
    finally:
        _handles.reset(before)


class _Pickler(CloudPickler):  # type: ignore[misc]
    def __init__(self) -> None:
        self._file = io.BytesIO()
        self._handles: list[Any] = []
        self._sources: list[Any] = []
        self._stand_ins: dict[int, Any] = {}
        # Not a bound method: a cycle would keep the value's arrays until the next collection.
        sources, stand_ins = self._sources, self._stand_ins

        def set_aside(buffer: pickle.PickleBuffer) -> None:
            source = stand_ins.pop(id(buffer), None)
            sources.append(np.asarray(buffer.raw()) if source is None else source)

        super().__init__(self._file, protocol=5, buffer_callback=set_aside)

    def run(self, value: Any) -> tuple[bytes, list[Any], list[Any] | None]:
        self.dump(value)
        return self._file.getvalue(), self._sources, self._handles or None

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is np.ndarray:
            if value.dtype.hasobject or not value.itemsize:
                return NotImplemented
            return np.ndarray, (value.shape, value.dtype, self._out_of_band(value))
        if kind is pa.Table or kind is pa.RecordBatch:
            return restore_table, (self._out_of_band(_ArrowStream(value)), kind is pa.Table)
        if _is_plain_tensor(value):
            return _reduce_tensor(value)
        if isinstance(value, ray.ObjectRef) or _ray.is_actor(value):
            # Pickled as they are, these would be pinned for good. They travel beside the message.
            self._handles.append(value)
            return restore_handle, (len(self._handles) - 1,)
        return super().reducer_override(value)

    def _out_of_band(self, source: Any) -> pickle.PickleBuffer:
        """An empty buffer that stands for `source`, which may be strided, or not written yet."""
        stand_in = pickle.PickleBuffer(bytearray())
        self._stand_ins[id(stand_in)] = source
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


def restore_table(stream: Any, is_table: bool) -> pa.Table | pa.RecordBatch:
    reader = pa.ipc.open_stream(pa.py_buffer(stream))
    return reader.read_all() if is_table else reader.read_next_batch()


def _is_plain_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return (
        torch is not None
        and type(value) is torch.Tensor
        and value.is_cpu
        and value.layout == torch.strided
        and not (value.is_quantized or value.is_nested or vars(value))
    )


def _reduce_tensor(tensor: Any) -> tuple[Any, ...]:
    torch = sys.modules["torch"]
    data = tensor.detach().resolve_conj().resolve_neg()
    try:
        array = data.numpy()
    except TypeError:  # numpy lacks the dtype, so it carries the bits as integers
        array = data.view(getattr(torch, f"int{8 * data.element_size()}")).numpy()
    return restore_tensor, (array, str(tensor.dtype).removeprefix("torch."), tensor.requires_grad)


def restore_tensor(array: NDArray[Any], dtype: str, requires_grad: bool) -> Any:
    tensor = array_as_tensor(array)
    return tensor.view(getattr(sys.modules["torch"], dtype)).detach().requires_grad_(requires_grad)


def restore_handle(index: int) -> Any:
    handles = _handles.get()
    if handles is None:
        raise ValueError(
            "This message refers to a Ray object or actor, and those do not outlast the channel. "
            "To save a value, put the object itself in it."
        )
    return handles[index]


def _find_unpicklable(value: Any) -> tuple[KeyPath, Any]:
    """The innermost part of `value` that pickle refuses, and the way there."""
    path: KeyPath = ()
    seen = {id(value)}
    while True:
        for key, part in _parts(value):
            if id(part) not in seen and not _can_pickle(part, seen):
                path, value = (*path, key), part
                seen.add(id(part))
                break
        else:
            return path, value


def _parts(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, np.ndarray) and value.dtype == object:
        return [(at[0] if len(at) == 1 else at, part) for at, part in np.ndenumerate(value)]
    attributes = {} if isinstance(value, type) else getattr(value, "__dict__", {})
    return [*(children(value) or ()), *((Attribute(k), part) for k, part in attributes.items())]


def _can_pickle(value: Any, ancestors: set[int]) -> bool:
    class Trial(_Pickler):
        def persistent_id(self, part: Any) -> int | None:
            return 0 if id(part) in ancestors else None  # a way back up is not to blame

    try:
        Trial().run(value)
    except Exception:
        return False
    return True
