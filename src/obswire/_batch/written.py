"""The leaves of `out=`, into which each part is copied as it comes."""

from functools import partial
from typing import Any

import numpy as np

from obswire._batch.collectors import Collector, JoinOptions
from obswire._batch.lists import is_empty, is_list
from obswire._tree.arrays import (
    as_array,
    as_tensor,
    describe,
    dtype_of,
    is_dense,
    is_masked,
    is_tensor,
    object_array,
    private_copy,
    shares_with_numpy,
    unwrap,
)
from obswire._tree.dtypes import NUMBERS, fits, list_as_array
from obswire._tree.narrow_floats import is_narrow
from obswire._tree.tree import KeyPath, format_path, private_tree


class Written(Collector):
    """Copies each leaf straight to its rows in a leaf of `out`."""

    def __init__(self, path: KeyPath, options: JoinOptions, target: Any) -> None:
        super().__init__(path, options)
        self._name = format_path(path, "out")
        is_usable = isinstance(target, np.ndarray) or (is_tensor(target) and is_dense(target))
        if not is_usable or target.ndim == 0:
            raise TypeError(
                f"{self._name} is {describe(target)}: give an array or tensor with rows"
            )
        if isinstance(target, np.ndarray) and not target.flags.writeable:
            raise ValueError(f"{self._name} is read-only: give a writable array")
        self._target = target
        self._is_stacking = not options.is_concat
        self._axis = self.axis_for(target.ndim - 1)
        self._is_torch_only = is_tensor(target) and not shares_with_numpy(target)
        self._dtype = dtype_of(target)
        # This is the memory of the target, seen with the axis of the items first.
        if self._is_torch_only:
            self._memory = target.detach().movedim(self._axis, 0)
        else:
            memory = target if is_masked(target) else as_array(target)
            self._memory = np.moveaxis(memory, self._axis, 0) if self._axis else memory
        self._shape = tuple(self._memory.shape[1:])
        self._model = f"the rows of {self._name} have shape {self._shape}"
        takes_scalars = self._is_stacking and not self._shape and not self._is_torch_only
        self._takes_anything = takes_scalars and self._dtype.kind == "O"
        self._scalars = _scalar_ranges(self._dtype) if takes_scalars else {}
        is_plain = self._is_stacking and not (self._is_torch_only or self._dtype.hasobject)
        self._plain_shape = self._shape if is_plain else None
        self._room, self._filled = len(self._memory), 0
        self._spans: list[slice] = []
        """The rows of each item of `concat`."""

    def add(self, part: Any) -> None:
        kind = type(part)
        if kind is np.ndarray:
            is_ready = part.shape == self._plain_shape and part.dtype == self._dtype
        elif is_ready := kind in self._scalars:
            limits = self._scalars[kind]
            is_ready = limits is None or limits[0] <= part <= limits[1]
        if not is_ready:
            part = self._converted(part)
            if self._axis and not self._is_stacking:
                part = (part.movedim if is_tensor(part) else partial(np.moveaxis, part))(
                    self._axis, 0
                )
        start = self._filled
        stop = start + (1 if self._is_stacking else len(part))
        if stop > self._room:
            raise self.error(
                f"makes {stop} rows, but {self._name} has {self._room}: "
                "take fewer items, as with islice, or enlarge `out`"
            )
        if self._is_stacking:
            self._memory[start] = part
        else:
            self._memory[start:stop] = part
            self._spans.append(slice(start, stop))
        self._filled = stop

    def plain_array_for(self, shape: tuple[int, ...]) -> Any:
        """The target as a plain array of numbers, if it is one and takes parts of that shape."""
        if self._is_torch_only or is_masked(self._target) or self._dtype.kind not in NUMBERS:
            return None
        if not self._is_stacking:
            if len(shape) != self._target.ndim:
                return None
            shape = shape[: self._axis] + shape[self._axis + 1 :]
        return as_array(self._target) if shape == self._shape else None

    def take_all(self, count: int, rows: Any) -> bool:
        """Take all parts at once, and return whether they fit. No `rows` means in place."""
        if rows is not None:
            if not fits(rows, self._dtype):
                return False
            self._memory[:count] = np.moveaxis(rows, self._axis, 0)
        self._filled = count
        return True

    def _converted(self, part: Any) -> Any:
        if not self._is_torch_only and self.is_plain(part, self._shape, self._dtype):
            return part
        if self._takes_anything:
            is_boxed = isinstance(part, np.ndarray) and not part.ndim and part.dtype.kind in "OU"
            return private_tree(part.item() if is_boxed else part)
        has_rows = not self._is_stacking and self._axis == 0
        if has_rows and is_empty(part):
            part = np.empty((0, *self._shape), self._dtype)
        elif has_rows and is_list(part):
            part = self._list_as_array(list(part))  # `out` shows that it holds rows.
        part = unwrap(part)
        self.check_shape(part, self._shape, self._model)
        if is_tensor(part) and not is_dense(part):
            part = part.to_dense()
        if is_masked(part) and part.mask.any() and not is_masked(self._target):
            raise self.error(f"has masked values, but {self._name} has no mask: fill them first")
        if dtype_of(part) != self._dtype and not fits(as_array(part), self._dtype):
            raise self.error(
                f"has {dtype_of(part)} values that {self._name}, of dtype {self._target.dtype}, "
                "cannot hold: give it a wider dtype"
            )
        if self._is_torch_only:
            return as_tensor(part).detach()
        source = part if is_masked(part) else as_array(part)
        return private_copy(source) if self._dtype.hasobject else source

    def _list_as_array(self, entries: list[Any]) -> Any:
        if self._dtype.kind == "O" and not self._shape:
            return object_array(entries)
        return list_as_array(entries, format_path(self.path))

    def taken(self, index: int) -> Any:
        return self._rows(index if self._is_stacking else self._spans[index])

    def result(self) -> Any:
        return self._target if self._filled == self._room else self._rows(slice(self._filled))

    def _rows(self, rows: int | slice) -> Any:
        return self._target[(*[slice(None)] * self._axis, rows)]


def _scalar_ranges(dtype: np.dtype[Any]) -> dict[type, tuple[float, float] | None]:
    """The types of scalar that surely fit `dtype`: within some limits, or else all their values."""
    if dtype.kind not in NUMBERS or is_narrow(dtype):
        return {}
    ranges: dict[type, tuple[float, float] | None] = {dtype.type: None, bool: None}
    if dtype.kind in "iu":
        ranges[int] = np.iinfo(dtype).min, np.iinfo(dtype).max
    elif dtype.kind == "f":
        largest, exact = float(np.finfo(dtype).max), 2 ** (np.finfo(dtype).nmant + 1)
        ranges |= {float: (-largest, largest), int: (-exact, exact)}
    return ranges
