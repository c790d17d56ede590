"""The Arrow metadata at the head of a message. The extension asks once for each signature.

pyarrow writes the schema. The record batch's metadata is written here, so that the place of every
length in it is known and the extension can patch them.
"""

import functools
import hashlib
import re
import struct
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from obswire._tree.arrow_types import arrow_type, tensor_type

# A "scalar" lies in the table. A "cell" is a 0-d array, and "rows" any other.
Form = Literal["scalar", "cell", "rows", "text", "bytes"]
# Name, form, dtype, trailing shape, and where in the table its value or its offsets are.
Column = tuple[str, Form, np.dtype[Any], tuple[int, ...], int]

PICKLE_COLUMNS = (
    ("pickle", "rows", np.dtype(np.uint8)),
    ("sizes", "rows", np.dtype(np.int64)),
    ("buffers", "bytes", None),
)
"""The name, form and dtype of the last three columns of a message that has a pickle."""

_PREAMBLE_SIZE = 64
_CONTINUATION = 0xFFFFFFFF
_ABSENT = (0, 0)  # This is the validity buffer of a column without nulls.
_DTYPE_TEXT = re.compile(rb"[<>|](?:[biufc]\d\d?|[qQ]|[SUV][1-9]\d{0,9}|[mM]8(?:\[\w+\])?)")

# A flatbuffer `Message` whose header is a `RecordBatch`, up to the two vectors at its end.
_BATCH_TABLES = struct.Struct("<I 6H iIqhBx 5H2x iIqI")
_BODY_SIZE_AT = 24
_NODES_AT = _BATCH_TABLES.size + 4


def damaged(why: str) -> ValueError:
    return ValueError(f"This message is damaged or cut short: {why}.")


def dtype_text(dtype: np.dtype[Any]) -> bytes | None:
    """How a signature spells `dtype`; None if only pickle can."""
    if dtype.names is not None or dtype.metadata is not None or dtype.isbuiltin == 2:
        return None
    # Where `long` is 64 bits too, only its letter tells `long long` apart.
    is_alias = dtype.char in "qQ" and np.dtype(dtype.str).char != dtype.char
    text = (dtype.str[0] + dtype.char if is_alias else dtype.str).encode()
    return text if text_dtype(text) is not None else None


@functools.lru_cache(maxsize=256)
def text_dtype(text: bytes) -> np.dtype[Any] | None:
    """The dtype that a signature spells. None for any other text, so never one with pointers."""
    try:
        return np.dtype(text.decode()) if _DTYPE_TEXT.fullmatch(text) else None
    except (TypeError, ValueError, OverflowError):
        return None


def head(
    columns: list[Column], signature: bytes, definitions: bytes, version: int
) -> tuple[bytearray, int, bytes]:
    """A message up to its body, with zeros in the preamble for the extension to fill.

    Also returns where the body's size goes, and for each column that is not a scalar, where its
    rows, its items and its extent go.
    """
    schema = _schema_message(columns, signature, definitions, version)
    start = len(schema) + 8

    nodes: list[tuple[int, int]] = []
    buffers: list[tuple[int, int]] = []
    patches: list[tuple[int | None, int | None, int]] = []
    for _, form, dtype, trailing_shape, table_at in columns:
        rows = items = None
        nodes.append((1, 0))
        buffers.append(_ABSENT)
        if form == "scalar":
            buffers.append((table_at, dtype.itemsize))
            continue
        if form != "cell":
            buffers.append((table_at, 16))
        if form == "rows":
            rows = len(nodes)
            items = rows + 1 if trailing_shape else None
            levels = 2 if trailing_shape else 1
            nodes += [(0, 0)] * levels
            buffers += [_ABSENT] * levels
        patches.append((rows, items, len(buffers)))
        buffers.append((0, 0))

    buffers_at = _NODES_AT + 16 * len(nodes) + 8
    batch = _batch_metadata(nodes, buffers, buffers_at)
    batch += bytes(-(start + len(batch)) % 64)

    def node_at(node: int | None) -> int:
        return 0 if node is None else start + _NODES_AT + 16 * node

    places = [(node_at(r), node_at(i), start + buffers_at + 16 * b) for r, i, b in patches]
    whole = bytearray(schema + struct.pack("<II", _CONTINUATION, len(batch)) + batch)
    return whole, start + _BODY_SIZE_AT, np.array(places, np.uint32).tobytes()


def _schema_message(
    columns: list[Column], signature: bytes, definitions: bytes, version: int
) -> bytes:
    fields = [_field(form, dtype, shape).with_name(name) for name, form, dtype, shape, _ in columns]
    message = pa.schema(fields, {"obswire.format": str(version)}).serialize().to_pybytes()
    fingerprint = hashlib.blake2b(definitions + message, digest_size=8).digest()
    # Offsets in a flatbuffer are relative, so a gap after the first moves only that one.
    gap = bytes(_PREAMBLE_SIZE - 12) + signature + fingerprint + definitions
    gap += bytes(-len(gap) % 8)
    _, size, root = struct.unpack_from("<III", message)
    start = struct.pack("<III", _CONTINUATION, size + len(gap), root + len(gap))
    return bytes(start + gap + message[12:])


@functools.lru_cache(maxsize=1024)
def _field(form: Form, dtype: np.dtype[Any], trailing_shape: tuple[int, ...]) -> pa.Field:
    if form in ("text", "bytes"):
        return pa.field("", pa.large_string() if form == "text" else pa.large_binary())
    element = arrow_type(dtype)
    kind = pa.large_list(tensor_type(dtype, trailing_shape)) if form == "rows" else element
    is_disguised = pa.types.is_fixed_size_binary(element) or (trailing_shape and dtype.kind == "b")
    return pa.field("", kind, metadata={"numpy.dtype": dtype.str} if is_disguised else None)


def _batch_metadata(
    nodes: list[tuple[int, int]], buffers: list[tuple[int, int]], buffers_at: int
) -> bytes:
    tables = _BATCH_TABLES.pack(
        16,  # where the message's table is
        *(12, 20, 16, 18, 4, 8),  # its vtable: two sizes, then version, type, header, body size
        *(12, 28, 0, 4, 3),  # the table: vtable, header, body size, version 5, "record batch"
        *(10, 20, 8, 4, 16),  # the batch's vtable: two sizes, then length, nodes, buffers
        *(12, 16, 1, buffers_at - 68),  # the table: vtable, nodes, one row, buffers
    )
    return tables + _vector(nodes) + bytes(4) + _vector(buffers)


def _vector(pairs: list[tuple[int, int]]) -> bytes:
    return struct.pack(f"<I{2 * len(pairs)}q", len(pairs), *(n for pair in pairs for n in pair))
