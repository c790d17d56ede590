"""How code that waits learns that it runs in the thread of an `ow.prefetch`, and should stop.

When the loop is left, the thread's next wait raises `Abandoned`. Waits on a channel, a `Latest` or
a service do so by themselves. Any other wait must call `raise_if_abandoned` a few times a second.
"""

import threading
from contextvars import ContextVar
from dataclasses import dataclass, field


class Abandoned(KeyboardInterrupt):
    """Nobody wants this thread's next item. Code that is safe under Ctrl-C is safe under this."""


class OnDemand:
    """A source that reads what the loop changes, and so is asked only while the loop waits."""


@dataclass
class Consumer:
    """The loop that a prefetching thread works for."""

    thread: int = field(default_factory=threading.get_ident)
    has_left: bool = False
    is_told: bool = False
    """Whether `Abandoned` was raised. That happens once, so that cleaning up can still wait."""


consumer: ContextVar[Consumer | None] = ContextVar("consumer", default=None)


def raise_if_abandoned() -> None:
    loop = consumer.get()
    if loop is not None and loop.has_left and not loop.is_told:
        loop.is_told = True
        raise Abandoned


def acting_thread() -> int:
    """The id of this thread, or of the one that it prefetches for."""
    loop = consumer.get()
    return threading.get_ident() if loop is None else loop.thread
