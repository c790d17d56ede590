"""What `Channel`, `Latest` and `Service` have in common."""

import contextlib
import secrets
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, Self, TypeVar

import ray

from obswire import _ray
from obswire._client.connection import Connection
from obswire._client.keeper_calls import OwnerCalls
from obswire._client.rpc import KeeperClient, Rpc
from obswire._errors import Broken, Closed, TooLarge
from obswire._keepers import names, pool
from obswire._keepers.keeper import POOL
from obswire._memory import sizing
from obswire._ray.keepalive import Keepalive
from obswire._shm import native
from obswire._shm.address import Address, Settings
from obswire._shm.port import NO_ARENA, Counts, ServicePort
from obswire._shm.sleeping import Sleep
from obswire._shm.states import Compression, EndReason, Flag, Moved, OnFull, Pattern, Rerouted
from obswire._shm.waiting import Deadline, Expired, Get, Steps, run
from obswire._stats.stats import Stats
from obswire._units import exact_size, format_size, parse_size

T = TypeVar("T")

_DESTROY_PATIENCE = 5.0


class Handle:
    """A picklable handle, whose creator's `with` block destroys what it stands for."""

    _pattern: ClassVar[Pattern]
    _connection: Connection
    _keepalive: Keepalive | None
    _is_creator = False
    # The arenas in which the extension tries each call first, without any Python.
    _outbox = _inbox = NO_ARENA

    def _create(
        self,
        capacity: int | str | None,
        near: Any = None,
        name: str | None = None,
        compress: bool | str = "auto",
        on_full: OnFull = OnFull.BLOCK,
        maxsize: int = 0,
    ) -> None:
        size = 0 if capacity is None else _checked_capacity(capacity)
        if name is not None:
            _check_name(name)
        compression = _checked_compression(compress)
        _ray.ensure_started()
        unique = f"{self._pattern.value}-{secrets.token_hex(6)}"
        settings = Settings(
            unique, self._pattern, size, not size, on_full, maxsize, name, compression
        )
        namespace = "" if name is None else ray.get_runtime_context().namespace

        def open_owner(keeper: Any) -> Rpc[tuple[Address, Keepalive] | None]:
            return Rpc(keeper.open_owner.remote(settings, namespace))

        _, opened = run(POOL.open(_ray.node_near(near), open_owner))
        if opened is None:
            raise ValueError(
                f"The name {name!r} is taken in the Ray namespace {namespace!r}. Choose another, "
                f"or use `{type(self).__name__}.named({name!r})` to reach the one that has it, and "
                "`destroy()` that to free the name."
            )
        self.__setstate__((*opened, None))
        self._is_creator = True

    @classmethod
    def named(cls, name: str) -> Self:
        """A handle to the living one that was given this `name` in this job's Ray namespace.

        Example:
            >>> channel = ow.Channel(name="rollouts")  # in the learner
            >>> ow.Channel.named("rollouts").send(1)  # in any task, actor or driver

        Raises:
            ValueError: There is none of this name and this class.
        """
        _check_name(name)
        _ray.ensure_started()
        namespace = ray.get_runtime_context().namespace
        holder = names.holder_of(names.key(namespace, name))
        found = None
        if holder is not None and (keeper := pool.find(holder.keeper)) is not None:
            with contextlib.suppress(Broken):
                request = Rpc[tuple[Address, Keepalive]](keeper.address_of.remote(holder.channel))
                found = run(request.result())
        if found is None:
            raise ValueError(
                f"Nothing is named {name!r} in the Ray namespace {namespace!r}. Create it first, "
                "keep a handle to it, and give all drivers the same `ray.init(namespace=...)`."
            )
        if (pattern := found[0].settings.pattern) is not cls._pattern:
            kind = pattern.value.title()
            raise ValueError(f"{name!r} names a {kind}, so use `{kind}.named({name!r})`.")
        handle = cls.__new__(cls)
        handle.__setstate__((*found, None))
        return handle

    def __getstate__(self) -> tuple[Address, Keepalive | None, EndReason | None]:
        address, end_reason = self._connection.address, self._connection.end_reason
        if end_reason is not None:  # Ray must not be asked about an actor of a cluster that is gone
            return replace(address, keeper=None), None, end_reason
        return address, self._keepalive, None

    def __setstate__(self, state: tuple[Address, Keepalive | None, EndReason | None]) -> None:
        address, self._keepalive, end_reason = state
        self._connection = (
            Connection.to(address) if end_reason is None else Connection(address, end_reason)
        )

    @property
    def _settings(self) -> Settings:
        return self._connection.address.settings

    @property
    def _owner(self) -> KeeperClient[OwnerCalls]:
        return self._connection.owner

    @property
    def capacity(self) -> int:
        """Its bytes on each node; or, if it was given no capacity, how far a backlog grows it."""
        return self._settings.capacity

    @property
    def max_message_size(self) -> int:
        """The most bytes that one message may take within `capacity`, with its metadata."""
        return native.max_message_size(self.capacity, self._pattern)

    def stats(self) -> Stats:
        """Its figures, over all nodes. This asks the keeper, so it takes a Ray call."""
        return run(self._owner.ask(OwnerCalls.stats).result())

    def export_metrics(self, name: str, *, interval: float = 5.0) -> None:
        """Publish `stats()` through `ray.util.metrics` every `interval` seconds, from the keeper.

        Each number is a gauge `obswire_<field>`, whose tag `channel` is `name`.
        """
        if not 0 < interval < float("inf"):
            raise ValueError(f"interval={interval!r} must be a positive number of seconds.")
        run(self._owner.ask(OwnerCalls.export_metrics, str(name), float(interval)).result())

    def close(self) -> None:
        """Refuse any more messages, on all nodes. What was sent can still be received."""
        with contextlib.suppress(Broken):
            run(self._owner.ask(OwnerCalls.close).result())

    def destroy(self) -> None:
        """End it now, for everyone, with `Broken`. Its memory goes when the last view does."""
        if (request := self._connection.destroy()) is not None:
            with contextlib.suppress(Broken, Expired):
                run(request.result(_DESTROY_PATIENCE))

    def _check_size(self, size: int) -> None:
        if not self._settings.grows and size > self.max_message_size:
            raise TooLarge(
                f"This message takes {exact_size(size)}, and with a capacity of "
                f"{exact_size(self.capacity)} the largest is {exact_size(self.max_message_size)}. "
                "Nothing was sent. Send it in parts, or use a `capacity` of at least "
                f"{exact_size(4 * size)}."
            )

    def _writing(self, work: Callable[[ServicePort], Steps[T]], deadline: Deadline) -> Steps[T]:
        return self._on_port(work, deadline, writing=True)

    def _reading(self, work: Callable[[ServicePort], Steps[T]], deadline: Deadline) -> Steps[T]:
        return self._on_port(work, deadline, writing=False)

    def _on_port(
        self, work: Callable[[ServicePort], Steps[T]], deadline: Deadline, *, writing: bool
    ) -> Steps[T]:
        while True:
            try:
                port = yield from self._connection.port(deadline, writing=writing)
                try:
                    return (yield from work(port))
                finally:
                    setattr(self, "_outbox" if writing else "_inbox", port.arena)
            except Rerouted:
                continue
            except Broken as error:
                explained = yield from self._connection.explain(error, writing=writing)
                raise explained from error.__cause__

    def _counts(self) -> Counts:
        """Those of the arena that this process reads. If it maps that, this takes no Ray call."""
        try:
            return Counts._make(self._inbox.counts())
        except (Broken, Moved):
            return run(self._reading(lambda port: port.counts(), Deadline(None)))

    def _watch(self) -> Steps[Sleep | Get | None]:
        """For `wait`: None if it has a message or has ended, and otherwise what to sleep on."""
        with contextlib.suppress(Closed, Broken):
            return (yield from self._reading(lambda port: port.watch(), Deadline(None)))
        return None

    def __repr__(self) -> str:
        state = ", gone" if self._connection.end_reason else ""
        with contextlib.suppress(Broken, Moved):
            state = ", closed" if Flag.NO_SENDERS in self._connection.arena.flags else state
        name = "" if self._settings.name is None else f" {self._settings.name!r}"
        size = ("up to " if self._settings.grows else "") + format_size(self.capacity)
        return f"<{self._settings.id}{name}: {size}{state}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._is_creator:
            self.destroy()


def _checked_capacity(capacity: int | str) -> int:
    if (size := parse_size(capacity, "capacity")) < sizing.MIN_CAPACITY:
        raise ValueError(
            f"capacity={capacity!r} is under the least, {exact_size(sizing.MIN_CAPACITY)}. "
            "It counts bytes, not messages."
        )
    return size


def _checked_compression(compress: object) -> Compression:
    if not isinstance(compress, bool) and compress != "auto":
        raise ValueError(f'compress={compress!r} must be "auto", True or False.')
    return Compression(compress)


def _check_name(name: object) -> None:
    if not isinstance(name, str):
        raise TypeError(f"name={name!r} must be a string.")
    if not name:
        raise ValueError("name='' must not be empty.")
