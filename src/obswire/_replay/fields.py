"""The shape and dtype of each leaf of a step, and how they take other leaves in."""

from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from obswire._errors import ShapeError
from obswire._replay import ids
from obswire._replay.settings import PartSettings
from obswire._tree.arrays import as_array, count_rows, is_masked
from obswire._tree.dtypes import common_dtype, fits, is_exact, list_as_array
from obswire._tree.narrow_floats import widen
from obswire._tree.tree import KeyPath, format_path

_INT64 = np.dtype(np.int64)


@dataclass(frozen=True)
class Field:
    """One column of the steps. If it is pinned, the user has chosen its dtype."""

    path: KeyPath
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    is_pinned: bool = False
    is_key: bool = False

    @classmethod
    def of(
        cls, path: KeyPath, shape: tuple[int, ...], dtype: np.dtype[Any], settings: PartSettings
    ) -> "Field":
        if settings.dtype is None:
            return cls(path, shape, dtype, False, settings.is_key)
        return cls(path, shape, settings.dtype, True, settings.is_key)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    @property
    def name(self) -> str:
        return format_path(self.path, "step")


def plain_array(leaf: Any, is_key: bool = False) -> NDArray[Any] | None:
    """`leaf` as an array, unless the array's bytes would not be all there is to it.

    In a key of `order`, whole floats are ints.
    """
    if (array := ids.encode(leaf)) is not None:
        return array
    array = as_array(leaf)
    if is_key and widen(array.dtype).kind == "f" and fits(array, _INT64):
        array = array.astype(_INT64)
    return None if array.dtype.hasobject or is_masked(leaf) else array


def promoted(field: Field, dtype: np.dtype[Any]) -> np.dtype[Any] | None:
    """The dtype that holds the values of `field` and those of `dtype`, or None if there is none."""
    if dtype == field.dtype:
        return dtype
    common = common_dtype(field.dtype, dtype)
    if all(each.kind in "iu" or each == ids.INT128 for each in (field.dtype, dtype)):
        # numpy's common dtype of int64 and uint64 is a float, which is no id.
        return ids.INT128 if common is None or (field.is_key and common.kind == "f") else common
    return common


def widened(field: Field, rows: NDArray[Any], where: str) -> Field:
    """`field` with a dtype that holds `rows` as well. Errors call them `where`."""
    if rows.shape[1:] != field.shape:
        raise ShapeError(
            f"{where} has shape {rows.shape[1:]} for a step, but earlier steps have {field.shape}: "
            "give every step the same shapes"
        )
    if field.is_pinned:
        if not fits(rows, field.dtype):
            raise cannot_hold(field, rows.dtype, where)
        return field
    dtype = promoted(field, rows.dtype)
    if dtype is None:
        raise ShapeError(
            f"{where} has dtype {rows.dtype}, but earlier steps have {field.dtype}, and no dtype "
            "holds both: give every step the same kind of data"
        )
    return field if dtype == field.dtype else replace(field, dtype=dtype)


def cannot_hold(field: Field, dtype: np.dtype[Any], where: str) -> ShapeError:
    return ShapeError(
        f"{where} has a value of dtype {dtype} that {field.dtype} cannot hold, and "
        "dtypes= pins it to that: convert the value, or pin a wider dtype"
    )


def check_exact(rows: NDArray[Any], field: Field, stored: np.dtype[Any], whose: str) -> None:
    """Raise unless `rows` keep their values when the column of `field` is stored as `stored`."""
    if not is_exact(rows.astype(field.dtype, copy=False) if field.is_pinned else rows, stored):
        raise ShapeError(
            f"{field.name} must be stored as {stored} to hold every step, which would change a "
            f"value of dtype {rows.dtype} in {whose}: give it one dtype"
        )


def convert(
    field: Field, stored: np.dtype[Any], most_rows: int, leaf: Any, batched: bool
) -> NDArray[Any] | None:
    """`leaf` as a contiguous array of `stored`.

    The result is None if `field` cannot hold it, or if it has too many rows to convert at once.
    """
    if batched and (count_rows(leaf) or 0) > most_rows:
        return None
    if isinstance(leaf, str) and len(leaf) > stored.itemsize:
        return None
    array = plain_array(leaf, field.is_key)
    if array is None or array.shape[batched:] != field.shape:
        return None
    if field.is_pinned:
        if not fits(array, field.dtype):
            return None
        array = array.astype(field.dtype, copy=False)
    elif (common := promoted(field, array.dtype)) is None or common != field.dtype:
        return None
    return ids.cast(array, stored) if is_exact(array, stored) else None


def fill_array(field: Field, fill: Any) -> NDArray[Any]:
    """`fill` as a leaf of `field`. It has the dtype of `field` if that can hold it."""
    where = f"the fill for {field.name}"
    array = plain_array(list_as_array(fill, where) if isinstance(fill, list | tuple) else fill)
    if array is None:
        raise TypeError(f"{where} is {fill!r}: give a number, a string or an array")
    if fits(array, field.dtype):
        array = array.astype(field.dtype)
    try:
        return np.broadcast_to(array, field.shape)
    except ValueError:
        raise ShapeError(
            f"{where} has shape {array.shape}, but steps have {field.shape}: give that, or a number"
        ) from None


def fill_bytes(field: Field, stored: np.dtype[Any], fill: Any) -> bytes:
    """What a column stores for None. Without a `fill`, flags say that these are no data."""
    if fill is None:
        return bytes(prod(field.shape) * stored.itemsize)
    return ids.cast(fill_array(field, fill), stored).tobytes()
