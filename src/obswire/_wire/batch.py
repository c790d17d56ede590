"""A received message."""

from typing import TYPE_CHECKING, Any, NoReturn

from obswire._batch import Sender
from obswire._batch.lent import Lent
from obswire._batch.tables.writing import to_arrow
from obswire._batch.tensors import to_tensors
from obswire._errors import Released
from obswire._memory.native import private_buffer
from obswire._units import format_size
from obswire._wire import native

if TYPE_CHECKING:
    import pyarrow as pa


class Batch(native.BatchBase, Lent):
    """One message, lent until `release()`, the end of a `with` block, or the last reference.

    Its memory is never changed or reused while an array, tensor or Arrow table made from it is
    alive, released or not. After `release()`, the batch itself raises `Released`.

    `batch[key]` is `batch.value[key]`. The fields of a namedtuple or a dataclass go by name or by
    position.

    Example:
        >>> channel.send({"obs": np.zeros(4), "reward": 1.0})
        >>> with channel.receive() as batch:
        ...     print(batch["obs"].shape, batch["reward"])
        (4,) 1.0
    """

    __slots__ = ()
    __module__ = "obswire"

    def __init__(self) -> None:
        raise TypeError("A Batch comes from `channel.receive()` or `Batch.from_buffer(data)`.")

    @staticmethod
    def from_buffer(data: Any, *, writable: bool = False) -> "Batch":
        """Open a saved `batch.buffer`, from a copy of it. This needs no running Ray.

        A message may hold a pickle, so open only what you trust.

        Raises:
            ValueError: The bytes are not a message. Damage may only show when `value` is read.
        """
        source = memoryview(data)
        message = private_buffer(source.nbytes)
        message.fill(source)
        return native.batch_of(message, None, writable)

    @property
    def sender(self) -> Sender:
        """Who sent it."""
        node, pid = self._origin()
        return Sender(node.hex() if any(node) else None, pid)

    def to_arrow(self) -> "pa.Table":
        """A table with one row per step, over the same memory.

        Raises:
            ShapeError: The leaves do not all have the same number of rows.
        """
        return to_arrow(self.value)

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self.to_arrow().__arrow_c_stream__(requested_schema)

    def to_torch(self, device: Any = None) -> Any:
        """The value with its arrays as tensors, which on the CPU share its memory.

        The readers of a `Latest` share that memory with each other, so they get copies.
        """
        return to_tensors(self.value, device, self._is_shared)

    def __iter__(self) -> Any:
        return iter(self.value)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Batch belongs to the process that received it; use `batch.value`")

    def __repr__(self) -> str:
        try:
            state = f"{format_size(self.nbytes)}, {'lent' if self.zero_copy else 'copied'}"
        except Released:
            state = "released"
        return f"<Batch: {state}>"


native.set_batch_class(Batch)
