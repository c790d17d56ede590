"""The actor that makes an arena on its node, pins it, and clears up after the dead."""

import asyncio
import contextlib
import secrets
import threading
import time
from collections.abc import Coroutine
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from obswire import _ray
from obswire._errors import Broken
from obswire._memory import admission
from obswire._transport import native, session, stats
from obswire._transport.port import Port
from obswire._transport.waiting import DOZE, Deadline, Expired, Nap, Steps, run, run_async

_TEND_EVERY = 0.2


@dataclass(frozen=True)
class Settings:
    """What all the arenas of one channel have in common."""

    name: str
    capacity: int | None  # None asks for the default
    on_full: str
    maxsize: int = 0
    lends: bool = True  # whether users get views, and so can be told to keep fewer
    has_outposts: bool = True  # without them, other nodes call the home keeper for each message

    @property
    def is_latest(self) -> bool:
        """Whether messages flow out to other nodes, rather than in from them."""
        return self.on_full == "keep_newest"


@dataclass(frozen=True)
class Ticket:
    """What a process needs to join an arena."""

    memory: ray.ObjectRef
    keeper_process: tuple[int, int]
    outpost: Any = None


def start(kind: type, node: str | None, **options: Any) -> Any:
    """Start a keeper that takes no CPU, serves any number of waiters, and never restarts."""
    if node is not None:
        options["scheduling_strategy"] = NodeAffinitySchedulingStrategy(node, soft=False)
    return ray.remote(num_cpus=0, max_restarts=0, max_concurrency=2**20, **options)(kind).remote()


class Pins:
    """The object refs and actor handles of live messages, held so that Ray keeps them."""

    def __init__(self) -> None:
        self.by_token: dict[int, list[Any]] = {}

    def pin(self, token: int, handles: list[Any], deadline: Deadline) -> Steps[None]:
        self.by_token[token] = handles
        yield from ()

    def pinned(self, token: int, deadline: Deadline) -> Steps[list[Any] | None]:
        yield from ()
        return self.by_token.get(token)

    def dozer(self, wait: native.Wait) -> None:
        """A keeper has no CPU to give up."""


class Keeper:
    """No call to a keeper waits for long, since a pending call would keep the channel alive."""

    async def _open(self, settings: Settings, transit: int = 0) -> None:
        self._memory, view = await asyncio.to_thread(
            admission.allocate, settings.name, settings.capacity, transit=transit
        )
        native.format_arena(view, secrets.randbits(63), settings.on_full, settings.maxsize)
        self._settings = settings
        self._node = str(_ray.node_id())
        self._arena = session.current().join(settings.name, native.this_process(), view)
        self._pins = Pins()
        self._port = Port(self._arena, self._pins)
        self._tasks: set[asyncio.Task[None]] = set()
        threading.Thread(target=self._tend, name="obswire-tend", daemon=True).start()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _tend(self) -> None:
        with contextlib.suppress(Broken):
            while True:
                time.sleep(_TEND_EVERY)
                # Briefly, since the lock's holder may die while we wait for it.
                with contextlib.suppress(Expired):
                    run(self._port.persist(self._arena.reap, Deadline(0)))
                    self._unpin_ended()

    def _unpin_ended(self) -> None:
        if known := set(self._pins.by_token):
            for token in known - run(self._port.persist(self._arena.tokens, Deadline(0))):
                del self._pins.by_token[token]

    async def ticket(self) -> Ticket:
        return Ticket(self._memory, native.this_process())

    async def sees(self, pid: int) -> bool:
        """Whether the row that a process wrote on joining shows here: is the memory shared?"""
        return self._arena.has_peer(pid)

    async def pin(self, token: int, handles: list[Any]) -> None:
        self._pins.by_token[token] = handles

    async def pinned(self, token: int) -> list[Any] | None:
        return self._pins.by_token.get(token)

    async def doze(self, bell: tuple[int, int, int]) -> None:
        """Sleep for a task, which gives up its CPU while it waits for the answer."""
        await Nap(self._arena.wait_for(bell), DOZE, slice=DOZE).wait_async()

    async def raise_flags(self, flags: int) -> None:
        self._arena.raise_flags(flags)

    async def census(self) -> stats.Census:
        try:
            counted = self._port.persist(lambda: self._arena.census(False), Deadline(0))
            totals, rows = await run_async(counted)
        except Expired:  # a paused process has the lock, which is when figures are wanted most
            totals, rows = self._arena.census(True)
        return stats.Census.of(self._node, totals, rows)
