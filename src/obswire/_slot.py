"""Room for one message, which its sender fills in place."""

from typing import Any

import numpy as np

from obswire import _core
from obswire._arrays import as_array, describe
from obswire._errors import Released, ShapeError
from obswire._tree import KeyPath, children, format_path, map_leaves


class Slot:
    """What `Channel.reserve` yields. Its arrays are uninitialised until you write them.

    A number in the model value is a 0-d array here, and arrives as a number again.
    """

    __module__ = "obswire"

    def __init__(self, message: _core.Lease) -> None:
        self._arrays = _core.decode_slot(message)
        # The containers that the user sees are copies, so that rebinding an item can be noticed.
        self._shown = _UNSEEN

    @property
    def value(self) -> Any:
        """The whole value, shaped as its model."""
        if self._shown is _UNSEEN:
            self._shown = map_leaves(_same, self._open())
        self._open()
        return self._shown

    @value.setter
    def value(self, new: Any) -> None:
        _copy_in(self._open(), new, ())
        self._shown = _UNSEEN

    def __getitem__(self, key: Any) -> Any:
        if self._shown is _UNSEEN and type(part := self._open()[key]) is np.ndarray:
            return part
        return self.value[key]

    def __setitem__(self, key: Any, new: Any) -> None:
        """Copy `new` in. It may broadcast, and is cast only within its kind."""
        arrays = self._open()
        if isinstance(arrays, np.ndarray):
            arrays[key] = new
            return
        _copy_in(arrays[key], new, (key,))
        if isinstance(self._shown, dict | list):
            self._shown[key] = map_leaves(_same, arrays[key])

    def _open(self) -> Any:
        if self._arrays is _ENDED:
            raise Released("This slot's `with` block has ended. Reserve another.")
        return self._arrays

    def _end(self, *, settle: bool) -> None:
        """Drop the views. To settle is to first copy in whatever was put in their places."""
        arrays, shown = self._arrays, self._shown
        self._arrays, self._shown = _ENDED, None
        if settle and shown is not _UNSEEN:
            _copy_in(arrays, shown, ())

    def __repr__(self) -> str:
        return f"<Slot: {'ended' if self._arrays is _ENDED else describe(self._arrays)}>"


_UNSEEN: Any = object()
_ENDED: Any = object()


def _same(leaf: Any) -> Any:
    return leaf


def _copy_in(target: Any, new: Any, path: KeyPath) -> None:
    if new is target:
        return
    if isinstance(target, np.ndarray):
        try:
            np.copyto(target, new if isinstance(new, int | float) else as_array(new), "same_kind")
        except ValueError:
            raise _mismatch(target, new, path) from None
        except (TypeError, OverflowError) as error:
            raise TypeError(
                f"{format_path(path, 'slot')} has dtype {target.dtype}: {error}. Cast the value, "
                "or reserve with one of the dtype that you mean to send."
            ) from None
    elif (pairs := children(target)) is not None:
        parts, news = dict(pairs), dict(children(new) or ())
        if parts.keys() != news.keys():
            raise _mismatch(target, new, path)
        for key, part in parts.items():
            _copy_in(part, news[key], (*path, key))
    elif type(new) is not type(target) or new != target:
        raise TypeError(
            f"{format_path(path, 'slot')} is {describe(target)}, which was fixed when the slot was "
            "reserved. Only arrays and numbers can be written; give the rest to `reserve`."
        )


def _mismatch(target: Any, new: Any, path: KeyPath) -> ShapeError:
    def tell(node: Any) -> str:
        return describe(node) + (f" with keys {list(node)}" if isinstance(node, dict) else "")

    return ShapeError(
        f"{format_path(path, 'slot')} is {tell(target)}, and cannot take {tell(new)}. Reserve "
        "with a value of the shape that you mean to send."
    )
