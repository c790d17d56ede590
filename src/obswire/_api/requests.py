"""The service, as its servers see it."""

import asyncio
import dis
import sys
import weakref
from collections.abc import Awaitable, Callable
from types import FrameType
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from obswire._codec.native import Unstacker, decode, pack
from obswire._errors import Closed
from obswire._keepers import tasks
from obswire._transport import native
from obswire._transport.desk import Desk
from obswire._transport.messages import Received
from obswire._transport.port import Port
from obswire._transport.waiting import Deadline, Steps, run, run_async
from obswire._values.combine import stack
from obswire._values.tree import children

if TYPE_CHECKING:
    from obswire._api.service import Service

_LOOP_STEPS = (dis.opmap["FOR_ITER"], dis.opmap["GET_ANEXT"])
_SHORT_ERROR = 2000  # characters, which fit in the smallest service


class Requests:
    """A group of calls, to be answered once: by `reply` or by `fail`, in any thread, at any time.

    If it is dropped unanswered, its callers get `Unanswered`.

    Attributes:
        value: The requests, stacked as by `ow.stack`, in private memory.
    """

    __slots__ = ("__weakref__", "_desk", "_group", "_length", "_service", "value")

    def __init__(self, service: "Service", desk: Desk, group: Any, value: Any) -> None:
        self._service, self._desk, self._group = service, desk, group
        self._length, self.value = len(group), value

    def __len__(self) -> int:
        return self._length

    def __repr__(self) -> str:
        state = "answered" if self._group is None else "unanswered"
        return f"<Requests: {self._length} {state}>"

    def __reduce__(self) -> Any:
        raise TypeError("A group of calls stays in its server. Send its `value` instead.")

    def reply(self, columns: Any) -> None:
        """Send row `i` of every leaf of `columns` to caller `i`. Leaves are arrays or tensors.

        Raises:
            ShapeError: A leaf has not one row for each call. Nothing was sent, so try again.
            TooLarge: A row is too large for the capacity or the object store. Nothing was sent.
            Broken: The service is gone.
        """
        group = self._unanswered()
        rows = Unstacker(columns, self._length)
        if not group.reply(rows):
            self._service._check_size(rows.largest())
            run(self._desk.answer(group, rows, failed=False))
        self._group = None

    def fail(self, error: BaseException) -> None:
        """Have each caller raise `Unanswered`, caused by `error`. The service goes on."""
        if not isinstance(error, BaseException):
            raise TypeError(f"`fail` takes an exception, not a {type(error).__name__}.")
        run(_fail(self._service, self._desk, self._unanswered(), error))
        self._group = None

    def _unanswered(self) -> Any:
        if self._group is None:
            raise RuntimeError(
                "These calls have been answered already, or the loop has moved on without them."
            )
        return self._group


class RequestGroups:
    """What `Service.requests` returns. It serves both `for` and `async for`."""

    def __init__(self, service: "Service", most: int, wait: float) -> None:
        self._service, self._most, self._wait = service, most, wait
        self._last: Callable[[], Requests | None] = lambda: None

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __next__(self) -> Requests:
        service = self._service
        if getattr(self._last(), "_group", None) is not None:
            self._drop_if_passed_over(sys._getframe(1))
        group = native.Group(service._strays, self._most, self._wait)
        if group.take_soon(service._inbox) and group.messages is None:
            return self._hand_out(service._office.local, group, group.value)
        try:
            return run(self._take(group))
        except Closed:
            raise StopIteration from None

    def __anext__(self) -> Awaitable[Requests]:
        if getattr(self._last(), "_group", None) is not None:
            self._drop_if_passed_over(sys._getframe(1))
        return self._next_async()

    async def _next_async(self) -> Requests:
        await asyncio.sleep(0)
        group = native.Group(self._service._strays, self._most, self._wait)
        try:
            return await run_async(self._take(group))
        except Closed:
            raise StopAsyncIteration from None

    def _drop_if_passed_over(self, frame: FrameType) -> None:
        """Drop the last group if only the variable of the loop in `frame` still refers to it.

        Python would free it only once the next group has come. If all callers are in this one, that
        is never.
        """
        is_in_loop = frame.f_code.co_code[frame.f_lasti] in _LOOP_STEPS
        if is_in_loop and sys.getrefcount(self._last()) == 2:  # the variable, and this argument
            last = self._last()
            if last is not None and any(value is last for value in frame.f_locals.values()):
                last._group = None

    def _hand_out(self, desk: Desk, group: Any, value: Any) -> Requests:
        requests = Requests(self._service, desk, group, value)
        self._last = weakref.ref(requests)
        self._service._office.newest_group = weakref.ref(group)
        return requests

    def _take(self, empty_or_taken: native.Group) -> Steps[Requests]:
        service = self._service

        def work(port: Port) -> Steps[Requests]:
            desk, group = service._office.desk(port), empty_or_taken
            while True:
                taken = group if len(group) else (yield from desk.take(group))
                if taken.value is not None:
                    return self._hand_out(desk, taken, taken.value)
                if (requests := (yield from self._stack_odd(desk, taken))) is not None:
                    return requests
                group = native.Group(service._strays, self._most, self._wait)

        return service._read(Deadline(None), work)

    def _stack_odd(self, desk: Desk, group: Any) -> Steps[Requests | None]:
        """Stack the calls that are like the first. If even that cannot be read, it alone fails."""
        try:
            requests = yield from desk.requests_in(group)
        except BaseException:
            if isinstance(group, native.Group):
                group.keep_only([])
            raise
        try:
            indices, value = _stack_like_first(requests, group.caller)
        except Exception as error:
            yield from desk.keep_only(group, [0])
            yield from _fail(self._service, desk, group, error)
            return None
        yield from desk.keep_only(group, indices)
        return self._hand_out(desk, group, value)


def _stack_like_first(
    requests: list[Received], caller_of: Callable[[int], int]
) -> tuple[list[int], Any]:
    """The indices of the requests that are like the first, and their stacked value."""
    first = decode(requests[0].buffer, requests[0].handles)
    kind, values = _kind_of(first), {0: first}
    passed_over = set()  # callers whose later calls must wait, to keep their order
    for index, request in enumerate(requests[1:], 1):
        try:
            value = decode(request.buffer, request.handles)
            is_alike = caller_of(index) not in passed_over and _kind_of(value) == kind
        except Exception:  # it will fail by itself, when it is the first
            is_alike = False
        if is_alike:
            values[index] = value
        else:
            passed_over.add(caller_of(index))
    try:
        return list(values), stack(list(values.values()))
    except Exception:
        return [0], stack([first])


def _kind_of(value: Any) -> object:
    """Equal for values that stack without a change of dtype, which could upset a model."""
    if (pairs := children(value)) is not None:
        return type(value), frozenset((key, _kind_of(child)) for key, child in pairs)
    dtype = getattr(value, "dtype", None)
    is_text = isinstance(dtype, np.dtype) and dtype.kind in "SU"
    return type(value), str(None if is_text else dtype), str(getattr(value, "shape", None))


def _fail(service: "Service", desk: Desk, group: Any, error: BaseException) -> Steps[None]:
    reply = pack(tasks.pickled(error))
    if reply.size > service.max_message_size:
        reply = pack(tasks.pickled(RuntimeError(repr(error)[:_SHORT_ERROR])))
    return desk.answer(group, [reply] * len(group), failed=True)
