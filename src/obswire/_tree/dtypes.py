"""The one dtype rule, which joining and storing share.

Dtypes promote as in numpy, with two limits. Numbers, text, bytes and times never turn into each
other. And promotion never changes a value: what it would round or overflow is refused. Where the
user has chosen the dtype, floats may be rounded to it, and nothing else may change. A narrow
float, such as bfloat16, promotes with any other dtype as float32 does.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from obswire._errors import ShapeError
from obswire._tree.arrays import as_array
from obswire._tree.narrow_floats import is_narrow, widen

NUMBERS = "biufc"
"""The kinds of dtype that are numbers."""
_TEXT = "UT"


def common_dtype(one: np.dtype[Any], other: np.dtype[Any]) -> np.dtype[Any] | None:
    """The dtype for values of both, or None if there is none. `is_exact` checks the values."""
    if one == other:
        return one
    one, other = widen(one), widen(other)
    if "O" not in (one.kind, other.kind) and not _are_related(one, other):
        return None
    try:
        return np.promote_types(one, other)
    except (TypeError, OverflowError):  # Months have no common unit with seconds, for example.
        return None


def _are_related(one: np.dtype[Any], other: np.dtype[Any]) -> bool:
    if one.names is not None:
        return one.names == other.names and all(
            _are_related(one[name].base, other[name].base) for name in one.names
        )
    kinds = {one.kind, other.kind}
    return len(kinds) == 1 or kinds <= set(NUMBERS) or kinds <= set(_TEXT)


def may_lose(dtype: np.dtype[Any], wider: np.dtype[Any]) -> bool:
    """Whether promotion can change a value: a large integer rounds, a distant date overflows."""
    if dtype.names is not None and wider.names is not None:
        return any(may_lose(dtype[name].base, wider[name].base) for name in dtype.names)
    is_long = dtype.kind in "iu" and dtype.itemsize == 8
    return (is_long and wider.kind in "fc") or (dtype.kind in "mM" and dtype != wider)


def is_exact(array: NDArray[Any], wider: np.dtype[Any]) -> bool:
    """Whether every value of `array` survives promotion to `wider`."""
    return not may_lose(array.dtype, wider) or fits(array, wider)


def fits(array: NDArray[Any], dtype: np.dtype[Any]) -> bool:
    """Whether `dtype` holds the values of `array`, with no change but the rounding of floats."""
    source = array.dtype
    if source == dtype:
        return True
    if is_narrow(source):
        return fits(array.astype(widen(source)), dtype)
    if is_narrow(dtype):
        return fits(array, widen(dtype)) and _survives_narrowing(array, dtype)
    if dtype.kind == "O":
        # As objects, the times that `datetime` cannot hold would become plain integers.
        return source.kind not in "mM" or not any(
            isinstance(time, int) for time in array.astype(object).flat
        )
    if not _are_related(source, dtype) or (source.kind == "c" and dtype.kind != "c"):
        return False
    if source.names is not None:
        return all(fits(array[name], dtype[name].base) for name in source.names)
    if np.can_cast(source, dtype) and not may_lose(source, dtype):
        return True
    if source.kind in "iu" and dtype.kind in "iu":
        return _is_in_range(array, dtype)
    if source.kind == dtype.kind == "f" and _is_in_range(array, dtype):
        return True
    try:
        with np.errstate(all="ignore"):
            return _survives_cast(array, dtype)
    except OverflowError:  # of a time, since numpy 2.5
        return False


def _survives_narrowing(array: NDArray[Any], dtype: np.dtype[Any]) -> bool:
    with np.errstate(all="ignore"):
        cast = array.astype(dtype).astype(widen(dtype))
    if array.dtype.kind in "fc":
        return bool((np.isfinite(cast) == np.isfinite(array)).all())
    return np.array_equal(cast, array)


def _survives_cast(array: NDArray[Any], dtype: np.dtype[Any]) -> bool:
    source, cast = array.dtype, array.astype(dtype)
    if source.kind in "fc" and dtype.kind in "fc":
        return bool((np.isfinite(cast) == np.isfinite(array)).all())
    # What a cast makes of a float beyond an integer's range depends on the processor.
    if source.kind == "f" and dtype.kind in "iu" and not _is_in_range(array, dtype):
        return False
    if source.kind in "iu" and dtype.kind in "fc":
        cast = cast.real
        if not _is_in_range(cast, source):
            return False
    return np.array_equal(cast.astype(source), array, equal_nan=source.kind in "mM")


def _is_in_range(array: NDArray[Any], dtype: np.dtype[Any]) -> bool:
    limits: Any = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
    lowest, highest = int(limits.min), int(limits.max)
    # Python compares an int with a float exactly, and numpy does not.
    least, most = array.min(initial=0).item(), array.max(initial=0).item()
    return bool(lowest <= least and most <= highest)


def list_as_array(entries: Sequence[Any], name: str) -> NDArray[Any]:
    """`np.array(entries)`, except that it neither rounds `[2**53 + 1, 0.5]` nor spells it as text.

    Raises:
        ShapeError: The entries differ in shape, or no dtype holds them all. It calls them `name`.
    """
    kinds = set(map(type, entries))
    if kinds <= {bool, float}:
        return np.array(entries)
    if kinds == {int} and (array := np.array(entries)).dtype.kind == "i":
        return array
    rows = [list_as_array(e, name) if isinstance(e, list | tuple) else as_array(e) for e in entries]
    if len({row.shape for row in rows}) > 1:
        raise ShapeError(f"{name} is a list of uneven entries: give them all one shape")
    if _need_uint64(rows):
        return np.stack([row.astype(np.uint64) for row in rows])
    dtype: np.dtype[Any] | None = rows[0].dtype
    for row in rows:
        dtype = None if dtype is None else common_dtype(dtype, row.dtype)
    if dtype is None or not all(is_exact(row, dtype) for row in rows):
        raise ShapeError(f"{name} is a list whose entries no one dtype holds: convert some of them")
    return np.stack([row.astype(dtype, copy=False) for row in rows])


def _need_uint64(rows: Sequence[NDArray[Any]]) -> bool:
    """Whether `rows` are ints that only uint64 holds, such as random ids. numpy makes floats."""
    if not all(row.dtype.kind in "iu" and row.size for row in rows):
        return False
    return max(int(row.max()) for row in rows) >= 2**63 and all(row.min() >= 0 for row in rows)
