"""Calling the stores of a shared replay, and saying why that is no longer possible."""

import contextlib
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NoReturn

from obswire._api.service import Call
from obswire._errors import Broken, Closed, Empty, ObswireError, Unanswered
from obswire._ray import unpickling
from obswire._shared_replay.deadlock import Caller
from obswire._shared_replay.messages import POLL, Mark, Parts, ReplyKind, Request, request
from obswire._shm.waiting import Deadline

GONE = (Broken, Closed)
GRACE = 1.0  # Seconds for a store's answer to come back, however short the timeout.
_PATIENCE = 10.0  # Seconds for Ray to say why a store has died.
_MOST_UNAWAITED = 16


class NotYet(Exception):
    """A call could not be served in time. Its text says what it was waiting for."""


class Lost(NotYet):
    """A call was lost, as with this node's keeper. It may have been served.

    So each method of a store is written to bear being called twice.
    """


class Client:
    def __init__(self, parts: Parts) -> None:
        self.parts = parts
        self._unawaited: deque[Call] = deque(maxlen=_MOST_UNAWAITED)  # Dropping one withdraws it.

    def submit(self, shard: int, method: str | Request, *args: Any) -> Call:
        value = request(method, *args) if isinstance(method, str) else method
        try:
            return self.parts.shards[shard].calls.submit(value)
        except GONE as error:
            self.raise_broken(error)

    def notify(self, method: str, *args: Any) -> None:
        """Call the coordinator, and do not wait for its answer."""
        self._unawaited.append(self.submit(0, method, *args))

    def submit_held(
        self,
        method: str,
        args: tuple[Any, ...],
        seconds: float,
        waited: float,
        mark: Mark | None,
        caller: Caller | None,
    ) -> Call:
        """A call that the coordinator serves after `mark`, and holds for up to `seconds`."""
        # Plain tuples, since naming their classes would take longer than all the rest.
        terms = mark and tuple(mark), caller and tuple(caller)
        return self.submit(0, "hold", max(min(seconds, POLL), 0), waited, *terms, method, args)

    def is_ready(self, call: Call) -> bool:
        try:
            call.result(0)
        except Empty:
            return False
        except ObswireError:
            pass
        return True

    def result(self, call: Call, deadline: Deadline | None = None) -> Any:
        """What the store's method returned or raised. After `NotYet`, the call has ended."""
        try:
            outcome, value = call.result(None if deadline is None else _with_grace(deadline))
        except Empty:
            raise NotYet("a shard that does not answer, as during a save") from None
        except Unanswered as error:  # If the store has died, the next call finds that out.
            raise Lost("an answer, since the call was lost on its way") from error
        except GONE as error:
            self.raise_broken(error)
        if outcome == ReplyKind.DONE:
            return value
        raise NotYet(value) if outcome == ReplyKind.LATER else unpickling.loads(value)

    def call(self, shard: int, method: str, *args: Any) -> Any:
        while True:
            with contextlib.suppress(Lost):
                return self.result(self.submit(shard, method, *args))

    def wait_for(
        self,
        deadline: Deadline,
        method: str,
        arguments: Callable[[], tuple[Any, ...]],
        caller: Caller | None,
        send_mark: Callable[[], Mark | None] = lambda: None,
    ) -> Any:
        """Call a method of the coordinator again and again, until it is served.

        Raises:
            NotYet: The deadline has passed.
        """
        start = time.monotonic()
        while True:
            mark, waited = send_mark(), time.monotonic() - start
            call = self.submit_held(method, arguments(), deadline.left(), waited, mark, caller)
            try:
                return self.result(call, deadline)
            except NotYet:
                if deadline.left() <= 0:
                    raise

    def raise_if_dead(self, error: Exception) -> None:
        """For a sender that has found a channel closed, as it also is when a store dies."""
        if not self.call(0, "is_closed"):
            self.raise_broken(error)

    def raise_broken(self, error: Exception) -> NoReturn:
        """Raise `Broken`, caused by Ray's error if a store has died."""
        cause = None
        try:
            self.parts.deaths.receive(timeout=_PATIENCE)
        except (Broken, Closed, Empty) as ended:
            cause = ended.__cause__
        if cause is None:
            raise Broken(f"This shared replay is gone. {error}") from error
        raise Broken(
            "A shard of this shared replay has died, with all its steps. Make a new one, as by "
            f"`SharedReplay.load`. Ray's error:\n{cause}"
        ) from cause


def _with_grace(deadline: Deadline) -> float:
    return max(deadline.left(), 0) + GRACE
