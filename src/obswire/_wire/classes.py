"""Users' classes: which of them the extension can pack, and how a message carries them.

A message holds the pickle of each class that it uses, so it needs nothing else to be opened. The
extension asks here once for each class, and caches the answers.
"""

import collections
import copyreg
import dataclasses
import enum
import hashlib
import struct
import sys
from types import MemberDescriptorType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from obswire._batch.sequences import Sequences
from obswire._ray.serializers import is_pickled_by_name, tracking_id
from obswire._tree import leaf_kinds
from obswire._tree.containers import node_class
from obswire._tree.nodes import RecordNode, SequenceNode
from obswire._wire import pickling
from obswire._wire.header import damaged

_DEFINITION_LIMIT = 64 * 1024
_ENTRY = struct.Struct("<QI")  # A class's identity, and the size of its pickle.
_PICKLE_HOOKS = (
    "__new__",
    "__reduce_ex__",
    "__reduce__",
    "__getnewargs_ex__",
    "__getnewargs__",
    "__getstate__",
    "__setstate__",
)
_ENUM_VALUES = (int, str, bytes, float, bool, type(None))
_NO_SIZES = np.empty(0, np.int64)


class Packing(enum.Enum):
    NAMEDTUPLE = enum.auto()
    DATACLASS = enum.auto()
    ENUM = enum.auto()
    ORDERED_DICT = enum.auto()
    SET = enum.auto()
    FROZENSET = enum.auto()
    TENSOR = enum.auto()
    FIXED_SIZE = enum.auto()
    OTHER = enum.auto()


class Profile(NamedTuple):
    """What the extension needs to know about a class."""

    form: Packing
    is_plain: bool
    """Whether its instances are just their contents: the class does not customise pickling."""
    has_dict: bool = False
    names: tuple[str, ...] = ()
    """The fields of a namedtuple, or the slots of a dataclass."""
    positions: dict[str, int] | None = None
    """The index of each field, apart from those that the class reads in a way of its own."""
    members: dict[Any, Any] | None = None
    """The members of an enum, by value."""
    lookups: tuple[tuple[dict[str, Any], str, Any], ...] = ()
    """For a class that is pickled by name, the way to it: each dict, its key, and what is there."""


_STANDARD: dict[type, Packing] = {
    collections.OrderedDict: Packing.ORDERED_DICT,
    set: Packing.SET,
    frozenset: Packing.FROZENSET,
}


def profile(cls: Any) -> Profile:
    has_dict = cls.__dictoffset__ != 0
    if cls in _STANDARD:
        return Profile(_STANDARD[cls], True, has_dict)
    if cls is getattr(sys.modules.get("torch"), "Tensor", None):
        return Profile(Packing.TENSOR, True)
    if cls in leaf_kinds.BY_CLASS:
        return Profile(Packing.FIXED_SIZE, True)
    container = node_class(cls)
    if issubclass(cls, enum.Enum):
        found = Profile(Packing.ENUM, _is_plain_enum(cls), members=cls._value2member_map_)
    elif container is SequenceNode and issubclass(cls, tuple) and hasattr(cls, "_fields"):
        found = Profile(Packing.NAMEDTUPLE, _is_plain_namedtuple(cls), has_dict, tuple(cls._fields))
    elif container is RecordNode:
        slots = _slots(cls)
        # All that `Sequences.__reduce__` adds is a check, which the extension makes too.
        is_plain = cls is Sequences or _is_plain_dataclass(cls, slots)
        found = Profile(Packing.DATACLASS, is_plain, has_dict, slots)
    else:
        return Profile(Packing.OTHER, False)
    if found.form is not Packing.ENUM:
        found = found._replace(positions=_positions(cls))
    if not is_pickled_by_name(cls):
        return found
    outermost = sys.intern(cls.__qualname__.partition(".")[0])
    steps = [(sys.modules, cls.__module__), (vars(sys.modules[cls.__module__]), outermost)]
    return found._replace(lookups=tuple((at, key, at[key]) for at, key in steps if key in at))


def _positions(cls: Any) -> dict[str, int]:
    is_tuple = issubclass(cls, tuple)
    if cls is Sequences or (not is_tuple and hasattr(cls, "__getitem__")):
        return {}
    names = cls._fields if is_tuple else [field.name for field in dataclasses.fields(cls)]
    return {
        name: index
        for index, name in enumerate(names)
        if not isinstance(getattr(cls, name, None), property)
    }


def _slots(cls: type) -> tuple[str, ...]:
    """A class that was pickled by value may still declare slots which it no longer has."""
    declared = copyreg._slotnames(cls)  # type: ignore[attr-defined]
    return tuple(n for n in declared if isinstance(getattr(cls, n, None), MemberDescriptorType))


def _own_hooks(cls: type, base: type) -> dict[str, str]:
    """The ways in which `cls` pickles differently from `base`, each with the module it is from."""
    hooks = {name: getattr(cls, name, None) for name in _PICKLE_HOOKS}
    return {
        name: getattr(hook, "__module__", None) or ""
        for name, hook in hooks.items()
        if hook is not getattr(base, name, None)
    }


def _is_plain_namedtuple(cls: type) -> bool:
    hooks = _own_hooks(cls, tuple)
    is_generated = hooks.pop("__new__", "").startswith("namedtuple_")
    return is_generated and hooks == {"__getnewargs__": "collections"}


def _is_plain_dataclass(cls: Any, slots: tuple[str, ...]) -> bool:
    # A frozen dataclass with slots is given hooks that do no more than get and set its fields.
    hooks = _own_hooks(cls, object)
    if hooks:
        return hooks == {"__getstate__": "dataclasses", "__setstate__": "dataclasses"}
    return not slots or cls.__setattr__ is object.__setattr__  # Pickle would call it for slots.


def _is_plain_enum(cls: type[enum.Enum]) -> bool:
    values = [member._value_ for member in cls.__members__.values()]
    hook = getattr(cls.__reduce_ex__, "__qualname__", "")
    return hook in ("Enum.__reduce_ex__", "Flag.__reduce_ex__") and all(
        type(value) in _ENUM_VALUES and value == value for value in values
    )


def define(cls: type) -> tuple[int, bytes] | None:
    """The identity of `cls` and its pickle, or None if that is no pickle to keep and to repeat.

    The identity is the same in every process that has the class, though their pickles may differ.
    """
    try:
        pickled = pickling.dumps([cls], cls)
    except Exception:  # Pickling an instance meets the same error, and says where the instance is.
        return None
    if pickled.buffers or pickled.handles or len(pickled.payload) > _DEFINITION_LIMIT:
        return None
    name = f"{cls.__module__}:{cls.__qualname__}" if is_pickled_by_name(cls) else tracking_id(cls)
    name += str(getattr(cls, "_fields", ""))  # These name Arrow's columns, and are in no signature.
    digest = hashlib.blake2b(name.encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest, "little"), pickled.payload


def joined(definitions: dict[int, bytes]) -> bytes:
    """The part of a message's head that defines its classes."""
    return b"".join(_ENTRY.pack(key, len(each)) + each for key, each in definitions.items())


def load(identity: int, definitions: bytes) -> Any:
    """The class with this identity, from bytes that begin with the result of `joined`."""
    at = 0
    while at + _ENTRY.size <= len(definitions):
        found, size = _ENTRY.unpack_from(definitions, at)
        at += _ENTRY.size + size
        if found == identity:
            return pickling.loads(definitions[at - size : at], _NO_SIZES, [], None)[0]
    raise damaged("it uses a class that it does not define")


def changed(cls: type) -> ValueError:
    return ValueError(
        f"This message does not fit the class {cls.__qualname__} as it is defined here. Either "
        "the class has changed since the message was sent, or the message is damaged."
    )


def revive_namedtuple(cls: Any, items: tuple[Any, ...]) -> Any:
    """Do what pickle would for a class that has changed, as by gaining a field with a default."""
    try:
        return cls.__new__(cls, *items)
    except TypeError as error:
        raise changed(cls) from error


def revive_dataclass(blank: Any, attributes: dict[str, Any]) -> Any:
    """Do what pickle would for a class that has changed, as by gaining a `__setstate__`."""
    if hasattr(blank, "__setstate__"):
        blank.__setstate__(attributes)
    else:
        for name, part in attributes.items():
            object.__setattr__(blank, name, part)
    return blank


def detached_array(tensor: Any) -> NDArray[Any] | None:
    """The array for a tensor that numpy refuses only because it requires a gradient."""
    try:
        return np.asarray(tensor.detach().numpy()) if tensor.requires_grad else None
    except (RuntimeError, TypeError):
        return None


def item_of(value: Any, key: Any) -> Any:
    """`value[key]`, where the fields of a namedtuple or a dataclass go by name or by position."""
    cls = type(value)
    if isinstance(value, tuple) and isinstance(key, str) and hasattr(cls, "_fields"):
        names = cls._fields
    elif dataclasses.is_dataclass(cls) and getattr(cls, "__getitem__", None) in (
        None,
        Sequences.__getitem__,  # A batch's keys are the fields, and not the sequences.
    ):
        names = [field.name for field in dataclasses.fields(cls)]
        key = key if isinstance(key, str) else names[key]
    else:
        return value[key]
    if key not in names:
        raise KeyError(f"{cls.__name__} has no field {key!r}. Its fields are {list(names)}.")
    return getattr(value, key)
