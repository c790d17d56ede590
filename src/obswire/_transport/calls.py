"""Calling a keeper from another process, with checked types.

A keeper serves many channels, each by an object called a site. The protocols here declare the
calls that a site answers, and `obswire._keepers` implements them.
"""

import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, TypeVar

import ray

from obswire._errors import Broken, ObswireError
from obswire._transport.address import ArenaRef
from obswire._transport.messages import Encoded
from obswire._transport.port import Counts
from obswire._transport.states import Fate, Flag
from obswire._transport.stats import Census, Stats
from obswire._transport.waiting import Deadline, Get, Steps

T = TypeVar("T")
S = TypeVar("S")
P = ParamSpec("P")

# Even a timeout of 0 allows a keeper this long to answer what it need not wait for.
ANSWER_GRACE = 5.0


class SiteCalls(Protocol):
    """What a channel's site on any node answers."""

    async def arena_ref(self) -> ArenaRef: ...

    async def sees(self, generation: int, pid: int) -> bool:
        """Whether the row that a process wrote on joining shows here: is the memory shared?"""

    async def grow(self, generation: int, size: int) -> bool:
        """Move to a larger arena for a message of `size` bytes. False if that cannot be done."""

    async def pin(self, token: int, handles: list[Any]) -> None:
        """Hold the Ray handles in a message, until no block has its token."""

    async def pinned(self, token: int) -> list[Any] | None: ...

    async def doze(self, generation: int, bell: tuple[int, int, bool, int], seconds: float) -> None:
        """Sleep for a task, which gives up its CPU while it waits for the answer."""

    async def raise_flags(self, flags: Flag) -> None: ...

    async def census(self) -> Census: ...

    async def destroy(self) -> None: ...


class HomeCalls(SiteCalls, Protocol):
    """What only the site on the channel's own node answers."""

    async def arena_on(self, node: str) -> ArenaRef:
        """That node's arena, which is made on first use, and again if it was lost."""

    async def close(self) -> None: ...

    async def close_after(self, refs: list[ray.ObjectRef], ignore_failures: bool) -> bool:
        """False if it was called before."""

    async def failure(self) -> bytes: ...

    async def stats(self) -> Stats: ...

    async def export_metrics(self, label: str, interval: float) -> None: ...

    # These do the work of a `Port` for a proxy. None or False means "not now".

    async def send(self, message: Encoded, seconds: float) -> int | None: ...

    async def send_all(self, messages: list[Encoded]) -> bool: ...

    async def receive(self) -> Encoded | None:
        """This never waits, or it could take a message for a caller that has died meanwhile."""

    async def receive_all(self, count: int) -> list[Encoded] | None: ...

    async def wait_for_message(self, seconds: float) -> bool: ...

    async def newest(self, newer_than: int, seconds: float) -> Encoded | None: ...

    async def counts(self) -> Counts: ...


@dataclass(frozen=True)
class Request(Generic[T]):
    """A call to a keeper that is under way."""

    ref: ray.ObjectRef

    def answer(self, seconds: float = math.inf) -> Steps[T]:
        """Its result, with its errors as if they had been raised here."""
        try:
            result: T = yield Get(self.ref, seconds)
        except ray.exceptions.TaskCancelledError:
            raise  # it is our own task that was cancelled
        except ray.exceptions.RayError as error:
            cause = getattr(error, "cause", None)
            if isinstance(cause, ObswireError):
                raise cause from None
            if isinstance(error, ray.exceptions.RayTaskError):
                raise
            raise Broken(Fate.KEEPER_GONE) from error
        return result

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
        return Request(self.actor.dispatch.remote(self.site, method.__name__, *args, **kwargs))
