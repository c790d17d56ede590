"""Refusing a second thread, which would take the first one's replies."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])


def one_thread_at_a_time(method: F) -> F:
    """For a method of a class whose `_group` is its `WorkerGroup`. Threads may take turns."""

    @functools.wraps(method)
    def guarded(self: Any, *args: Any, **kwargs: Any) -> Any:
        in_use = self._group.in_use
        if not in_use.acquire(False):
            raise RuntimeError(
                f"Another thread is using this {type(self).__name__}, so `{method.__name__}` did "
                "nothing. Give each thread its own, or have them share a lock."
            )
        try:
            return method(self, *args, **kwargs)
        finally:
            in_use.release()

    return cast(F, guarded)
