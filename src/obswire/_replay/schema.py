"""What a replay buffer's steps must have in common, and what to say when one differs."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from obswire._errors import ShapeError
from obswire._replay.native import Nest
from obswire._values.arrays import as_array, describe, is_masked
from obswire._values.dtypes import common_dtype, fits, is_exact
from obswire._values.tree import KeyPath, format_path, node_class

Rows = dict[KeyPath, NDArray[Any]]
"""The leaves of a value, each as an array with a row for every step."""


@dataclass(frozen=True)
class Field:
    """One leaf of a step. If it is pinned, the user has chosen its dtype."""

    path: KeyPath
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    is_pinned: bool = False

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    @property
    def name(self) -> str:
        return format_path(self.path, "step")


def read_rows(nest: Nest, value: Any, name: str, *, batched: bool) -> Rows:
    """The leaves of `value`, apart from those that are None. Errors call the value `name`."""
    rows = {}
    for path, leaf in _walk(nest, value, name, ()):
        array = _plain_array(leaf)
        if array is None and isinstance(leaf, int):
            raise TypeError(f"{format_path(path, name)} needs over 64 bits: give it as a string")
        if array is None:
            raise TypeError(
                f"{format_path(path, name)} is {describe(leaf)} that is not plain data of a fixed "
                "size, so it cannot be kept within a budget: leave it out, or make it numbers"
            )
        if batched and array.ndim == 0:
            raise ShapeError(
                f"{format_path(path, name)} is {describe(leaf)}, but extend needs an array with a "
                "row for each step: use append for one step, and np.asarray for a list of numbers"
            )
        rows[path] = array if batched else array[np.newaxis]
    if not rows and (batched or value is None or nest.size == 0):
        raise ShapeError(f"{name} holds no arrays or numbers, so there is nothing to store")
    first = next(iter(rows), ())
    for path in rows:
        if len(rows[path]) != len(rows[first]):
            raise ShapeError(
                f"{format_path(path, name)} has {len(rows[path])} rows, but "
                f"{format_path(first, name)} has {len(rows[first])}: give each a row for every step"
            )
    return rows


def widened(field: Field, rows: NDArray[Any], name: str) -> Field:
    """`field` with a dtype that holds `rows` as well."""
    where = format_path(field.path, name)
    if rows.shape[1:] != field.shape:
        raise ShapeError(
            f"{where} has shape {rows.shape[1:]} for a step, but earlier steps have {field.shape}: "
            "give every step the same shapes"
        )
    if field.is_pinned:
        if not fits(rows, field.dtype):
            raise ShapeError(
                f"{where} has a value of dtype {rows.dtype} that {field.dtype} cannot hold, and "
                "dtypes= pins it to that: convert the value, or pin a wider dtype"
            )
        return field
    dtype = common_dtype(field.dtype, rows.dtype)
    if dtype is None:
        raise ShapeError(
            f"{where} has dtype {rows.dtype}, but earlier steps have {field.dtype}, and no dtype "
            "holds both: give every step the same kind of data"
        )
    return field if dtype == field.dtype else replace(field, dtype=dtype)


def check_exact(rows: NDArray[Any], field: Field, stored: np.dtype[Any], whose: str) -> None:
    """Raise unless `rows` keep their values when the column of `field` is stored as `stored`."""
    if not is_exact(rows.astype(field.dtype, copy=False) if field.is_pinned else rows, stored):
        raise ShapeError(
            f"{field.name} must be stored as {stored} to hold every step, which would change a "
            f"value of dtype {rows.dtype} in {whose}: give it one dtype"
        )


def convert(field: Field, stored: np.dtype[Any], leaf: Any) -> NDArray[Any] | None:
    """`leaf` as a contiguous array of `stored`, or None if `field` cannot hold it."""
    array = _plain_array(leaf)
    if array is None:
        return None
    if field.is_pinned:
        if not fits(array, field.dtype):
            return None
        array = array.astype(field.dtype, copy=False)
    elif (common := common_dtype(field.dtype, array.dtype)) is None or common != field.dtype:
        return None
    return np.asarray(array, stored, order="C") if is_exact(array, stored) else None


def ends(nest: Nest, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Nest]]:
    """Each leaf and each gap with its path, depth first."""
    if nest.node is None:
        yield path, nest
    for key, part in zip(nest.keys, nest.parts, strict=True):
        yield from ends(part, (*path, key))


def leaf_paths(nest: Nest) -> list[KeyPath]:
    return [path for path, end in ends(nest) if not end.is_gap]


def columns_under(nest: Nest, key: Any, option: str) -> dict[KeyPath, int | None]:
    """The index of each leaf below `key`, by its path from there. A gap has None.

    `key` is a key, a field's name or a position, or a tuple of those that leads further down.
    `option` is what errors blame.
    """
    for names in [(key,), key] if isinstance(key, tuple) else [(key,)]:
        part, first = nest, 0
        for name in names:
            if part.is_gap:
                break
            if part.node is None or (index := part.node.index(name)) is None:
                part = Nest({})
                break
            first += sum(earlier.size for earlier in part.parts[:index])
            part = part.parts[index]
        indices = iter(range(first, nest.size))
        if found := {path: None if end.is_gap else next(indices) for path, end in ends(part)}:
            return found
    known = [] if nest.node is None else list(nest.node.names)
    raise ShapeError(
        f"{option} names {key!r}, but a step has data under {known}: name one of those"
    )


def by_column(nest: Nest, settings: Mapping[Any, Any], option: str) -> dict[int, Any]:
    """The setting of each leaf that is below a key of `settings`. The nearest key decides."""
    found = [(columns_under(nest, key, option), setting) for key, setting in settings.items()]
    found.sort(key=lambda pair: -len(pair[0]))
    return {i: setting for columns, setting in found for i in columns.values() if i is not None}


def _plain_array(leaf: Any) -> NDArray[Any] | None:
    """`leaf` as an array, unless the array's bytes would not be all there is to it."""
    array = as_array(leaf)
    return None if array.dtype.hasobject or is_masked(leaf) else array


def _walk(nest: Nest, value: Any, name: str, path: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
    if value is None:
        return
    if nest.node is None:
        if node_class(value.__class__) is not None:
            raise ShapeError(
                f"{format_path(path, name)} is {describe(value)}, but earlier steps have an array "
                "or a number: nest every step in one way"
            )
        yield path, value
        return
    children = nest.node.parts(value)
    if children is None:
        difference = nest.node.difference(value, "the first step")
        raise ShapeError(f"{format_path(path, name)} {difference}: nest every step in one way")
    for key, part, child in zip(nest.keys, nest.parts, children, strict=True):
        yield from _walk(part, child, name, (*path, key))
