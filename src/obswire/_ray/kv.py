"""A table of bytes that the whole cluster shares.

Private: the only public names in Ray are those of actors, and each of those costs a process.
"""

from ray.experimental import internal_kv

_NAMESPACE = "obswire"


def get(key: bytes) -> bytes | None:
    value: bytes | None = internal_kv._internal_kv_get(key, namespace=_NAMESPACE)
    return value


def add(key: bytes, value: bytes) -> bool:
    """Set a key that has no value, and return whether it had none."""
    return not internal_kv._internal_kv_put(key, value, overwrite=False, namespace=_NAMESPACE)


def delete(key: bytes) -> None:
    internal_kv._internal_kv_del(key, namespace=_NAMESPACE)
