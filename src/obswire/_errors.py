"""The exceptions and the warning that obswire raises."""

import queue
from typing import Any


class ObswireError(Exception):
    """Base of every error that obswire defines."""


class Full(ObswireError, queue.Full, TimeoutError):
    """There was no room before the timeout. Nothing was sent."""


class Empty(ObswireError, queue.Empty, TimeoutError):
    """Nothing arrived before the timeout."""


class Closed(ObswireError):
    """The channel was closed in good order: no more can be sent, and all was received."""


class Broken(ObswireError):
    """The channel is gone, or a task given to `close_after` failed."""


class Unanswered(ObswireError):
    """A call's server failed it, dropped it, or died. The service goes on."""


class Released(ObswireError):
    """A batch or a slot was used after its lease ended."""


class TooLarge(ObswireError, ValueError):
    """A message is over a limit on its size, depth or number of leaves. Nothing was sent."""


class CapacityError(ObswireError):
    """The memory asked for is more than the store or the machine can safely give."""


class ShapeError(ObswireError, ValueError):
    """Keys, shapes or lengths that must agree do not.

    Attributes:
        consumed: Private copies of the items that `stack` or `concat` had taken from their
            iterable, the offending one last. Empty when the error comes from elsewhere.
    """

    def __init__(self, message: str, consumed: list[Any] | None = None) -> None:
        super().__init__(message)
        self.consumed = [] if consumed is None else consumed


class NoItems(ShapeError, Closed):
    """`stack` or `concat` was given nothing, as by a channel that is closed and empty."""


class RetentionWarning(UserWarning):
    """Kept views crowd a channel, so `receive` has begun to hand out copies."""
