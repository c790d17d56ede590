"""Leaves that are stored as bytes: those with a `LeafKind`, and ints of up to 128 bits."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from obswire._tree.arrays import object_array
from obswire._tree.leaf_kinds import BY_DTYPE, LEAF_KINDS

INT128 = np.dtype([("int128", "V17")])
"""Little-endian, with a byte for the sign so that signed and unsigned ones both fit."""
DTYPES = (*BY_DTYPE, INT128)
_INT64 = range(-(2**63), 2**64)
_INT128 = range(-(2**127), 2**128)


def encode(leaf: Any) -> NDArray[Any] | None:
    """`leaf` as a 0-d array, if it has a `LeafKind` or is an int that is too large for numpy."""
    for kind in LEAF_KINDS:
        if isinstance(leaf, kind.cls):
            return np.ndarray((), kind.dtype, kind.to_bytes(leaf))
    if type(leaf) is int and leaf not in _INT64 and leaf in _INT128:
        return np.ndarray((), INT128, leaf.to_bytes(INT128.itemsize, "little", signed=True))
    return None


def decode(array: NDArray[Any]) -> NDArray[Any]:
    """An object array of the leaves that are stored in `array`."""
    chunks = array.ravel().view(f"V{array.itemsize}").tolist()
    if array.dtype in BY_DTYPE:
        ids = list(map(BY_DTYPE[array.dtype].from_bytes, chunks))
    else:
        ids = [int.from_bytes(chunk, "little", signed=True) for chunk in chunks]
    return object_array(ids).reshape(array.shape)


def cast(array: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """`array` as a contiguous array of `dtype`, which for ints may be `INT128`."""
    if array.dtype.kind not in "iu" or dtype != INT128:
        return np.asarray(array, dtype, order="C")
    ints, wide = array.reshape(-1, 1), np.empty((array.size, INT128.itemsize), np.uint8)
    wide[:, :8] = ints.astype("<u8").view(np.uint8)
    wide[:, 8:] = (ints < 0) * np.uint8(0xFF)
    return wide.view(INT128).reshape(array.shape)
