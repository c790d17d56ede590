"""Knowing when the last handle to a channel is gone, in whichever process that was."""

import functools
from typing import Any, Self

import ray
import ray._private.worker

# Refs that were pickled where Ray cannot follow them, and so must last as long as this process.
_pinned: dict[str, ray.ObjectRef] = {}


class Keepalive:
    """An object ref that a keeper owns and that handles hold, so that Ray counts them for us."""

    def __init__(self, ref: ray.ObjectRef | None) -> None:
        _register_with_ray()
        self.ref = ref

    def __reduce__(self) -> tuple[Any, ...]:
        """Only plain `pickle` comes here. It would write a ref that has lost its owner."""
        if self.ref is not None:
            _pinned[self.ref.hex()] = self.ref
        return Keepalive, (None,)

    def __deepcopy__(self, memo: object) -> Self:
        return self


@functools.cache
def _register_with_ray() -> None:
    ray.util.register_serializer(
        Keepalive, serializer=lambda keepalive: keepalive.ref, deserializer=Keepalive
    )


def refs_in_scope() -> set[str]:
    """The refs, in hex, that this process holds, or that it owns and any other process holds.

    Private: Ray has no public way to learn that an object has gone out of scope.
    """
    counts = ray._private.worker.global_worker.core_worker.get_all_reference_counts()
    return {ref.decode() for ref in counts}
