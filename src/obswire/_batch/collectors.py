"""What a column of `stack` or `concat` falls back to: a collector takes one leaf of every item."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from obswire._errors import ShapeError
from obswire._tree.arrays import (
    as_array,
    as_tensor,
    describe,
    dtype_of,
    is_jagged,
    is_masked,
    is_tensor,
    object_array,
    private_copy,
    unwrap,
)
from obswire._tree.dtypes import NUMBERS, common_dtype, is_exact, may_lose
from obswire._tree.narrow_floats import is_narrow, widen
from obswire._tree.tree import KeyPath, children, format_path

_SCALARS = (int, float, str, np.number, np.bool_)


@dataclass(frozen=True)
class JoinOptions:
    """How the items are joined."""

    is_concat: bool
    axis: int
    """Where `stack` puts its new axis, or the one along which `concat` joins."""
    borrow: bool = False
    """Whether the items stay valid and unchanged until the end, so that they need no copy."""

    @property
    def verb(self) -> str:
        return "concatenated" if self.is_concat else "stacked"


class Joiner(Protocol):
    """A compiled column that a collector hands parts to."""

    def add(self, part: Any, /) -> None: ...

    def taken(self, item: int, /) -> Any: ...

    def result(self) -> Any: ...


class Collector(ABC):
    """Takes the part of each item that lies at `path`."""

    def __init__(self, path: KeyPath, options: JoinOptions) -> None:
        self.path = path
        self.options = options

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

    def axis_for(self, ndim: int) -> int:
        """The axis along which rows with `ndim` axes follow each other. Scalars stack along 0."""
        axis, is_concat = self.options.axis, self.options.is_concat
        if (ndim or is_concat) and not -ndim - 1 <= axis <= ndim:
            raise self.error(
                f"is {ndim + is_concat}-d, so it cannot be {self.options.verb} along axis {axis}: "
                f"choose an axis from {-ndim - 1} to {ndim}"
            )
        return axis % (ndim + 1)

    def row_shape(self, leaf: Any) -> tuple[int, ...]:
        """The shape that `leaf` must have in common with the other parts."""
        if is_jagged(leaf):
            raise self.error(
                f"is {describe(leaf)}, which only concat joins, only with others like it, along "
                "axis 0 and not into `out`: pad it, as with to_padded_tensor"
            )
        shape = tuple(leaf.shape) if isinstance(leaf, np.ndarray) or is_tensor(leaf) else ()
        if is_tensor(leaf) and dtype_of(leaf).hasobject:
            raise self.error(
                f"has dtype {leaf.dtype}, which no array can hold: convert it, as with dequantize"
            )
        if not self.options.is_concat:
            return shape
        if not shape:
            raise self.error(
                f"is {describe(leaf)}, but concat joins arrays along an axis that they have: "
                "give it one, or use stack for single steps"
            )
        axis = self.axis_for(len(shape) - 1)
        return shape[:axis] + shape[axis + 1 :]

    def is_plain(self, leaf: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> bool:
        """Whether `leaf` is an array that needs no check and no conversion."""
        if type(leaf) is not np.ndarray or leaf.dtype != dtype or dtype.hasobject:
            return False
        if not self.options.is_concat:
            return bool(leaf.shape == shape)
        return self.options.axis == 0 and leaf.ndim > 0 and leaf.shape[1:] == shape

    def check_shape(self, leaf: Any, expected: tuple[int, ...], model: str) -> None:
        """`model` says where the `expected` shape of rows came from."""
        if children(leaf) is not None or self.row_shape(leaf) != expected:
            axis = f"axis {self.options.axis}" if self.options.axis else "the first axis"
            rule = f"only {axis} may vary" if self.options.is_concat else "stack needs equal shapes"
            raise self.error(f"is {describe(leaf)}, but {model}: {rule}")


class Nothing(Collector):
    """A leaf that is None in every item, and in the result."""

    def add(self, part: Any) -> None:
        if part is not None:
            raise self.error(f"is {describe(part)}, where None is expected: make the items agree")

    def taken(self, index: int) -> None:
        return None

    def result(self) -> None:
        return None


class Listed(Collector):
    """A collector that keeps a list with an entry for each item."""

    def __init__(self, path: KeyPath, options: JoinOptions) -> None:
        super().__init__(path, options)
        self._parts: list[Any] = []

    def taken(self, index: int) -> Any:
        return self._parts[index]


class Jagged(Listed):
    """Nested tensors, which are concatenated into one with all their rows."""

    def add(self, part: Any) -> None:
        if not is_jagged(part):
            raise self.error(
                f"is {describe(part)}, but item 0 has a jagged tensor: make all jagged"
            )
        if self._parts and (found := _fixed(part)) != (expected := _fixed(self._parts[0])):
            raise self.error(f"is jagged with {found}, but item 0 has {expected}: make them agree")
        self._parts.append(private_copy(part))

    def result(self) -> Any:
        import torch

        rows = [row for part in self._parts for row in part.unbind()]
        return torch.nested.nested_tensor(rows, layout=self._parts[0].layout)


def _fixed(jagged: Any) -> str:
    """All about a nested tensor that does not vary by row."""
    # Only the jagged layout has a shape, in which the axis that varies is not an `int`.
    shape = jagged.shape[1:] if hasattr(jagged, "offsets") else [None] * (jagged.ndim - 1)
    sizes = ", ".join(str(size) if isinstance(size, int) else "*" for size in shape)
    return f"rows of shape ({sizes}) and dtype {jagged.dtype} on {jagged.device}"


def _is_harmless(scalar: Any) -> bool:
    """Whether `scalar` keeps its value in any dtype that an earlier one of its type promoted to."""
    if isinstance(scalar, int | np.integer):
        return not isinstance(scalar, np.timedelta64) and abs(int(scalar)) <= 2**53
    return not (isinstance(scalar, str) and scalar.endswith("\0"))


def _widened(leaf: Any) -> Any:
    is_numpy = isinstance(leaf, np.ndarray | np.generic)
    return leaf.astype(widen(leaf.dtype), copy=False) if is_numpy else leaf


def join_atoms(parts: list[Any]) -> Any:
    """The array for texts, or for leaves of one registered kind. numpy would drop a final zero."""
    is_text = type(parts[0]) is str and not any(part.endswith("\0") for part in parts)
    return np.array(parts) if is_text else object_array(parts)


class Gathered(Listed):
    """Any leaves that become one array. They are kept until their common dtype is known."""

    def __init__(self, path: KeyPath, options: JoinOptions, first: Any) -> None:
        super().__init__(path, options)
        first = unwrap(first)
        self._shape = self.row_shape(first)
        self._axis = self.axis_for(len(self._shape))
        self._model = f"item 0 has {describe(first)}"
        self._dtype = dtype_of(first)
        self._scalar_types: set[type] = set()
        """The types of the scalars so far, of which more need no check."""
        self._mixes_narrow = False

    def add(self, part: Any) -> None:
        kind = type(part)
        if kind in self._scalar_types and _is_harmless(part):
            self._parts.append(part)
            return
        if self.is_plain(part, self._shape, self._dtype):
            self._parts.append(part if self.options.borrow else part.copy())
            return
        part = unwrap(part)
        self.check_shape(part, self._shape, self._model)
        if (dtype := dtype_of(part)) != self._dtype:
            self._promote(part, dtype)
        if not self.options.borrow or dtype.hasobject:
            part = private_copy(part)
        if isinstance(part, _SCALARS) and _is_harmless(part):
            self._scalar_types.add(kind)
        self._parts.append(part.detach() if is_tensor(part) else part)

    def _promote(self, part: Any, dtype: np.dtype[Any]) -> None:
        common = common_dtype(self._dtype, dtype)
        conflict = f"has dtype {dtype}, but earlier items have {self._dtype}"
        if common is None:
            raise self.error(f"{conflict}, and no dtype holds both: convert one of them")
        changing = [part] if common == self._dtype else [*self._parts, part]
        for leaf in changing:
            if may_lose(dtype_of(leaf), common) and not is_exact(as_array(leaf), common):
                raise self.error(
                    f"{conflict}, and {common} would change some {dtype_of(leaf)} values: "
                    "convert one of them"
                )
        self._mixes_narrow |= is_narrow(dtype) or is_narrow(self._dtype)
        self._dtype = common

    def result(self) -> Any:
        parts = self._parts
        if self._mixes_narrow:  # numpy would promote these otherwise, or not at all.
            parts = [p if is_tensor(p) else _widened(p) for p in parts]
        kinds = set(map(type, parts))
        if kinds == {np.ndarray} and self.options.is_concat:
            return np.require(np.concatenate(parts, self._axis), requirements="C")
        if kinds <= {str} and self._dtype.kind == "U":
            return np.array(parts)
        if kinds <= self._scalar_types and self._dtype.kind in NUMBERS:
            return np.array(parts, self._dtype)
        tensors = [part for part in parts if is_tensor(part)]
        if tensors and widen(self._dtype).kind in NUMBERS and not any(map(is_masked, parts)):
            return self._join_tensors(tensors[0].device)
        arrays = [part if is_masked(part) else as_array(part) for part in parts]
        library: Any = np.ma if any(map(is_masked, parts)) else np
        join = library.concatenate if self.options.is_concat else library.stack
        return np.require(join(arrays, self._axis), requirements="C")

    def _join_tensors(self, device: Any) -> Any:
        import torch

        tensors = [as_tensor(part).to(device) for part in self._parts]
        if len({tensor.dtype for tensor in tensors}) > 1:
            # Left to itself, torch would round int64 and float32 to float32.
            dtype = as_tensor(np.empty(0, self._dtype)).dtype
            tensors = [tensor.to(dtype) for tensor in tensors]
        try:
            return (torch.cat if self.options.is_concat else torch.stack)(tensors, self._axis)
        except RuntimeError as error:
            reason = str(error).partition("\n")[0]
        raise self.error(f"has tensors that torch cannot join ({reason}): make them dense")
