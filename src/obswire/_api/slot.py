"""Room for one message, which its sender fills in place."""

from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from obswire._errors import Released, ShapeError
from obswire._shm import native
from obswire._tree.arrays import as_array, as_tensor, describe, dtype_of, is_masked, is_tensor
from obswire._tree.dtypes import fits, list_as_array
from obswire._tree.narrow_floats import widen
from obswire._tree.tree import Attribute, Form, KeyPath, format_path, node_class, node_of


class Slot(native.SlotBase):
    """What `Channel.reserve` yields. Its arrays are uninitialised until you write them.

    Assigning to an item, at any depth, copies in. The new value may broadcast, and floats may be
    rounded, but nothing else is changed to fit. A number in the model is a 0-d array here, and
    arrives as a number again. Fields of a namedtuple or dataclass work as items, by name or
    by position, and as attributes.

    Example:
        >>> with channel.reserve({"obs": np.zeros(3), "reward": 0.0}) as slot:
        ...     slot["obs"] = [1, 2, 3]
        ...     slot["reward"] = 0.5
    """

    __module__ = "obswire"
    __slots__ = ()

    @property
    def value(self) -> Any:
        """The whole value, shaped as its model."""
        if self._shown is None:
            self._shown = _show(self._open(), ())
        return self._shown

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self[self._field(name)]

    def __setattr__(self, name: str, new: Any) -> None:
        if name == "_shown":
            super().__setattr__(name, new)
        elif name == "value":
            _copy_in(self._open(), new, ())
        else:
            self[self._field(name)] = new

    def _field(self, name: str) -> str:
        if (node := node_of(self._open())) is None or node.index(name) is None:
            raise AttributeError(f"This slot is {describe(self._open())}, with no field {name!r}.")
        return name

    def _item(self, key: Any) -> Any:
        """`self[key]`, unless that is an array in a dict, which the base class finds itself."""
        part = _child(self._open(), key)
        return part if node_class(part.__class__) is None else _child(self.value, key)

    def __setitem__(self, key: Any, new: Any) -> None:
        arrays = self._open()
        if type(arrays) is dict:
            _copy_in(arrays[key], new, (key,))
        elif isinstance(arrays, np.ndarray) or is_tensor(arrays):
            # Unless the key is a slice, this is a copy, which has to be written back.
            part = arrays[key] if is_tensor(arrays) else np.asarray(arrays[key])
            _copy_in(part, new, (key,))
            arrays[key] = part
        else:
            _copy_in(_child(arrays, key), new, (key,))

    def _open(self) -> Any:
        if not self._is_open:
            raise Released("This slot's `with` block has ended. Reserve another.")
        return self._arrays

    def _end_after_checking(self) -> None:
        """Drop the views, and raise if an item was added to their containers or removed."""
        arrays, shown = self._arrays, self._shown
        self._end()
        if shown is not None:
            _copy_in(arrays, shown, ())

    def __repr__(self) -> str:
        return f"<Slot: {describe(self._arrays) if self._is_open else 'ended'}>"


_EXACT_DTYPES: dict[type, np.dtype[Any]] = {float: np.dtype(float), bool: np.dtype(bool)}


class _CopiesIn:
    """A container of a slot, as the user sees it. Assigning to an item writes into its arrays."""

    __slots__ = ()
    _slot_path: KeyPath

    def __setitem__(self, key: Any, new: Any) -> None:
        _copy_in(_child(self, key), new, (*self._slot_path, key))


class _Dict(_CopiesIn, dict[Any, Any]):
    def update(self, *others: Any, **items: Any) -> None:
        for key, new in dict(*others, **items).items():
            self[key] = new


class _List(_CopiesIn, list[Any]):
    pass


class _Fields(_CopiesIn):
    """A tuple or a dataclass, whose fields work by name, by position and as attributes."""

    __slots__ = ()

    def __getitem__(self, key: Any) -> Any:
        return _child(self, key)

    def __setattr__(self, name: str, new: Any) -> None:
        _copy_in(getattr(self, name), new, (*self._slot_path, Attribute(name)))


@lru_cache(maxsize=256)
def _with_fields(kind: type, path: KeyPath) -> type:
    """A subclass of the user's class, so that its methods still work on the slot."""
    return type(kind.__name__, (_Fields, kind), {"__slots__": (), "_slot_path": path})


def _show(value: Any, path: KeyPath) -> Any:
    if (node := node_of(value)) is None:
        return value
    parts = [_show(part, (*path, key)) for key, part in node.pairs(value)]
    if node.form is not Form.MAPPING and not isinstance(value, list):
        node.kind = _with_fields(node.kind, path)
        return node.build(parts)
    shown = _List(parts) if isinstance(value, list) else _Dict(zip(node.keys, parts, strict=True))
    shown._slot_path = path
    return shown


def _child(container: Any, key: Any) -> Any:
    """What `container` has under a key, a position or the name of a field."""
    if isinstance(container, dict | list) or (node := node_of(container)) is None:
        return container[key]
    parts = tuple(part for _, part in node.pairs(container))
    if node.form is not Form.MAPPING and not isinstance(key, str):
        return parts[key]
    if (index := node.index(key)) is None:
        raise KeyError(key)
    return parts[index]


def _copy_in(target: Any, new: Any, path: KeyPath) -> None:
    if new is target:
        return
    if type(target) is np.ndarray and _needs_no_check(target, new):
        target[...] = new
    elif isinstance(target, np.ndarray) or is_tensor(target):
        _write(target, new, path)
    elif (node := node_of(target)) is not None:
        if (news := node.parts(new)) is None:
            raise _mismatch(target, new, path)
        for (key, part), new_part in zip(node.pairs(target), news, strict=True):
            _copy_in(part, new_part, (*path, key))
    elif type(new) is not type(target) or new != target:
        raise TypeError(
            f"{format_path(path, 'slot')} is {describe(target)}, which was fixed when the slot was "
            "reserved. Only arrays and numbers can be written; give the rest to `reserve`."
        )


def _needs_no_check(target: NDArray[Any], new: Any) -> bool:
    if type(new) is np.ndarray:
        return new.dtype is target.dtype and new.shape == target.shape
    return _EXACT_DTYPES.get(type(new)) is target.dtype


def _write(target: Any, new: Any, path: KeyPath) -> None:
    is_list = isinstance(new, list | tuple)
    source = list_as_array(new, format_path(path, "slot")) if is_list else as_array(new)
    dtype = dtype_of(target)
    if is_masked(new) and new.mask.any():
        raise TypeError(f"{format_path(path, 'slot')} has no mask: fill the masked values first.")
    # Whole floats would fit too, but then the mistake would only show at the first fraction.
    is_float_for_integer = widen(source.dtype).kind == "f" and dtype.kind in "biu" and source.size
    if is_float_for_integer or not fits(source, dtype):
        raise TypeError(
            f"{format_path(path, 'slot')} has dtype {target.dtype}, which cannot hold these "
            f"{source.dtype} values. Cast them, or reserve with the dtype that you mean to send."
        )
    try:
        if is_tensor(target):
            target.detach().copy_(as_tensor(source))
        else:
            np.copyto(target, source, "unsafe")
    except (ValueError, RuntimeError):
        raise _mismatch(target, new, path) from None


def _mismatch(target: Any, new: Any, path: KeyPath) -> ShapeError:
    def tell(node: Any) -> str:
        return describe(node) + (f" with keys {list(node)}" if isinstance(node, dict) else "")

    return ShapeError(
        f"{format_path(path, 'slot')} is {tell(target)}, and cannot take {tell(new)}. Reserve "
        "with a value of the shape that you mean to send."
    )
