"""The Arrow types that hold numpy's bytes as they are."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from obswire._tree import leaf_kinds
from obswire._tree.narrow_floats import is_narrow

_TIME_UNITS = {("s", 1), ("ms", 1), ("us", 1), ("ns", 1)}


def arrow_type(dtype: np.dtype[Any]) -> pa.DataType:
    """The type of one element: the same bits, and valid whatever those bits are.

    bool is `arrow.bool8`. Integers, floats and times that Arrow has are themselves. Any other
    dtype of a fixed size is `fixed_size_binary`; one that holds pointers raises `TypeError`.
    """
    if dtype.hasobject:
        raise TypeError(f"dtype {dtype} holds pointers, so its bytes mean nothing to Arrow")
    if dtype in leaf_kinds.BY_DTYPE:
        return leaf_kinds.BY_DTYPE[dtype].arrow_type
    if dtype.kind == "b":
        return pa.bool8()
    if (
        dtype.isnative
        and not is_narrow(dtype)
        and (
            (dtype.kind in "iuf" and dtype.itemsize <= 8)
            or (dtype.kind in "mM" and np.datetime_data(dtype) in _TIME_UNITS)
        )
    ):
        # Spelled by size, since pyarrow refuses aliases such as an 8-byte long double.
        return pa.from_numpy_dtype(np.dtype(dtype.str))
    return pa.binary(dtype.itemsize)


def tensor_type(dtype: np.dtype[Any], trailing_shape: Sequence[int]) -> pa.DataType:
    """The type of one row of an array whose shape is `(rows, *trailing_shape)`.

    Readers do not take an extension type inside another, so a tensor of bools holds `int8`.
    """
    element = arrow_type(dtype)
    if not trailing_shape:
        return element
    return pa.fixed_shape_tensor(getattr(element, "storage_type", element), list(trailing_shape))
