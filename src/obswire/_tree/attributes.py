"""The attributes of a mapping, a list or a tuple, such as the `_metadata` of a `state_dict`."""

import copy
import pickle
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import lru_cache
from types import MemberDescriptorType
from typing import Any

_is_storage: dict[tuple[type, str], bool] = {}


@lru_cache(maxsize=1024)
def _slots(kind: type) -> list[str]:
    spaces = [vars(base) for base in kind.__mro__ if "__slots__" in vars(base)]
    return [name for each in spaces for name in each if type(each[name]) is MemberDescriptorType]


@lru_cache(maxsize=1024)
def takes_attributes(kind: type) -> bool:
    return bool(kind.__dictoffset__ or _slots(kind))


def attributes_of(container: Any) -> dict[str, Any]:
    """The attributes of `container`, apart from those that hold or mirror its children."""
    kind: type = type(container)
    found = dict(getattr(container, "__dict__", ()))
    found |= {name: getattr(container, name) for name in _slots(kind) if hasattr(container, name)}
    if not found or not isinstance(container, Mapping):
        return found
    keys = set(container)
    names = [name for name in found if name not in keys]
    if not isinstance(container, dict):
        names = [name for name in names if not _stores(kind, name, found, keys)]
    return {name: found[name] for name in names}


def _stores(kind: type, name: str, attributes: dict[str, Any], keys: Collection[Any]) -> bool:
    """Whether a mapping keeps its items in the attribute `name`, as a `UserDict` does in `data`."""
    if (known := _is_storage.get((kind, name))) is not None:
        return known
    try:
        without: Any = object.__new__(kind)
        for other in attributes.keys() - {name}:
            object.__setattr__(without, other, attributes[other])
        stores = dict(without.items()).keys() != keys
    except Exception:
        stores = True
    if keys:  # An empty mapping reads nothing, so it cannot tell.
        _is_storage[kind, name] = stores
    return stores


def differing(one: dict[str, Any], other: dict[str, Any]) -> list[str]:
    """The names of the attributes that only one has, or whose values differ."""
    shared = one.keys() & other.keys()
    return [n for n in one | other if n not in shared or not _are_equal(one[n], other[n])]


def _are_equal(one: Any, other: Any) -> bool:
    with suppress(Exception):
        if one is other or (one == other) is True:
            return True
    try:  # for arrays, and for objects that compare by identity
        return pickle.dumps(_copied(one)) == pickle.dumps(_copied(other))
    except Exception:
        return False


def copies(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: _copied(value) for name, value in attributes.items()}


def _copied(value: Any) -> Any:
    """What cannot be copied, such as a lock, is shared."""
    try:
        return copy.deepcopy(value)
    except Exception:
        return value
