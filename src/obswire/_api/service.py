"""The service, as its callers see it."""

import asyncio
from typing import Any, Literal

from obswire._api.requests import RequestGroups
from obswire._api.stacking import Grouping
from obswire._api.stream import Stream, unpickled_error
from obswire._codec.native import Draft, decode, pack
from obswire._errors import Closed, Empty, Full, Unanswered
from obswire._ray.tether import Tether
from obswire._transport import native
from obswire._transport.address import Address
from obswire._transport.desk import Desk, Reply
from obswire._transport.office import Office
from obswire._transport.port import Port
from obswire._transport.states import Ending, Fate, Pattern
from obswire._transport.waiting import LONG_COPY, Deadline, Expired, Steps, run, run_async
from obswire._units import format_size

_ABSENCE = 1.0  # seconds; the same as ABSENCE in ext/queue/serve.c
_DESERTED = "The service was closed, and no server has answered this call."
_NO_REPLY = {
    Ending.DROPPED: "The server let go of this call's group without `reply` or `fail`.",
    Ending.ORPHANED: "The server that took this call died before it replied.",
    Ending.LOST: "This call was lost with this node's keeper actor. It may have been served.",
}


class Service(Stream):
    """Carries calls from any number of callers to servers, which answer them in groups.

    It is for central inference: actors send observations to one policy, and wait for actions. The
    handle can be passed to any task or actor, on any node, and shared between threads. Every call
    ends in its own reply or in an error.

    Example:
        >>> policy = ow.Service()
        >>> action = policy.call(obs)  # in any actor
        >>> for requests in policy.requests(64, wait=0.001):  # in the server
        ...     requests.reply(model(requests.value))

    Args:
        capacity: Bytes to take from the object store on each node that calls, for requests and
            replies. By default it grows and shrinks as a `Channel` does.
        near: A node id or an actor: where the server is. The default is this process's node.
        name: Lets any task or driver in this Ray namespace find it with `Service.named`.
        compress: Whether to compress messages between nodes. "auto" does so when that is faster.

    Raises:
        CapacityError: The store cannot safely hold that capacity.
        ValueError: The name is taken.
    """

    __module__ = "obswire"
    _pattern = Pattern.SERVICE

    def __init__(
        self,
        capacity: int | str | None = None,
        *,
        near: Any = None,
        name: str | None = None,
        compress: bool | Literal["auto"] = "auto",
    ) -> None:
        self._create(capacity, near, name, compress)

    def __setstate__(self, state: tuple[Address, Tether | None, Fate | None]) -> None:
        super().__setstate__(state)
        self._office = Office.of(self._connection, self)
        self._strays = self._office.local.strays

    def call(self, value: Any, *, timeout: float | None = None) -> Any:
        """Send `value` to a server, and return its reply in private memory.

        After a timeout or an interrupt the call is withdrawn, and a late reply is dropped.

        Raises:
            Unanswered: The server failed the call, dropped it, or died. The service goes on.
            Empty: No reply came within `timeout` seconds. It is a `TimeoutError`, as `Full` is.
            Full: There was no room for the request within `timeout` seconds.
            TooLarge: The request is too large for the capacity, or for the object store.
            Closed: The service was closed.
            Broken: The service is gone.
        """
        outcome = native.call(self._outbox, self._strays, value, timeout)
        if type(outcome) is not native.Ticket:
            return outcome
        return run(self._call(outcome, outcome.draft, Deadline(timeout)))

    async def call_async(self, value: Any, *, timeout: float | None = None) -> Any:
        """`call`, without blocking the event loop. Cancelling it withdraws the call."""
        deadline = Deadline(timeout)
        await asyncio.sleep(0)
        draft, ticket = pack(value), native.Ticket(self._outbox, self._strays)
        is_placed = draft.size < LONG_COPY and ticket.offer(draft, True, False)
        return await run_async(self._call(ticket, None if is_placed else draft, deadline))

    def submit(self, value: Any, *, timeout: float | None = None) -> "Call":
        """Send `value` to a server, and return at once with a handle to the reply.

        The caller may reuse its arrays. It waits only for room, for at most `timeout` seconds.

        Example:
            >>> pending = policy.submit(first_half.obs)
            >>> second_half.step(actions)
            >>> first_half.step(pending.result())
        """
        ticket = native.submit(self._outbox, self._strays, value, timeout)
        if ticket.draft is not None:
            return Call(self, *run(self._place(ticket.draft, Deadline(timeout), awaited=False)))
        self._office.local.look_after(ticket)
        return Call(self, self._office.local, ticket)

    def requests(self, n: int, *, wait: float | None = 0.0) -> RequestGroups:
        """Iterate over groups of 1 to `n` calls until the service is closed, `async` or not.

        Args:
            wait: Seconds to wait for more calls, once there is one. The wait ends early when every
                known caller is waiting for a reply. None is a second, after which a caller that
                has stopped calling is no longer known.

        Raises:
            Broken: The service is gone, or a task given to `close_after` failed.
        """
        grouping = Grouping.checked(n, _ABSENCE if wait is None else wait, 0, None)
        return RequestGroups(self, min(grouping.limit, 2**31), grouping.wait)

    def _call(self, ticket: Any, unplaced: Draft | None, deadline: Deadline) -> Steps[Any]:
        desk: Desk = self._office.local
        if unplaced is not None:
            desk, ticket = yield from self._place(unplaced, deadline, awaited=True)
        try:
            return _value_of((yield from self._reply_to(desk, ticket, deadline)))
        finally:
            ticket.hang_up()

    def _place(self, draft: Draft, deadline: Deadline, *, awaited: bool) -> Steps[tuple[Desk, Any]]:
        def work(port: Port) -> Steps[tuple[Desk, Any]]:
            desk = self._office.desk(port)
            return desk, (yield from desk.place(draft, deadline, awaited=awaited))

        self._check_size(draft.size)
        try:
            return (yield from self._writing(work, deadline))
        except Expired:
            raise Full(
                f"There was no room for a request of {format_size(draft.size)} within "
                f"{deadline.timeout:g} s in {self!r}. No call was made. Allow a longer `timeout`, "
                "keep fewer calls under way, or give the service a larger `capacity`."
            ) from None

    def _reply_to(self, desk: Desk, ticket: Any, deadline: Deadline) -> Steps[Reply]:
        try:
            return (yield from desk.reply_to(ticket, deadline))
        except Expired:
            raise Empty(
                f"No reply came within {deadline.timeout:g} s. Allow a longer `timeout`, or see "
                "whether a server is taking calls in `service.stats()`."
            ) from None
        except Closed:
            raise Closed(_DESERTED) from None


class Call:
    """A call that `Service.submit` has made. Dropping this handle withdraws the call."""

    __slots__ = ("_desk", "_is_deserted", "_reply", "_service", "_ticket", "_values")

    def __init__(self, service: Service, desk: Desk, ticket: Any) -> None:
        self._service, self._desk, self._ticket = service, desk, ticket
        self._reply: Reply | None = None
        self._values: list[Any] = []  # the decoded reply, once there is one
        self._is_deserted = False

    def result(self, timeout: float | None = None) -> Any:
        """The reply. It raises what `call` does, but after a timeout it may be asked again."""
        ticket = self._ticket
        if self._values:
            return self._values[0]
        if self._is_deserted:
            raise Closed(_DESERTED)
        if type(ticket) is native.Ticket and ticket.wait(timeout) and ticket.reply is not None:
            self._values.append(decode(ticket.reply))
        else:
            if self._reply is None:
                self._reply = self._wait(Deadline(timeout))
            self._values.append(_value_of(self._reply))
        return self._values[0]

    def _wait(self, deadline: Deadline) -> Reply:
        try:
            return run(self._service._reply_to(self._desk, self._ticket, deadline))
        except Closed:
            self._is_deserted = True
            self._ticket.hang_up()
            raise

    def __reduce__(self) -> Any:
        raise TypeError("A submitted call stays in its process. Send its `result()` instead.")


def _value_of(reply: Reply) -> Any:
    if reply.message is None:
        raise Unanswered(f"{_NO_REPLY[reply.ending]} The service goes on, so you may call again.")
    value = decode(reply.message.buffer, reply.message.handles)
    if reply.ending is Ending.ANSWERED:
        return value
    text, cause = unpickled_error(value)
    raise Unanswered(f"The server failed this call: {text}") from cause
