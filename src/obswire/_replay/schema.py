"""What a replay buffer's steps must have in common, and what to say when one differs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from obswire._errors import ShapeError
from obswire._replay.native import Nest
from obswire._values.arrays import as_array, describe
from obswire._values.tree import KeyPath, format_path, key_difference

_NUMBERS = "biufc"


@dataclass(frozen=True)
class Field:
    """One leaf of a step."""

    path: KeyPath
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize


def read_rows(nest: Nest, value: Any, name: str, *, batched: bool) -> dict[KeyPath, NDArray[Any]]:
    """The leaves of `value` as arrays with a row for each step. Errors call the value `name`."""
    rows = {}
    for path, leaf in _walk(nest, value, name, ()):
        array = _plain_array(leaf)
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
    if not rows:
        raise ShapeError(f"{name} holds no arrays or numbers, so there is nothing to store")
    first, *others = rows
    for path in others:
        if len(rows[path]) != len(rows[first]):
            raise ShapeError(
                f"{format_path(path, name)} has {len(rows[path])} rows, but "
                f"{format_path(first, name)} has {len(rows[first])}: give each a row for every step"
            )
    return rows


def fields_of(rows: Mapping[KeyPath, NDArray[Any]]) -> list[Field]:
    return [Field(path, array.shape[1:], array.dtype) for path, array in rows.items()]


def widened(field: Field, rows: NDArray[Any], name: str) -> Field:
    """`field` with a dtype that holds `rows` as well."""
    where = format_path(field.path, name)
    if rows.shape[1:] != field.shape:
        raise ShapeError(
            f"{where} has shape {rows.shape[1:]} for a step, but earlier steps have {field.shape}: "
            "give every step the same shapes"
        )
    dtype = common_dtype(field.dtype, rows.dtype)
    if dtype is None:
        raise ShapeError(
            f"{where} has dtype {rows.dtype}, but earlier steps have {field.dtype}, and no dtype "
            "holds both: give every step the same kind of data"
        )
    return replace(field, dtype=dtype)


def common_dtype(one: np.dtype[Any], other: np.dtype[Any]) -> np.dtype[Any] | None:
    """Numpy's promotion, except that numbers, text and dates never turn into each other."""
    if one == other:
        return one
    both_numbers = one.kind in _NUMBERS and other.kind in _NUMBERS
    if both_numbers or (one.kind == other.kind and one.kind != "V"):
        try:
            return np.promote_types(one, other)
        except TypeError:  # such as months with seconds
            pass
    return None


def may_lose(dtype: np.dtype[Any], wider: np.dtype[Any]) -> bool:
    """Whether promotion can change a value: a large integer rounds, a distant date overflows."""
    is_long = dtype.kind in "iu" and dtype.itemsize == 8
    return (is_long and wider.kind in "fc") or (dtype.kind in "mM" and dtype != wider)


def is_exact(array: NDArray[Any], wider: np.dtype[Any]) -> bool:
    """Whether every value of `array` survives promotion to `wider`."""
    if not may_lose(array.dtype, wider):
        return True
    with np.errstate(invalid="ignore"):
        return array.astype(wider).real.astype(array.dtype).tobytes() == array.tobytes()


def convert(leaf: Any, dtype: np.dtype[Any], stored: np.dtype[Any]) -> NDArray[Any] | None:
    """`leaf` as a contiguous array of `stored`, or None if a column of `dtype` cannot hold it."""
    array = _plain_array(leaf)
    if array is None:
        return None
    common = common_dtype(dtype, array.dtype)
    if common is None or common != dtype or not is_exact(array, stored):
        return None
    return np.asarray(array, stored, order="C")


def links_of(next_of: Mapping[Any, Any] | None) -> dict[Any, Any]:
    """`next_of`, with each chain such as `{"c": "b", "b": "a"}` followed to its end."""
    if not isinstance(next_of, Mapping | None):
        raise TypeError(
            f'next_of is {describe(next_of)}: give a dict such as {{"next_obs": "obs"}}'
        )
    links = dict(next_of or {})
    for key in links:
        chain = [key]
        while links[key] in links:
            if links[key] in chain:
                raise ValueError(
                    f"next_of={next_of!r} makes {links[key]!r} follow itself: "
                    'map each later key to an earlier one, as in {"next_obs": "obs"}'
                )
            chain.append(links[key])
            links[key] = links[links[key]]
    return links


def linked_fields(fields: Sequence[Field], links: Mapping[Any, Any]) -> list[list[int]]:
    """The indices of the fields that `links` joins, in groups that hold the same observations."""
    groups: dict[int, list[int]] = {}
    for later_key, earlier_key in links.items():
        later, earlier = _under(fields, later_key), _under(fields, earlier_key)
        shapes = [{path: fields[i].shape for path, i in side.items()} for side in (later, earlier)]
        if shapes[0] != shapes[1]:
            raise ShapeError(
                f"next_of joins {_shapes(later_key, shapes[0])} to "
                f"{_shapes(earlier_key, shapes[1])}: give both the same keys and shapes"
            )
        for path, index in earlier.items():
            groups.setdefault(index, [index]).append(later[path])
    members = [index for group in groups.values() for index in group]
    if len(members) != len(set(members)):
        raise ShapeError(f"the keys of next_of={links!r} overlap: name each part of a step once")
    return [sorted(group) for group in groups.values()]


def _under(fields: Sequence[Field], key: Any) -> dict[KeyPath, int]:
    """The indices of the fields below `key`, which may be a path, by their paths from there."""
    for prefix in [(key,), key] if isinstance(key, tuple) else [(key,)]:
        depth = len(prefix)
        if found := {f.path[depth:]: i for i, f in enumerate(fields) if f.path[:depth] == prefix}:
            return found
    keys = list(dict.fromkeys(field.path[0] for field in fields if field.path))
    raise ShapeError(f"next_of names {key!r}, but a step has data under {keys}: name one of those")


def _shapes(key: Any, shapes: Mapping[KeyPath, tuple[int, ...]]) -> str:
    return ", ".join(f"{format_path(p, repr(key))} of shape {shape}" for p, shape in shapes.items())


def _plain_array(leaf: Any) -> NDArray[Any] | None:
    """`leaf` as an array, unless the array's bytes would not be all there is to it."""
    array = as_array(leaf)
    return None if array.dtype.hasobject or isinstance(leaf, np.ma.MaskedArray) else array


def _walk(nest: Nest, value: Any, name: str, path: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
    if not nest.matches(value):
        raise ShapeError(f"{format_path(path, name)} {_difference(nest, value)}")
    if nest.kind is None:
        yield path, value
    for key, part in zip(nest.keys, nest.parts, strict=True):
        yield from _walk(part, nest.child(value, key), name, (*path, key))


def _difference(nest: Nest, value: Any) -> str:
    if nest.kind is None:
        expected = "an array or a number"
    elif nest.kind is type(None):
        expected = "None"
    elif issubclass(nest.kind, Mapping) and isinstance(value, Mapping):
        return f"{key_difference(value, nest.keys)}: give every step the keys of the first"
    else:
        expected = f"a {nest.kind.__name__} of length {len(nest.keys)}"
    return f"is {describe(value)}, but earlier steps have {expected}: nest every step in one way"
