"""Creating a channel's keeper, and reaching its arena from any process."""

import contextlib
import os
import pickle
import secrets
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import ray

from obswire import _ray
from obswire._errors import Broken, TooLarge
from obswire._keepers.home import Home
from obswire._keepers.keeper import Settings, Ticket, start
from obswire._memory import sizing
from obswire._transport import native, session, stats
from obswire._transport.calls import KEEPER_GONE, RemoteKeeper, answer
from obswire._transport.port import Port
from obswire._transport.proxy import RemotePort
from obswire._transport.session import RAY_SHUT_DOWN, Attachment
from obswire._transport.waiting import Deadline, Expired, Steps, run
from obswire._units import exact_size, parse_size

# Even a timeout of 0 allows this long for a process's first use, which may start an actor.
_JOIN_GRACE = 60.0
_DESTROY_PATIENCE = 5.0


@dataclass(frozen=True)
class Address:
    """All that a handle takes to another process."""

    settings: Settings
    node: str
    capacity: int
    max_message_size: int
    keeper: Any  # None once the channel is known to be gone
    fate: str = ""  # and why


class Link:
    """One handle's connection."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self._session = session.current()
        self._is_unmappable = False

    @classmethod
    def create(cls, kind: str, capacity: Any, near: Any = None, **policy: Any) -> Self:
        size = None if capacity is None else parse_size(capacity, "capacity")
        if size is not None and size < sizing.MIN_CAPACITY:
            raise ValueError(
                f"capacity={capacity!r} is under the least, {exact_size(sizing.MIN_CAPACITY)}. "
                "It counts bytes, not messages."
            )
        _ray.ensure_started()
        settings = Settings(f"{kind}-{secrets.token_hex(6)}", size, **policy)
        node = _ray.node_near(near)
        keeper = start(Home, node, name=settings.name, namespace=stats.NAMESPACE)
        try:
            node, size, largest = run(answer(keeper.open.remote(settings)))
        except BaseException:
            ray.kill(keeper)
            raise
        return cls(Address(settings, node, size, largest, keeper))

    def __reduce__(self) -> tuple[Any, ...]:
        self._notice_shutdown()
        return Link, (self.address,)

    def _notice_shutdown(self) -> None:
        if self._session is not session.current() and not self.address.fate:
            self._former = self.address  # a forked child must not tell Ray that a handle has gone
            self.address = replace(self.address, keeper=None, fate=RAY_SHUT_DOWN)

    @property
    def keeper(self) -> Any:
        self._notice_shutdown()
        if self.address.keeper is None:
            raise Broken(self.address.fate)
        return self.address.keeper

    def ask(self, method: str, *args: Any) -> Steps[Any]:
        return answer(getattr(self.keeper, method).remote(*args))

    def check_size(self, size: int) -> None:
        if size > self.address.max_message_size:
            raise TooLarge(
                f"This message takes {exact_size(size)}, and with a capacity of "
                f"{exact_size(self.address.capacity)} the largest is "
                f"{exact_size(self.address.max_message_size)}. Nothing was sent. Send it in parts, "
                f"or use a `capacity` of at least {exact_size(4 * size)}."
            )

    def port(self, deadline: Deadline, *, writing: bool) -> Steps[Port | RemotePort]:
        """The way to write or to read. Away from home, only one of the two is in shared memory."""
        keeper, settings = self.keeper, self.address.settings
        attachment, node = self.attachment(), self._session.node
        has_outpost = node is not None and settings.has_outposts and writing != settings.is_latest
        is_local = (node == self.address.node or has_outpost) and not self._is_unmappable
        if is_local and attachment is None:
            attachment = yield from self._attach(deadline)
        if not is_local or attachment is None:
            return RemotePort(keeper, self._session.unclaimed.setdefault(settings.name, deque()))
        on_crowded = attachment.crowded if settings.lends else None
        return Port(attachment.arena, RemoteKeeper(attachment.outpost or keeper), on_crowded)

    def _attach(self, deadline: Deadline) -> Steps[Attachment | None]:
        name, keeper = self.address.settings.name, self.keeper
        asked = keeper.ticket_for.remote(self._session.node)
        ticket: Ticket = yield from answer(asked, deadline.left(_JOIN_GRACE))
        local_keeper = ticket.outpost or keeper
        if not native.is_alive(*ticket.keeper_process):
            # If it answers, we are in another container, and it would take us for dead too.
            yield from answer(local_keeper.ticket.remote(), deadline.left(_JOIN_GRACE))
            self._is_unmappable = True
            return None
        memory = yield from answer(ticket.memory, deadline.left(_JOIN_GRACE))
        arena = self._session.join(name, ticket.keeper_process, memory)
        if not (
            yield from answer(local_keeper.sees.remote(os.getpid()), deadline.left(_JOIN_GRACE))
        ):
            raise Broken(
                f"Ray {ray.__version__} gave this process a copy of the channel's memory, where "
                "obswire needs it shared. Use a Ray version that obswire was tested with."
            )
        return self._session.adopt(name, Attachment(arena, ticket.keeper_process, ticket.outpost))

    def attachment(self) -> Attachment | None:
        """This process's place in the arena of its node, if it has one."""
        return self._session.attachments.get(self.address.settings.name)

    def through_port(
        self, deadline: Deadline, work: Callable[[Port | RemotePort], Steps[Any]], *, writing: bool
    ) -> Steps[Any]:
        """Do `work`, and do it again if it was only this node's outpost that died."""
        while True:
            port = yield from self.port(deadline, writing=writing)
            is_outpost = isinstance(port, Port) and self._session.node != self.address.node
            attachment = self.attachment()
            try:
                return (yield from work(port))
            except Broken as error:
                if not is_outpost or str(error) != KEEPER_GONE:
                    raise
                if attachment is not None:
                    self._session.drop(self.address.settings.name, attachment, KEEPER_GONE)

    def raise_if_failed(self, port: Port | RemotePort) -> Steps[None]:
        """For a receiver at the end of the channel: was it a failed task that ended it?"""
        if isinstance(port, Port) and not port.arena.flags & native.FAILED:
            return
        if failure := (yield from self.ask("failure")):
            text, pickled = pickle.loads(failure)
            cause = None
            with contextlib.suppress(Exception):
                cause = pickle.loads(pickled)
            raise Broken(
                f"The channel was closed because a task given to `close_after` failed. All that "
                f"was sent before has been received. The task's error:\n{text}"
            ) from cause

    def destroy(self) -> None:
        self._notice_shutdown()
        address = self.address
        if address.keeper is None:
            return
        self.address = replace(address, keeper=None, fate=native.DESTROYED_FATE)
        if (attachment := self.attachment()) is not None:
            attachment.arena.raise_flags(native.DESTROYED)
            self._session.drop(address.settings.name, attachment, native.DESTROYED_FATE)
        self._session.unclaimed.pop(address.settings.name, None)
        if ray.is_initialized():  # a Ray Client driver may have disconnected
            try:
                with contextlib.suppress(Broken, Expired):
                    run(answer(address.keeper.destroy.remote(), _DESTROY_PATIENCE))
            finally:
                ray.kill(address.keeper)
