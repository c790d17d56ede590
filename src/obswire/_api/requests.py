"""The service, as its servers see it."""

import asyncio
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from obswire._batch.requests import UNREADABLE, Likeness
from obswire._errors import Closed
from obswire._shm import native
from obswire._shm.messages import Received
from obswire._shm.port import ServicePort
from obswire._shm.replies import pickled_error
from obswire._shm.waiting import Deadline, Steps, run, run_async
from obswire._wire.native import Unstacker, decode, pack

if TYPE_CHECKING:
    from obswire._api.service import Service

_SHORT_ERROR = 2000  # characters, which fit in the smallest service
_LOOK_AHEAD = 32  # calls that are looked at beyond a group, once unlike ones have been passed over
MOST_CALLS = 2**31


class Requests:
    """A group of calls, to be answered once: by `reply` or by `fail`.

    If it is unanswered when its loop moves on or ends, its callers get `Unanswered`.

    Attributes:
        value: The requests, stacked as by `ow.stack`, in private memory.
    """

    __slots__ = ("__weakref__", "_group", "_is_deferred", "_length", "_port", "_service", "value")

    def __init__(self, service: "Service", port: ServicePort, group: Any) -> None:
        self._service, self._port, self._group = service, port, group
        self._length, self._is_deferred = 0, False
        self.value: Any = None

    def __len__(self) -> int:
        return self._length

    def __repr__(self) -> str:
        state = "ended" if self._group is None else "unanswered"
        return f"<Requests: {self._length} {state}>"

    def __reduce__(self) -> Any:
        raise TypeError("A group of calls stays in its server. Send its `value` instead.")

    def reply(self, columns: Any) -> None:
        """Send row `i` of every leaf of `columns` to caller `i`. Leaves are arrays or tensors.

        A `Sequences` gives each caller its own sequence. A list that could be rows or columns is
        read as in this server's earlier replies.

        Raises:
            ShapeError: A leaf has not one row for each call. Nothing was sent, so try again.
            TooLarge: A row is too large for the capacity or the object store. Nothing was sent.
            Broken: The service is gone.
        """
        group = self._unanswered()
        rows = Unstacker(columns, self._length, self._service._replies)
        if not group.reply(rows):
            self._service._check_size(rows.largest())
            run(self._port.answer(group, rows, failed=False))
        self._group = None

    def fail(self, error: BaseException) -> None:
        """Have each caller raise `Unanswered`, caused by `error`. The service goes on."""
        if not isinstance(error, BaseException):
            raise TypeError(f"`fail` takes an exception, not a {type(error).__name__}.")
        run(_fail(self._service, self._port, self._unanswered(), error))
        self._group = None

    def defer(self) -> Self:
        """Keep the group past its turn of the loop, to answer it later or in another thread.

        Its callers then wait until it is answered, or until nothing refers to it.

        Example:
            >>> for group in service.requests(64):
            ...     pool.submit(answer, group.defer())
        """
        self._unanswered()
        self._is_deferred = True
        return self

    def _end_turn(self) -> None:
        if (group := self._group) is not None and not self._is_deferred:
            self._group = None
            group.drop_all()

    def _unanswered(self) -> Any:
        if self._group is None:
            raise RuntimeError(
                "These calls have been answered already, or their loop has moved on and they have "
                "failed. To answer a group later, call `group.defer()` in the loop."
            )
        return self._group


class Terms(NamedTuple):
    """The arguments of `Service.requests`, checked."""

    most: int
    wait: float
    likeness: Likeness
    has_optional: bool
    has_ragged: bool


class RequestGroups:
    """What `Service.requests` returns. It serves `for`, `async for` and `next`."""

    def __init__(self, service: "Service", terms: Terms) -> None:
        self._service, self._terms = service, terms
        self._last: Callable[[], Requests | None] = lambda: None

    def __iter__(self) -> "RequestGroups":
        return _Loop(self._service, self._terms)

    __aiter__ = __iter__

    def __next__(self) -> Requests:
        self._end_turn()
        service, group = self._service, self._new_group()
        requests = Requests(service, service._local, group)  # now, while no caller waits for it
        if group.take_soon(service._inbox) and group.messages is None:
            return self._hand_out(requests, group.value)
        try:
            return run(self._take(group))
        except Closed:
            raise StopIteration from None

    async def __anext__(self) -> Requests:
        self._end_turn()
        await asyncio.sleep(0)
        try:
            return await run_async(self._take(self._new_group()))
        except Closed:
            raise StopAsyncIteration from None

    def _end_turn(self) -> None:
        if (last := self._last()) is not None:
            last._end_turn()

    def _new_group(self) -> native.Group:
        service, terms = self._service, self._terms
        group = native.Group(service._unreleased, terms.most, terms.wait, service._window)
        group.stacks, group.is_lenient = not terms.has_ragged, terms.has_optional
        return group

    def _hand_out(self, requests: Requests, value: Any) -> Requests:
        group = requests._group
        requests.value, requests._length = value, (length := len(group))
        # Looking at a long queue for each small group would take quadratic time.
        if group.has_returned:
            self._service._window = 2 * length + _LOOK_AHEAD
        elif length == self._service._window:
            self._service._window = min(2 * length, MOST_CALLS)
        self._last = weakref.ref(requests)
        return requests

    def _take(self, empty_or_taken: native.Group) -> Steps[Requests]:
        def work(port: ServicePort) -> Steps[Requests]:
            group = empty_or_taken
            while True:
                taken = group if len(group) else (yield from port.take(group))
                if taken.value is not None:
                    return self._hand_out(Requests(self._service, port, taken), taken.value)
                if (requests := (yield from self._stack_decoded(port, taken))) is not None:
                    return requests
                group = self._new_group()

        return self._service._read(Deadline(None), work)

    def _stack_decoded(self, port: ServicePort, group: Any) -> Steps[Requests | None]:
        """Stack the calls that are like the first. If even that cannot be read, it alone fails."""
        try:
            requests = yield from port.requests_in(group)
        except BaseException:
            if isinstance(group, native.Group):
                group.keep_only(())
            raise
        try:
            indices, value = _stack_like_first(requests, self._terms.likeness)
        except Exception as error:
            yield from port.keep_only(group, [0])
            yield from _fail(self._service, port, group, error)
            return None
        yield from port.keep_only(group, indices)
        return self._hand_out(Requests(self._service, port, group), value)


class _Loop(RequestGroups):
    """The iterator of one `for` statement. Python frees it when that ends, however it does."""

    def __init__(self, service: "Service", terms: Terms) -> None:
        super().__init__(service, terms)
        service._upkeep.loops.add(self)

    def __iter__(self) -> Self:
        return self

    __aiter__ = __iter__

    def __del__(self) -> None:
        self._end_turn()


def _stack_like_first(requests: list[Received], likeness: Likeness) -> tuple[list[int], Any]:
    """The indices of the requests that are like the first, and their stacked value."""
    first, *others = requests
    values = [decode(first.buffer, first.handles), *map(_decoded, others)]
    return likeness.stack_like_first(values, [native.sender_of(each.buffer) for each in requests])


def _decoded(request: Received) -> Any:
    try:
        return decode(request.buffer, request.handles)
    except Exception:  # it will fail by itself, when it is the first
        return UNREADABLE


def _fail(service: "Service", port: ServicePort, group: Any, error: BaseException) -> Steps[None]:
    reply = pack(pickled_error(error))
    if reply.size > service.max_message_size:
        reply = pack(pickled_error(RuntimeError(repr(error)[:_SHORT_ERROR])))
    return port.answer(group, [reply] * len(group), failed=True)
