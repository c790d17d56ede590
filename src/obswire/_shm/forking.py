"""Giving a forked child, such as a `DataLoader`'s worker, its own copy of the views it inherits.

The child holds none of their blocks, so they would change once the parent has released them. The
parent therefore keeps its leases, and waits in `fork`, until the child has copied them.
"""

import os
import threading
from collections.abc import Callable

from obswire._shm import native


class _Fork(threading.local):
    """The fork that this thread is making."""

    def __init__(self, joined_arenas: Callable[[], list[native.Arena]]) -> None:
        self._joined_arenas = joined_arenas
        self._leases: dict[native.Arena, list[native.Lease]] = {}
        self._pipe: tuple[int, int] | None = None

    def before(self) -> None:
        arenas = self._joined_arenas()
        self._leases = {arena: leases for arena in arenas if (leases := arena.open_leases())}
        self._pipe = os.pipe() if self._leases else None

    def in_parent(self) -> None:
        if self._pipe is not None:
            reading, writing = self._pipe
            os.close(writing)
            try:
                os.read(reading, 1)  # which also ends if the child dies, or was never made
            finally:
                os.close(reading)
                self._leases = {}

    def in_child(self) -> None:
        if self._pipe is not None:
            try:
                for arena in self._leases:
                    arena.make_leases_private()
            finally:
                os.write(self._pipe[1], b".")
                for end in self._pipe:
                    os.close(end)
                self._leases = {}


def keep_views_across_forks(joined_arenas: Callable[[], list[native.Arena]]) -> None:
    fork = _Fork(joined_arenas)
    os.register_at_fork(
        before=fork.before, after_in_parent=fork.in_parent, after_in_child=fork.in_child
    )
