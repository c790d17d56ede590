"""Quick collectors for the usual leaf of `stack`, which has one type and one shape in every item.

Each hands over to `Gathered` at the first part that is different, so they never change a result.
"""

from typing import Any

import numpy as np

from obswire._values.arrays import is_tensor
from obswire._values.collectors import Collector, Gathered, Listed, Options
from obswire._values.dtypes import NUMBERS
from obswire._values.old_lists import Rows
from obswire._values.tree import KeyPath

_SMALL = 4096
"""Arrays of up to this many bytes are copied faster as `bytes` than by numpy."""


def stacking_collector(path: KeyPath, options: Options, first: Any) -> Collector:
    """The quickest collector that takes the leaf `first`."""
    if type(first) is np.ndarray:
        if first.dtype.kind in NUMBERS + "mMSU" and first.dtype.isnative:
            is_small = 0 < first.nbytes <= _SMALL
            return (_SmallArrays if is_small else _Arrays)(path, options, first)
    elif is_tensor(first):
        if first.is_cpu and not first.is_nested:
            return _Tensors(path, options, first)
    elif type(first) is str:
        return _Strings(path, options, first)
    elif isinstance(first, int) and not isinstance(first, bool):
        return _Integers(path, options, first)
    elif isinstance(first, bool | float) or (
        isinstance(first, np.generic) and first.dtype.kind in NUMBERS
    ):
        return _Scalars(path, options, first)
    return Gathered(path, options, first)


class _Uniform(Listed):
    def __init__(self, path: KeyPath, options: Options, first: Any) -> None:
        super().__init__(path, options)
        self._kind = type(first)
        self._shape = getattr(first, "shape", ())
        self._dtype = getattr(first, "dtype", None)
        self._axis = self.axis_for(len(self._shape))

    def result(self) -> Any:
        return np.array(self._parts)

    def _widen(self, part: Any) -> Collector:
        first = self.taken(0) if self._parts else part
        return self.hand_over(Gathered(self.path, self.options, first), len(self._parts), part)


class _Scalars(_Uniform):
    def add(self, part: Any, rows: Rows) -> Collector | None:
        if type(part) is not self._kind:
            return self._widen(part)
        self._parts.append(part)
        return None


class _Integers(_Uniform):
    def add(self, part: Any, rows: Rows) -> Collector | None:
        if type(part) is not self._kind or not -(2**63) <= part < 2**63:
            return self._widen(part)
        self._parts.append(part)
        return None


class _Strings(_Uniform):
    def add(self, part: Any, rows: Rows) -> Collector | None:
        if type(part) is not str or part.endswith("\0"):
            return self._widen(part)
        self._parts.append(part)
        return None


class _Arrays(_Uniform):
    def add(self, part: Any, rows: Rows) -> Collector | None:
        if type(part) is not self._kind or part.dtype != self._dtype or part.shape != self._shape:
            return self._widen(part)
        self._parts.append(part if self.options.borrow else part.copy())
        return None

    def result(self) -> Any:
        shape = [*self._shape[: self._axis], len(self._parts), *self._shape[self._axis :]]
        return np.stack(self._parts, self._axis, out=np.empty(shape, self._dtype))


class _SmallArrays(_Uniform):
    def add(self, part: Any, rows: Rows) -> Collector | None:
        if type(part) is not self._kind or part.dtype != self._dtype or part.shape != self._shape:
            return self._widen(part)
        self._parts.append(part.tobytes())
        return None

    def taken(self, index: int) -> Any:
        return np.frombuffer(self._parts[index], self._dtype).reshape(self._shape)

    def result(self) -> Any:
        rows = np.frombuffer(b"".join(self._parts), self._dtype).reshape(-1, *self._shape)
        return (np.moveaxis(rows, 0, self._axis) if self._axis else rows).copy()


class _Tensors(_Uniform):
    def __init__(self, path: KeyPath, options: Options, first: Any) -> None:
        import torch

        super().__init__(path, options, first)
        self._layout = torch.strided

    def add(self, part: Any, rows: Rows) -> Collector | None:
        if not (
            type(part) is self._kind
            and part.is_cpu
            and part.layout is self._layout
            and not part.is_nested
            and part.dtype is self._dtype
            and part.shape == self._shape
        ):
            return self._widen(part)
        part = part.detach() if part.requires_grad else part
        self._parts.append(part if self.options.borrow else part.clone())
        return None

    def result(self) -> Any:
        import torch

        return torch.stack(self._parts, self._axis)
