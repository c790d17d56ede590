"""Keeping a call whole: against a second thread, and against Ctrl-C.

A second thread would take the first one's replies, so it is refused. Ctrl-C is held back until the
call waits for workers or ends, so it never finds a command half sent or a result half taken.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])


def in_turn(method: F) -> F:
    """For a method of a class whose `_group` is its `WorkerGroup`. Threads may take turns."""

    @functools.wraps(method)
    def guarded(self: Any, *args: Any, **kwargs: Any) -> Any:
        turns = self._group.turns
        try:
            return turns.run(method, self, args, kwargs)
        except (KeyboardInterrupt, SystemExit):
            if turns.undo is not None:
                turns.undo()
            raise
        finally:
            turns.undo = None  # it refers to the owner, which could then never be collected

    return cast(F, guarded)
