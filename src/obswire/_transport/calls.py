"""Calling a keeper from another process, with checked types.

A keeper serves many channels, each by an object called a site. The protocols here declare the
calls that a site answers, and `obswire._keepers` implements them.

When a connection breaks, Ray cannot tell whether a call has run, and sends it again until the
keeper answers or is dead. Each call has an id, by which the keeper repeats its first answer rather
than act twice. It keeps that answer until the caller's receipt comes.
"""

import math
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Concatenate, Generic, NamedTuple, ParamSpec, Protocol, TypeVar

import ray

from obswire._errors import Broken, ObswireError
from obswire._transport import receipts
from obswire._transport.address import ArenaRef
from obswire._transport.bundles import Bundle
from obswire._transport.messages import Encoded
from obswire._transport.port import Counts
from obswire._transport.states import Fate, Flag
from obswire._transport.stats import Census, Stats
from obswire._transport.waiting import Deadline, Get, Steps

T = TypeVar("T")
S = TypeVar("S")
P = ParamSpec("P")
F = TypeVar("F", bound=Callable[..., Any])

# Even a timeout of 0 allows a keeper this long to answer what it need not wait for.
ANSWER_GRACE = 5.0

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


def repeatable(method: F) -> F:
    """Mark a call that does no harm if it runs twice, so that its answer need not be kept."""
    _repeatable.add(method)
    return method


class Rerouted(Exception):
    """This node can have no arena any more, and nothing was done. The proxy takes over."""


class SiteCalls(Protocol):
    """What a channel's site on any node answers."""

    @repeatable
    async def arena_ref(self) -> ArenaRef: ...

    @repeatable
    async def sees(self, generation: int, pid: int) -> bool:
        """Whether the row that a process wrote on joining shows here: is the memory shared?"""

    @repeatable
    async def grow(self, generation: int, size: int) -> bool:
        """Move to a larger arena for a message of `size` bytes. False if that cannot be done."""

    async def pin(self, token: int, handles: list[Any]) -> None:
        """Hold the Ray handles in a message, until no block has its token."""

    @repeatable
    async def pinned(self, token: int) -> list[Any] | None: ...

    @repeatable
    async def doze(self, generation: int, bell: tuple[int, int, bool, int], seconds: float) -> None:
        """Sleep for a task, which gives up its CPU while it waits for the answer."""

    @repeatable
    async def raise_flags(self, flags: Flag) -> None: ...

    @repeatable
    async def census(self) -> Census: ...

    @repeatable
    async def destroy(self) -> None: ...


class HomeCalls(SiteCalls, Protocol):
    """What only the site on the channel's own node answers."""

    @repeatable
    async def arena_on(self, node: str) -> ArenaRef | None:
        """That node's arena, which is made whenever it has none. None means: use the proxy."""

    @repeatable
    async def note_counts(self, site: str, sent: int, dropped: int) -> None:
        """A sender's last sight of an outpost that has ended, so that its losses are counted."""

    @repeatable
    async def close(self) -> None: ...

    async def close_after(self, refs: list[ray.ObjectRef], ignore_failures: bool) -> bool:
        """False if it was called before."""

    @repeatable
    async def failure(self) -> bytes: ...

    @repeatable
    async def stats(self) -> Stats: ...

    async def export_metrics(self, label: str, interval: float) -> None: ...

    # These do the work of a `Port` for a proxy. None or False means "not now".

    async def send(
        self, message: Encoded, seconds: float, caller: int = 0, will_return: bool = False
    ) -> int | None:
        """If the caller will return to wait again, its place in line is kept for it."""

    async def send_all(self, messages: list[Encoded]) -> bool: ...

    async def receive(self, limit: int) -> Bundle | None:
        """This never waits, or it could take a message for a caller that has died meanwhile."""

    async def receive_all(self, count: int) -> list[Encoded] | None: ...

    @repeatable
    async def wait_for_message(self, seconds: float) -> bool: ...

    @repeatable
    async def newest(self, newer_than: int, seconds: float) -> Encoded | None: ...

    @repeatable
    async def counts(self) -> Counts: ...


class Envelope(NamedTuple):
    """What a keeper needs to know of a call, apart from its arguments."""

    site: str
    method: str
    call: int | None  # its id, unless it is repeatable
    receipts: list[int]  # the ids of earlier calls whose answers have arrived


@dataclass(frozen=True)
class Request(Generic[T]):
    """A call to a keeper that is under way."""

    ref: ray.ObjectRef
    on_answer: Callable[[], None] = lambda: None

    def answer(self, seconds: float = math.inf) -> Steps[T]:
        """Its result, with its errors as if they had been raised here."""
        try:
            result: T = yield Get(self.ref, seconds)
        except ray.exceptions.RayTaskError as error:
            self.on_answer()
            if isinstance(error.cause, ObswireError):
                raise error.cause from None
            raise
        except _DEATHS as error:
            raise Broken(f"{Fate.KEEPER_GONE} Ray says: {error}") from error
        self.on_answer()
        return result

    def ignore(self) -> None:
        """Do without the answer. Ray would log an error that nobody has fetched."""
        self.ref.future()

    def answer_by(self, deadline: Deadline) -> Steps[T]:
        """`answer`, for a call that the keeper can answer at once."""
        return self.answer(max(deadline.left(), ANSWER_GRACE))


@dataclass(frozen=True)
class KeeperClient(Generic[S]):
    """One site of a keeper, as in `yield from home.ask(HomeCalls.stats).answer()`."""

    actor: Any
    site: str

    def ask(
        self, method: Callable[Concatenate[S, P], Awaitable[T]], *args: P.args, **kwargs: P.kwargs
    ) -> Request[T]:
        """Start a call. It is made, once, whether or not anyone waits for the answer."""
        call = None if method in _repeatable else secrets.randbits(63)
        unsent = receipts.current()
        envelope = Envelope(self.site, method.__name__, call, unsent.take(self.actor))
        ref = self.actor.dispatch.remote(envelope, *args, **kwargs)
        return Request(ref) if call is None else Request(ref, partial(unsent.add, self.actor, call))
