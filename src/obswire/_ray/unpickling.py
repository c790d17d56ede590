"""Unpickling that leaves this process's classes as they are. All of obswire unpickles here.

cloudpickle carries a class from a script whole, under an id. To load it, it makes an empty class,
swaps that for the class that already has the id, if there is one, and sets all its attributes. So a
reply that holds an instance would reset the attributes of the caller's own class, and give its
methods a stale copy of the script's globals. The functions here take a known class as it is. One
that is defined again has a new id, so it is not known.

Private: cloudpickle has no such option, so its three functions that load a class are wrapped.
Outside the calls made here, they do what they did.
"""

import functools
import pickle
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import ray
from ray.cloudpickle import cloudpickle

# Says which of the known classes to fill again. It is None outside the calls made here.
_is_outdated: ContextVar[Callable[[type], bool] | None] = ContextVar("is_outdated", default=None)
# The ids of classes that are still empty, because their load is under way or has failed.
_unfilled: set[str] = set()


def _keeping_classes(
    unpickle: Callable[..., Any], is_outdated: Callable[[type], bool] = lambda cls: False
) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        before = _is_outdated.set(is_outdated)
        try:
            return unpickle(*args, **kwargs)
        finally:
            _is_outdated.reset(before)

    return call


loads = _keeping_classes(pickle.loads)
load = _keeping_classes(pickle.load)
get = _keeping_classes(ray.get)


def loads_anew(data: bytes, is_outdated: Callable[[type], bool]) -> Any:
    """For a worker whose copies of some of a script's classes are to follow the script's own."""
    return _keeping_classes(pickle.loads, is_outdated)(data)


def _unless_known(make_class: Callable[..., type]) -> Callable[..., type]:
    """Even an empty class that is thrown away would be shown to its base's `__init_subclass__`."""

    @functools.wraps(make_class)
    def make(*args: Any) -> type:
        *_, class_id, _ = args
        known: type | None = cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID.get(class_id)
        if known is None:
            _unfilled.add(class_id)
        elif _is_outdated.get() is not None:
            return known
        return make_class(*args)

    return make


def _unless_filled(fill_class: Callable[[type, Any], type]) -> Callable[[type, Any], type]:
    @functools.wraps(fill_class)
    def fill(cls: type, state: Any) -> type:
        class_id = cloudpickle._DYNAMIC_CLASS_TRACKER_BY_CLASS.get(cls)
        is_outdated = _is_outdated.get()
        if class_id in _unfilled or is_outdated is None or is_outdated(cls):
            fill_class(cls, state)
            _unfilled.discard(class_id)
        return cls

    return fill


cloudpickle._make_skeleton_class = _unless_known(cloudpickle._make_skeleton_class)
cloudpickle._make_skeleton_enum = _unless_known(cloudpickle._make_skeleton_enum)
cloudpickle._class_setstate = _unless_filled(cloudpickle._class_setstate)
