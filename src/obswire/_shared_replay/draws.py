"""Making draws: one at a time or ahead of a loop, from one shard or from several."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple, Self

import numpy as np

from obswire._api.service import Call
from obswire._batch.joining import concat_columns
from obswire._errors import Broken, Closed, Empty, ShapeError
from obswire._prefetching import raise_if_abandoned
from obswire._replay.adding import batch_rows
from obswire._replay.draws import Draw, NStep
from obswire._replay.shards import Masses, join_unlike
from obswire._shared_replay.client import Client, NotYet
from obswire._shared_replay.deadlock import Caller
from obswire._shared_replay.messages import POLL
from obswire._shared_replay.writer import Writer
from obswire._shm.waiting import Await, Deadline, threads
from obswire._tree.tree import map_leaves

_PAUSE = 0.01  # Seconds before another try, when no step or sequence could be drawn.

Making = Generator[Call, Any, Draw]
"""Yields each call that a draw must wait for, and is sent its result."""


class DrawTerms(NamedTuple):
    """The arguments of a draw, checked."""

    n: int
    beta: float
    n_step: NStep | None
    length: int | None
    pad: bool


def draw(client: Client, writer: Writer, terms: DrawTerms, deadline: Deadline) -> Draw:
    caller = writer.caller(deadline)
    while True:
        token = writer.new_number()
        try:
            with _refunding(client, token):
                permit = writer.call_after_writes(
                    deadline, "draw", token, *terms, False, caller=caller
                )
                return _Pending(client, _from_permit(client, terms, permit)).result(deadline)
        except (NotYet, Empty) as reason:
            if deadline.left() <= 0:
                raise _no_draw(deadline, reason) from None
        time.sleep(_PAUSE)


class Draws:
    """What `SharedReplay.draws` returns. It serves `for`, `async for` and `next`."""

    def __init__(
        self, client: Client, writer: Writer, terms: DrawTerms, prefetch: int, timeout: float | None
    ) -> None:
        self._client, self._writer, self._terms = client, writer, terms
        self._prefetch, self._timeout = prefetch, Deadline(timeout).timeout
        self._ahead: deque[_Pending] = deque()
        self._attempt: Future[Draw | Exception] | None = None
        self._end: Closed | None = None

    def __iter__(self) -> Self:
        return self

    __aiter__ = __iter__

    def __next__(self) -> Draw:
        deadline, start = Deadline(self._timeout), time.monotonic()
        caller = self._writer.caller(deadline)
        while not isinstance(outcome := self._try(deadline, start, caller), Draw):
            if isinstance(outcome, Closed):
                raise StopIteration
            raise_if_abandoned()
            if deadline.left() <= 0:
                raise _no_draw(deadline, outcome)
        return outcome

    async def __anext__(self) -> Draw:
        deadline, start = Deadline(self._timeout), time.monotonic()
        caller = self._writer.caller(deadline)
        while True:
            # An attempt that outlives a cancellation gives its draw to the next call.
            if self._attempt is None:
                self._attempt = threads.submit(self._try, deadline, start, caller)
            await asyncio.sleep(0)
            try:
                outcome = await Await(self._attempt).wait_async()
            except Exception:
                self._attempt = None
                raise
            self._attempt = None
            if isinstance(outcome, Draw):
                return outcome
            if isinstance(outcome, Closed):
                raise StopAsyncIteration
            if deadline.left() <= 0:
                raise _no_draw(deadline, outcome)

    def _try(self, deadline: Deadline, start: float, caller: Caller) -> Draw | Exception:
        """The next draw, or why there is none."""
        self._writer.raise_refusal()
        if not self._ahead:
            if self._end is not None:
                return self._end
            self._ask(deadline.left(), time.monotonic() - start, caller)
        pending = self._ahead.popleft()
        try:
            drawn = pending.result(deadline)
        except Closed as end:  # Those behind it may have been allowed earlier.
            self._end = end
            return self._try(deadline, start, caller)
        except NotYet as reason:
            return reason
        except Empty as reason:
            time.sleep(_PAUSE)
            return reason
        if len(self._client.parts.shards) > 1:
            for pending in self._ahead:
                pending.advance()
        with contextlib.suppress(Broken):  # The next call raises it.
            while self._end is None and len(self._ahead) < self._prefetch:
                self._ask(POLL, 0.0, None)
        return drawn

    def _ask(self, seconds: float, waited: float, caller: Caller | None) -> None:
        client, token = self._client, self._writer.new_number()
        args = token, *self._terms, True
        call = client.submit_held("draw", args, seconds, waited, None, caller)
        self._ahead.append(_Pending(client, _from_call(client, self._terms, token, call)))


class _Pending:
    """A draw that is being made."""

    def __init__(self, client: Client, making: Making) -> None:
        self._client, self._making = client, making
        self._call: Call | None = None
        self._outcome: Draw | Exception | None = None
        self._step(None)

    def advance(self) -> None:
        """Go as far as is possible without waiting."""
        while self._call is not None and self._client.is_ready(self._call):
            self._step(None)

    def result(self, deadline: Deadline) -> Draw:
        while self._outcome is None:
            self._step(deadline)
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self._outcome

    def _step(self, deadline: Deadline | None) -> None:
        call, self._call = self._call, None
        try:
            try:
                result = None if call is None else self._client.result(call, deadline)
            except Exception as error:
                self._call = self._making.throw(error)
            else:
                self._call = self._making.send(result)
        except StopIteration as end:
            self._outcome = end.value
        except Exception as error:
            self._outcome = error


@contextlib.contextmanager
def _refunding(client: Client, token: int) -> Iterator[None]:
    """A draw that fails in this block does not count, whether or not the coordinator allowed it."""
    try:
        yield
    except (Broken, Closed):
        raise
    except (NotYet, KeyboardInterrupt):  # Neither may wait for a store that does not answer.
        client.notify("refund", token, False)
        raise
    except Exception as error:
        client.call(0, "refund", token, isinstance(error, Empty))
        raise


def _from_call(client: Client, terms: DrawTerms, token: int, call: Call) -> Making:
    with _refunding(client, token):
        return (yield from _from_permit(client, terms, (yield call)))


def _from_permit(client: Client, terms: DrawTerms, permit: Any) -> Making:
    """Make the draw that the coordinator has allowed. See `Coordinator.draw`."""
    if len(client.parts.shards) == 1:
        return _as_draw(permit)
    seed, masses = permit
    return (yield from _from_shards(client, terms, seed, [Masses(*each) for each in masses]))


def _from_shards(client: Client, terms: DrawTerms, seed: int, masses: list[Masses]) -> Making:
    """Each row comes from a shard that is chosen by its share of the mass, as in one buffer."""
    n, beta, n_step, length, pad = terms
    count, random = len(masses), np.random.default_rng(seed)
    totals = np.array([each.total for each in masses])
    is_whole = length is not None and not pad  # Otherwise every step can begin a window.
    if is_whole:
        calls = [client.submit(shard, "sequence_mass", length, n_step) for shard in range(count)]
        for shard, call in enumerate(calls):
            totals[shard] = yield call
    if not totals.any():
        wanted = f"{length} steps in a row" if is_whole else "step"
        raise Empty(f"the replay has no {wanted} with a priority above 0")
    sizes = random.multinomial(n, totals / totals.sum()).tolist()
    asked = [shard for shard, size in enumerate(sizes) if size] or [int(totals.argmax())]
    calls = [client.submit(shard, "part", sizes[shard], *terms[1:]) for shard in asked]
    parts, leasts = [], [each.least for each in masses]
    for shard, call in zip(asked, calls, strict=True):
        part = yield call
        parts.append(_as_draw(part))
        leasts[shard] = part[-1]
    for shard, part in zip(asked, parts, strict=True):
        part.ids = part.ids * count + shard
        part.weights = part.weights * np.float32((min(leasts) / leasts[shard]) ** beta)
    return parts[0] if len(parts) == 1 else _shuffled(client, parts, random.permutation(n), length)


def _shuffled(client: Client, parts: list[Draw], rows: Any, length: int | None) -> Draw:
    def join(pieces: list[Any]) -> Any:
        return map_leaves(lambda leaf: None if leaf is None else leaf[rows], concat_columns(pieces))

    ids, weights, discounts, mask = join([(p.ids, p.weights, p.discounts, p.mask) for p in parts])
    try:
        value = join([part.value for part in parts])
    except ShapeError:
        steps = rows if length is None else rows[:, np.newaxis] * length + np.arange(length)
        lengths = None if mask is None else mask.sum(axis=1)
        value = join_unlike([part.value for part in parts], steps, client.parts.options, lengths)
    return Draw(value, ids, weights, discounts, mask)


def all_steps(client: Client) -> Any:
    """One batch of the steps held now, shard after shard, apart from any that leave meanwhile."""
    parts = []
    for shard in range(len(client.parts.shards)):
        ids = None
        while ids is None or ids:
            batch, ids = client.call(shard, "steps_among", ids)
            parts += [] if batch is None else [batch]
    rows = np.arange(sum(map(batch_rows, parts)))
    return join_unlike(parts, rows, client.parts.options) if parts else {}


def _as_draw(part: Any) -> Draw:
    return Draw(*part[:-1])


def _no_draw(deadline: Deadline, reason: Exception) -> Empty:
    want = "" if isinstance(reason, NotYet) else "steps: "
    return Empty(f"No draw was made within {deadline.timeout:g} s, for want of {want}{reason}.")
