"""The service, as its callers see it."""

import asyncio
from typing import Any, Literal

from obswire._api.queued_handle import QueuedHandle
from obswire._api.requests import MOST_CALLS, RequestGroups, Terms
from obswire._api.stacking import Grouping
from obswire._batch.requests import Likeness
from obswire._client.call_upkeep import CallUpkeep
from obswire._errors import Closed, Empty, Full
from obswire._ray.keepalive import Keepalive
from obswire._shm import native
from obswire._shm.address import Address
from obswire._shm.port import ServicePort
from obswire._shm.replies import Reply
from obswire._shm.states import EndReason, Pattern
from obswire._shm.waiting import LONG_COPY, Deadline, Expired, Steps, run, run_async
from obswire._units import format_size
from obswire._wire.native import Draft, decode, pack
from obswire._wire.replies import ReplyHistory

_ABSENCE = 1.0  # seconds; the same as ABSENCE in ext/queue/serve.c
_NO_SERVER = "The service was closed, and has no server left to answer this call."


class Service(QueuedHandle):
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

    def __setstate__(self, state: tuple[Address, Keepalive | None, EndReason | None]) -> None:
        super().__setstate__(state)
        self._upkeep = CallUpkeep.of(self._connection, self)
        self._local, self._unreleased = self._connection.local, self._connection.unreleased
        self._window = MOST_CALLS  # how far into the queue a server looks for its next group
        self._replies = ReplyHistory()

    def call(self, value: Any, *, timeout: float | None = None) -> Any:
        """Send `value` to a server, and return its reply in private memory.

        After a timeout or an interrupt the call is withdrawn, and a late reply is dropped.

        Raises:
            Unanswered: The server failed the call, dropped it, or died. The service goes on.
            Empty: No reply came within `timeout` seconds. It is a `TimeoutError`, as `Full` is.
            Full: There was no room for the request within `timeout` seconds.
            TooLarge: The request or its reply is too large for the capacity or an object store.
            Closed: The service was closed.
            Broken: The service is gone.
        """
        outcome = native.call(self._outbox, self._unreleased, value, timeout)
        if type(outcome) is not native.Ticket:
            return outcome
        return run(self._call(outcome, outcome.draft, Deadline(timeout)))

    async def call_async(self, value: Any, *, timeout: float | None = None) -> Any:
        """`call`, without blocking the event loop. Cancelling it withdraws the call."""
        deadline = Deadline(timeout)
        await asyncio.sleep(0)
        draft, ticket = pack(value), native.Ticket(self._outbox, self._unreleased)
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
        ticket = native.submit(self._outbox, self._unreleased, value, timeout)
        if ticket.draft is not None:
            return Call(self, *run(self._place(ticket.draft, Deadline(timeout), awaited=False)))
        self._local.look_after(ticket)
        return Call(self, self._local, ticket)

    def requests(
        self, n: int, *, wait: float | None = 0.0, optional: Any = None, ragged: Any = None
    ) -> RequestGroups:
        """Iterate over groups of 1 to `n` calls until the service is closed, `async` or not.

        A group that is unanswered when the loop moves on or ends fails, unless it was deferred.

        Args:
            wait: Seconds to wait for more calls, once there is one. The wait ends early when every
                known caller is waiting for a reply. None is a second, after which a caller that
                has stopped calling is no longer known.
            optional: As in `ow.stack`: a key or a list of keys, under which requests may differ.
            ragged: A key or a list of keys whose leaves may differ in length. Each is then a
                `Sequences` in the group's value.

        Raises:
            Broken: The service is gone, or a task given to `close_after` failed.
        """
        grouping = Grouping.checked(n, _ABSENCE if wait is None else wait, 0, None)
        most, likeness = min(grouping.limit, MOST_CALLS), Likeness(optional, ragged)
        terms = Terms(most, grouping.wait, likeness, optional is not None, ragged is not None)
        return RequestGroups(self, terms)

    def _call(self, ticket: Any, unplaced: Draft | None, deadline: Deadline) -> Steps[Any]:
        port: ServicePort = self._local
        if unplaced is not None:
            port, ticket = yield from self._place(unplaced, deadline, awaited=True)
        try:
            return (yield from self._reply_to(port, ticket, deadline)).value()
        finally:
            ticket.hang_up()

    def _place(
        self, draft: Draft, deadline: Deadline, *, awaited: bool
    ) -> Steps[tuple[ServicePort, Any]]:
        def work(port: ServicePort) -> Steps[tuple[ServicePort, Any]]:
            return port, (yield from port.place(draft, deadline, awaited=awaited))

        self._check_size(draft.size)
        try:
            return (yield from self._writing(work, deadline))
        except Expired:
            raise Full(
                f"There was no room for a request of {format_size(draft.size)} within "
                f"{deadline.timeout:g} s in {self!r}. No call was made. Allow a longer `timeout`, "
                "keep fewer calls under way, or give the service a larger `capacity`."
            ) from None

    def _reply_to(self, port: ServicePort, ticket: Any, deadline: Deadline) -> Steps[Reply]:
        try:
            return (yield from port.reply_to(ticket, deadline))
        except Expired:
            raise Empty(
                f"No reply came within {deadline.timeout:g} s. Allow a longer `timeout`, or see "
                "whether a server is taking calls in `service.stats()`."
            ) from None
        except Closed:
            raise Closed(_NO_SERVER) from None


class Call:
    """A call that `Service.submit` has made. Dropping this handle withdraws the call."""

    __slots__ = ("_has_no_server", "_port", "_reply", "_service", "_ticket", "_values")

    def __init__(self, service: Service, port: ServicePort, ticket: Any) -> None:
        self._service, self._port, self._ticket = service, port, ticket
        self._reply: Reply | None = None
        self._values: list[Any] = []  # the decoded reply, once there is one
        self._has_no_server = False

    def result(self, timeout: float | None = None) -> Any:
        """The reply. It raises what `call` does, but after a timeout it may be asked again."""
        ticket = self._ticket
        if self._values:
            return self._values[0]
        if self._has_no_server:
            raise Closed(_NO_SERVER)
        if type(ticket) is native.Ticket and ticket.wait(timeout) and ticket.reply is not None:
            self._values.append(decode(ticket.reply))
        else:
            if self._reply is None:
                self._reply = self._wait(Deadline(timeout))
            self._values.append(self._reply.value())
        return self._values[0]

    def _wait(self, deadline: Deadline) -> Reply:
        try:
            return run(self._service._reply_to(self._port, self._ticket, deadline))
        except Closed:
            self._has_no_server = True
            self._ticket.hang_up()
            raise

    def __reduce__(self) -> Any:
        raise TypeError("A submitted call stays in its process. Send its `result()` instead.")
