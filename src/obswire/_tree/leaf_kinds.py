"""The registry of leaves that numpy has no dtype for, but that are a fixed number of bytes.

An entry here is all that a new kind needs. A message then holds it without pickle, a replay stores
its bytes, Arrow gets a column of its type, and nothing spends time on copying it.
"""

import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa


class LeafKind(NamedTuple):
    """How the instances of an immutable class turn into bytes, and back."""

    cls: type
    dtype: np.dtype[Any]
    """A structured dtype with one field of raw bytes. The field's name tells it from all others."""
    arrow_type: pa.DataType
    to_bytes: Callable[[Any], bytes]
    from_bytes: Callable[[bytes], Any]
    is_lossless: Callable[[Any], bool]
    """Whether the bytes say all about this instance. If not, a message pickles it."""


_UNKNOWN = uuid.SafeUUID.unknown
_set_int, _set_is_safe = (vars(uuid.UUID)[slot].__set__ for slot in ("int", "is_safe"))


def _uuid_from(data: bytes) -> uuid.UUID:
    """`UUID(bytes=data)`, made as pickle would, which takes a quarter of the time."""
    made = object.__new__(uuid.UUID)
    _set_int(made, int.from_bytes(data))
    _set_is_safe(made, _UNKNOWN)
    return made


# A message names a kind by its position, so a new one goes at the end.
LEAF_KINDS = (
    LeafKind(
        uuid.UUID,
        np.dtype([("uuid", "V16")]),
        pa.uuid(),
        lambda leaf: leaf.int.to_bytes(16),
        _uuid_from,
        lambda leaf: leaf.is_safe is _UNKNOWN,
    ),
)

BY_CLASS = {kind.cls: kind for kind in LEAF_KINDS}
BY_DTYPE = {kind.dtype: kind for kind in LEAF_KINDS}
