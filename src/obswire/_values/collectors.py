"""The leaves of `stack` and `concat`: a collector takes one leaf of every item, and joins them."""

from abc import ABC, abstractmethod
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from obswire._errors import ShapeError
from obswire._values.arrays import (
    as_array,
    as_tensor,
    describe,
    has_rows,
    is_array,
    is_tensor,
    private_copy,
    shares_with_numpy,
)
from obswire._values.tree import KeyPath, children, format_path, map_leaves

_NUMBERS = "biufc"
_TEXT = "SUT"
# Immutable, so that they need no copy.
_SCALARS = (int, float, complex, str, np.number, np.bool_)


class Collector(ABC):
    """Takes the part of each item that lies at `path`."""

    def __init__(self, path: KeyPath) -> None:
        self.path = path

    @abstractmethod
    def add(self, part: Any) -> None:
        """Take the next item's part, or raise `ShapeError`."""

    @abstractmethod
    def taken(self, index: int) -> Any:
        """The part of an earlier item. It may share memory with the item or the result."""

    @abstractmethod
    def result(self) -> Any:
        """All the parts, joined."""

    def error(self, problem: str) -> ShapeError:
        return ShapeError(f"{format_path(self.path)} {problem}")


class Nothing(Collector):
    """A leaf that is None in every item, and in the result."""

    def add(self, part: Any) -> None:
        if part is not None:
            raise self.error(f"is {describe(part)}, where None is expected: make the items agree")

    def taken(self, index: int) -> None:
        return None

    def result(self) -> None:
        return None


class Lists(Collector):
    """Plain lists with one entry per step, joined into one list."""

    def __init__(self, path: KeyPath) -> None:
        super().__init__(path)
        self._parts: list[list[Any]] = []

    def add(self, part: Any) -> None:
        if not isinstance(part, list):
            raise self.error(f"is {describe(part)}, but a list in item 0: make the items agree")
        self._parts.append(map_leaves(private_copy, part))

    def taken(self, index: int) -> list[Any]:
        return self._parts[index]

    def result(self) -> list[Any]:
        return list(chain.from_iterable(self._parts))


class _Arrays(Collector):
    """Leaves that become one array, whose rows have the shape `_row_shape`."""

    _row_shape: tuple[int, ...]
    _model: str
    """What set that shape, for errors."""
    _dtype: np.dtype[Any]

    def __init__(self, path: KeyPath, *, stacking: bool) -> None:
        super().__init__(path)
        self._stacking = stacking
        self._row_axis = 0 if stacking else 1

    def _is_usual(self, leaf: Any) -> bool:
        """Whether `leaf` is a plain array that needs no check and no conversion."""
        return (
            type(leaf) is np.ndarray
            and leaf.dtype == self._dtype
            and leaf.ndim > 0
            and leaf.shape[self._row_axis :] == self._row_shape
            and not self._dtype.hasobject
        )

    def _shape_of_rows(self, leaf: Any) -> tuple[int, ...]:
        if self._stacking:
            return tuple(leaf.shape) if is_array(leaf) else ()
        if not has_rows(leaf):
            raise self.error(
                f"is {describe(leaf)}, but concat joins arrays along their first axis: "
                "give it such an axis, or use stack for single steps"
            )
        return tuple(leaf.shape[1:])

    def _check_shape(self, leaf: Any) -> None:
        if children(leaf) is not None or self._shape_of_rows(leaf) != self._row_shape:
            rule = "stack needs equal shapes" if self._stacking else "only the first axis may vary"
            raise self.error(f"is {describe(leaf)}, but {self._model}: {rule}")


class Gathered(_Arrays):
    """Keeps its leaves until the end, when their number and their common dtype are known."""

    def __init__(self, path: KeyPath, first: Any, *, stacking: bool, borrow: bool) -> None:
        """With `borrow`, arrays stay valid and unchanged until the end, and are not copied."""
        super().__init__(path, stacking=stacking)
        self._borrow = borrow
        self._parts: list[Any] = []
        self._row_shape = self._shape_of_rows(first)
        self._model = f"item 0 has {describe(first)}"
        self._dtype = _dtype(first)
        self._is_uniform = self._dtype.isnative
        self._device = None
        self._scalar_type = type(first) if isinstance(first, _SCALARS) else None

    def add(self, part: Any) -> None:
        if type(part) is self._scalar_type:
            self._parts.append(part)
        elif self._is_usual(part):
            self._parts.append(part if self._borrow else part.copy())
        else:
            self._check_shape(part)
            self._promote(_dtype(part))
            self._is_uniform = False
            if self._device is None and is_tensor(part):
                self._device = part.device
            can_borrow = self._borrow and is_tensor(part)
            self._parts.append(part.detach() if can_borrow else private_copy(part))

    def _promote(self, dtype: np.dtype[Any]) -> None:
        kinds = {dtype.kind, self._dtype.kind}
        try:
            promoted = np.promote_types(dtype, self._dtype)
        except TypeError:
            promoted = None
        # numpy would spell the numbers out as text.
        if promoted is None or (promoted.kind in _TEXT and kinds.intersection(_NUMBERS)):
            raise self.error(
                f"has dtype {dtype}, but earlier items have {self._dtype}, and no dtype holds "
                "both: convert one of them"
            )
        self._dtype = promoted

    def taken(self, index: int) -> Any:
        return self._parts[index]

    def result(self) -> Any:
        parts = self._parts
        if self._device is not None and self._dtype.kind in _NUMBERS:
            import torch

            tensors = [as_tensor(part).to(self._device) for part in parts]
            return torch.stack(tensors) if self._stacking else torch.cat(tensors)
        if self._stacking and self._is_uniform:
            return np.array(parts)  # Several times as fast as np.stack on small leaves.
        arrays = [as_array(part) for part in parts]
        return np.stack(arrays) if self._stacking else np.concatenate(arrays)


class Written(_Arrays):
    """Copies each leaf straight to its rows in a leaf of `out`."""

    def __init__(self, path: KeyPath, target: Any, *, stacking: bool) -> None:
        super().__init__(path, stacking=stacking)
        name = format_path(path, "out")
        if not has_rows(target):
            raise TypeError(f"{name} is {describe(target)}: give an array or tensor with rows")
        if isinstance(target, np.ndarray) and not target.flags.writeable:
            raise ValueError(f"{name} is read-only: give a writable array")
        self._target = target
        self._torch_only = is_tensor(target) and not shares_with_numpy(target)
        self._memory = target.detach() if self._torch_only else as_array(target)
        self._row_shape = tuple(target.shape[1:])
        self._model = f"the rows of {name} have shape {self._row_shape}"
        self._dtype = _dtype(target)
        self._takes_anything = stacking and self._dtype.kind == "O" and not self._row_shape
        takes_scalars = stacking and not self._row_shape
        self._scalar_types = _scalar_types(self._dtype) if takes_scalars else ()
        self._starts = [0]

    def add(self, part: Any) -> None:
        if self._takes_anything:
            part = map_leaves(private_copy, part)
        elif self._torch_only or not (type(part) in self._scalar_types or self._is_usual(part)):
            part = self._converted(part)
        start = self._starts[-1]
        stop = start + (1 if self._stacking else len(part))
        if stop > len(self._memory):
            raise self.error(
                f"makes {stop} rows, but {format_path(self.path, 'out')} has "
                f"{len(self._memory)}: take fewer items, as with islice, or enlarge `out`"
            )
        self._memory[start if self._stacking else slice(start, stop)] = part
        self._starts.append(stop)

    def _converted(self, part: Any) -> Any:
        if not self._stacking and isinstance(part, list):
            part = self._list_as_array(part)
        self._check_shape(part)
        if _dtype(part) != self._dtype and not _fits(as_array(part), self._dtype):
            raise self.error(
                f"has {_dtype(part)} values that {format_path(self.path, 'out')}, of dtype "
                f"{self._dtype}, cannot hold: give it a wider dtype"
            )
        source = as_tensor(part).detach() if self._torch_only else as_array(part)
        return private_copy(source) if self._dtype.hasobject else source

    def _list_as_array(self, part: list[Any]) -> NDArray[Any]:
        if not part:
            return np.empty((0, *self._row_shape), self._dtype)
        try:
            return np.array(part, object if self._dtype.kind == "O" else None)
        except ValueError:
            raise self.error(f"is a list of uneven entries, but {self._model}") from None

    def taken(self, index: int) -> Any:
        start, stop = self._starts[index : index + 2]
        return self._target[start] if self._stacking else self._target[start:stop]

    def result(self) -> Any:
        rows = self._starts[-1]
        return self._target if rows == len(self._target) else self._target[:rows]


def _dtype(leaf: Any) -> np.dtype[Any]:
    return as_array(leaf.new_empty(0) if is_tensor(leaf) else leaf).dtype


def _scalar_types(dtype: np.dtype[Any]) -> tuple[type, ...]:
    """The scalars that numpy stores in `dtype` as `_fits` would have it, or refuses itself."""
    if dtype.kind not in _NUMBERS:
        return ()
    if dtype.kind == "f":
        return dtype.type, bool, float
    return (dtype.type, bool, int) if dtype == np.int64 else (dtype.type, bool)


def _fits(values: NDArray[Any], dtype: np.dtype[Any]) -> bool:
    """Whether `dtype` holds `values`, with no loss other than the rounding of floats."""
    kind = values.dtype.kind
    if dtype.kind in _TEXT:
        return kind in _TEXT and bool((values.astype(dtype).astype(values.dtype) == values).all())
    if np.can_cast(values.dtype, dtype, "same_kind" if dtype.kind in "fc" else "safe"):
        return True
    if kind in "iu" and dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return limits.min <= int(values.min(initial=0)) and int(values.max(initial=0)) <= limits.max
    return False
