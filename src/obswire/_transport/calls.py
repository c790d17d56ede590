"""Calling a keeper from another process."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ray

from obswire._errors import Broken, ObswireError
from obswire._transport import native
from obswire._transport.waiting import Call, Deadline, Steps

# Even a timeout of 0 allows a keeper this long to answer what it need not wait for.
ANSWER_GRACE = 5.0

KEEPER_GONE = (
    "The channel is gone: it was destroyed, or the process that created it ended, or its keeper "
    "actor or that actor's node died. Create channels in a process that outlives their users."
)


def answer(ref: ray.ObjectRef, seconds: float = math.inf) -> Steps[Any]:
    """The result of a call to a keeper, with its errors as if they had been raised here."""
    try:
        return (yield Call(ref, seconds))
    except ray.exceptions.TaskCancelledError:
        raise  # it is our own task that was cancelled
    except ray.exceptions.RayError as error:
        cause = getattr(error, "cause", None)
        if isinstance(cause, ObswireError):
            raise cause from None
        if isinstance(error, ray.exceptions.RayTaskError):
            raise
        raise Broken(KEEPER_GONE) from error


@dataclass(frozen=True)
class RemoteKeeper:
    """A port's keeper, when that is another process."""

    actor: Any

    def pin(self, token: int, handles: list[Any], deadline: Deadline) -> Steps[None]:
        return answer(self.actor.pin.remote(token, handles), _patience(deadline))

    def pinned(self, token: int, deadline: Deadline) -> Steps[list[Any] | None]:
        return answer(self.actor.pinned.remote(token), _patience(deadline))

    def dozer(self, wait: native.Wait) -> Callable[[], ray.ObjectRef]:
        return lambda: self.actor.doze.remote(wait.bell)


def _patience(deadline: Deadline) -> float:
    return max(deadline.left(), ANSWER_GRACE)
