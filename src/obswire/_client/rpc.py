"""Calling a keeper from another process, so that each RPC acts once.

When a connection breaks, Ray cannot tell whether an RPC has run, and sends it again until the
keeper responds or is dead. Each has an id, by which the keeper repeats its first response rather
than act twice. It keeps that response until the caller has acknowledged it.
"""

import math
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Concatenate, Generic, NamedTuple, ParamSpec, TypeVar

import ray

from obswire._client import acks
from obswire._errors import Broken, ObswireError
from obswire._shm.states import EndReason
from obswire._shm.waiting import Deadline, Get, Steps

T = TypeVar("T")
S = TypeVar("S")
P = ParamSpec("P")
F = TypeVar("F", bound=Callable[..., Any])

# Even a timeout of 0 allows a keeper this long to respond, if it has nothing to wait for.
RESPONSE_GRACE = 5.0

# The errors by which Ray says that an actor, its node or its owner is dead, or could never start.
_DEATHS = (
    ray.exceptions.ActorDiedError,
    ray.exceptions.ActorUnschedulableError,
    ray.exceptions.LocalRayletDiedError,
    ray.exceptions.NodeDiedError,
    ray.exceptions.ObjectLostError,
    ray.exceptions.OutOfMemoryError,
    ray.exceptions.RuntimeEnvSetupError,
    ray.exceptions.WorkerCrashedError,
)
_repeatable: set[object] = set()
_cancellable: set[object] = set()


def repeatable(method: F) -> F:
    """Mark a method that does no harm if it runs twice, so that its response need not be kept."""
    _repeatable.add(method)
    return method


def cancellable(method: F) -> F:
    """Mark a method that `ray.cancel` may stop. Any other that has begun runs to its end."""
    _cancellable.add(method)
    return method


class Envelope(NamedTuple):
    """What a keeper needs to know of an RPC, apart from its arguments."""

    name: str  # of the hosted channel
    method: str
    id: int | None  # None if it is repeatable
    is_cancellable: bool
    acks: list[int]  # the ids of earlier RPCs whose responses have arrived


@dataclass
class Rpc(Generic[T]):
    """A call to a keeper that is under way."""

    ref: ray.ObjectRef
    on_response: Callable[[], None] = lambda: None
    send_again: Callable[[], ray.ObjectRef] | None = None

    def result(self, seconds: float = math.inf) -> Steps[T]:
        """Its result, with its errors as if they had been raised here."""
        try:
            result: T = yield Get(self.ref, seconds)
        except ray.exceptions.TaskCancelledError:
            # Cancelling a task cancels its RPCs too, but this one may have taken a message.
            if self.send_again is None:
                raise
            self.ref = self.send_again()
            return (yield from self.result(seconds))
        except ray.exceptions.RayTaskError as error:
            self.on_response()
            if isinstance(error.cause, ObswireError):
                raise error.cause from None
            raise
        except _DEATHS as error:
            raise Broken(f"{EndReason.KEEPER_GONE} Ray says: {error}") from error
        self.on_response()
        return result

    def result_by(self, deadline: Deadline) -> Steps[T]:
        """`result`, for an RPC that waits no longer than until the deadline."""
        return self.result(max(deadline.left(), 0) + RESPONSE_GRACE)

    def ignore(self) -> None:
        """Do without the result. Ray would log an error that nobody has fetched."""
        self.ref.future()


@dataclass(frozen=True)
class KeeperClient(Generic[S]):
    """One channel in a keeper, as in `yield from owner.ask(OwnerCalls.stats).result()`."""

    actor: Any
    name: str

    def ask(
        self, method: Callable[Concatenate[S, P], Awaitable[T]], *args: P.args, **kwargs: P.kwargs
    ) -> Rpc[T]:
        """Start an RPC. It is made, once, whether or not anyone waits for its result."""
        rpc_id = None if method in _repeatable else secrets.randbits(63)
        unsent, is_cancellable = acks.current(), method in _cancellable
        envelope = Envelope(
            self.name, method.__name__, rpc_id, is_cancellable, unsent.take(self.actor)
        )
        send = partial(self.actor.dispatch.remote, envelope, *args, **kwargs)
        rpc = Rpc[T](send(), send_again=None if is_cancellable else send)
        if rpc_id is not None:
            rpc.on_response = partial(unsent.add, self.actor, rpc_id)
        return rpc
