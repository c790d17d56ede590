"""Room for one message, which its sender fills in place."""

from typing import Any

import numpy as np

from obswire._codec import native as codec
from obswire._errors import Released, ShapeError
from obswire._values.arrays import as_array, describe
from obswire._values.tree import KeyPath, children, format_path


class Slot:
    """What `Channel.reserve` yields. Its arrays are uninitialised until you write them.

    Assigning to an item, at any depth, copies in. The new value may broadcast, and is cast only
    within its kind. A number in the model is a 0-d array here, and arrives as a number again.
    """

    __module__ = "obswire"

    def __init__(self, message: codec.Buffer) -> None:
        self._arrays = codec.decode_slot(message)
        self._shown = None  # the same arrays, in containers whose items cannot be rebound

    @property
    def value(self) -> Any:
        """The whole value, shaped as its model."""
        if self._shown is None:
            self._shown = _show(self._open(), ())
        return self._shown

    @value.setter
    def value(self, new: Any) -> None:
        _copy_in(self._open(), new, ())

    def __getitem__(self, key: Any) -> Any:
        part = self._open()[key]
        return self.value[key] if isinstance(part, dict | list | tuple) else part

    def __setitem__(self, key: Any, new: Any) -> None:
        arrays = self._open()
        if isinstance(arrays, np.ndarray):
            part = np.asarray(arrays[key])  # a copy, if the key is no slice
            _copy_in(part, new, (key,))
            arrays[key] = part
        else:
            _copy_in(arrays[key], new, (key,))

    def _open(self) -> Any:
        if self._arrays is _ENDED:
            raise Released("This slot's `with` block has ended. Reserve another.")
        return self._arrays

    def _end(self, *, check: bool) -> None:
        """Drop the views, after checking that no item was added to their containers or removed."""
        arrays, shown = self._arrays, self._shown
        self._arrays, self._shown = _ENDED, None
        if check and shown is not None:
            _copy_in(arrays, shown, ())

    def __repr__(self) -> str:
        return f"<Slot: {'ended' if self._arrays is _ENDED else describe(self._arrays)}>"


_ENDED: Any = object()


class _CopiesIn:
    path: KeyPath

    def __setitem__(self: Any, key: Any, new: Any) -> None:
        _copy_in(self[key], new, (*self.path, key))


class _Dict(_CopiesIn, dict[Any, Any]):
    def update(self, *others: Any, **items: Any) -> None:
        for key, new in dict(*others, **items).items():
            self[key] = new


class _List(_CopiesIn, list[Any]):
    pass


def _show(node: Any, path: KeyPath) -> Any:
    if (pairs := children(node)) is None:
        return node
    parts = {key: _show(part, (*path, key)) for key, part in pairs}
    if isinstance(node, tuple):
        return tuple(parts.values())
    shown = _Dict(parts) if isinstance(node, dict) else _List(parts.values())
    shown.path = path
    return shown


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
