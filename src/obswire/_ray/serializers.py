"""What Ray's copy of cloudpickle knows about classes. It has no public way to ask."""

from typing import Any

from ray.cloudpickle import CloudPickler, cloudpickle


def registered_reducers() -> tuple[dict[type, Any], dict[type, Any]]:
    """The live tables that `ray.util.register_serializer` and `copyreg.pickle` write to."""
    by_ray, by_copyreg = CloudPickler.dispatch.maps
    return by_ray, by_copyreg


def tracking_id(cls: type) -> str:
    """The name that a class has in every process, once it has been pickled by value."""
    return str(cloudpickle._DYNAMIC_CLASS_TRACKER_BY_CLASS[cls])


def is_pickled_by_name(cls: type) -> bool:
    return bool(cloudpickle._should_pickle_by_reference(cls))
