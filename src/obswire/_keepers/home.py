"""The keeper of a channel's own node. It owns the outposts, and decides when the channel ends."""

import asyncio
import contextlib
from collections import defaultdict
from dataclasses import replace
from typing import Any

import ray
import ray.cloudpickle

from obswire._errors import Broken, Closed
from obswire._keepers import keeper, metrics
from obswire._keepers.keeper import Keeper, Settings, Ticket
from obswire._keepers.outpost import Outpost
from obswire._keepers.relay import Branch, Budget, Inbound, Outbound, Shared
from obswire._memory import admission
from obswire._transport import native, stats
from obswire._transport.port import Packed
from obswire._transport.waiting import Deadline, Expired, run_async

_DESTROY_PATIENCE = 2.0


class Home(Keeper):
    async def open(self, settings: Settings) -> tuple[str, int, int]:
        """Make the arena, and return its node, its capacity and its largest message."""
        await self._open(settings)
        capacity, largest = self._arena.capacity, self._arena.max_message_size
        self._settings = replace(settings, capacity=capacity)
        self._branches: list[Branch] = []  # the lost ones too, for their figures
        self._relays: dict[str, asyncio.Task[None]] = {}  # the last of each node
        self._node_turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._budget = Budget(largest)
        self._shared = Shared(self._port)
        self._has_transit = False
        self._watcher: asyncio.Task[None] | None = None
        self._exporter: asyncio.Task[None] | None = None
        self._failure = b""
        return self._node, capacity, largest

    # ---- Other nodes ----

    async def ticket_for(self, node: str) -> Ticket:
        """A way into that node's arena, which is made on first use, and again if it was lost."""
        if node == self._node:
            return await self.ticket()
        async with self._node_turns[node]:
            for branch in self._living(node):
                with contextlib.suppress(Broken):
                    return await _ticket_of(branch)
            return await _ticket_of(await self._add_branch(node))

    def _living(self, node: str | None = None) -> list[Branch]:
        return [b for b in self._branches if not b.is_lost and node in (None, b.node)]

    async def _add_branch(self, node: str) -> Branch:
        await self._admit_transit()
        outpost = keeper.start(Outpost, node)
        branch: Inbound | Outbound
        if self._settings.is_latest:
            branch = Outbound(node, outpost, self._port, self._shared)
        else:
            branch = Inbound(node, outpost, self._port, self._budget)
        await branch.call("open", self._settings, self._budget.total)

        if isinstance(branch, Outbound):
            await branch.catch_up()
            self._spawn(branch.run())
        elif self._arena.flags & native.SHUT:
            raise Closed(native.CLOSED_FATE)
        else:
            self._relays[node] = self._spawn(branch.run(after=self._relays.get(node)))
        self._branches.append(branch)
        return branch

    async def _admit_transit(self) -> None:
        if not self._has_transit:
            await asyncio.to_thread(admission.add_transit, self._settings.name, self._budget.total)
            self._has_transit = True

    # ---- Processes that cannot map the arena. None or False means: not now. ----

    async def send(self, message: Packed, seconds: float) -> int | None:
        await self._admit_transit()
        with contextlib.suppress(Expired):
            return await run_async(self._port.send(message, Deadline(seconds)))
        return None

    async def receive(self) -> Packed | None:
        """Never waits, or it could take a message for a caller that has died meanwhile."""
        await self._admit_transit()
        with contextlib.suppress(Expired):
            return (await run_async(self._port.receive(Deadline(0), to_copy=True))).packed()
        return None

    async def wait_for_message(self, seconds: float) -> None:
        with contextlib.suppress(Expired):
            await run_async(self._port.persist(lambda: self._arena.has_newer(0), Deadline(seconds)))

    async def newest(self, newer_than: int, seconds: float) -> Packed | None:
        await self._admit_transit()
        with contextlib.suppress(Expired):
            return (await run_async(self._port.newest(newer_than, Deadline(seconds)))).packed()
        return None

    async def send_all(self, messages: list[Packed]) -> bool:
        await self._admit_transit()
        with contextlib.suppress(Expired):
            await run_async(self._port.send_all(messages))
            return True
        return False

    async def receive_all(self, count: int) -> list[Packed] | None:
        await self._admit_transit()
        with contextlib.suppress(Expired):
            return [each.packed() for each in await run_async(self._port.receive_all(count))]
        return None

    async def counter(self, name: str) -> int:
        """One of the arena's counters, such as "queued"."""
        return int(getattr(self._arena, name))

    # ---- Ending ----

    async def close(self) -> None:
        """Refuse senders on all nodes now. Receivers are told once all that was sent is here."""
        self._arena.raise_flags(native.SHUT)
        if self._relays:
            self._spawn(self._seal_after_relays())
            await asyncio.gather(
                *(b.raise_flags(native.SHUT | native.SEALED) for b in self._living())
            )
        else:
            self._arena.raise_flags(native.SEALED)

    async def _seal_after_relays(self) -> None:
        await asyncio.wait(self._relays.values())
        self._arena.raise_flags(native.SEALED)

    async def close_after(self, refs: list[ray.ObjectRef]) -> bool:
        """False if it was called before."""
        if self._watcher is not None:
            return False
        self._watcher = self._spawn(self._watch(refs))
        return True

    async def _watch(self, refs: list[ray.ObjectRef]) -> None:
        for ending in asyncio.as_completed([_failure_of(ref) for ref in refs]):
            if (error := await ending) is not None:
                # A task that fails after a close has most likely just been told of it.
                if self._arena.is_attached and not self._arena.flags & native.SHUT:
                    self._failure = _pickled(error)
                    self._arena.raise_flags(native.FAILED)
                break
        await self.close()

    async def failure(self) -> bytes:
        """The pickled error of the task that ended the channel, or nothing."""
        return self._failure

    async def destroy(self) -> None:
        self._arena.raise_flags(native.DESTROYED)
        await asyncio.gather(
            *(branch.raise_flags(native.DESTROYED, _DESTROY_PATIENCE) for branch in self._living())
        )

    # ---- Diagnosis ----

    async def stats(self) -> stats.Stats:
        await asyncio.gather(*(branch.refresh() for branch in self._branches))
        own = await self.census()
        shares = [branch.share_of_stats() for branch in self._branches]
        return stats.add_up(self._arena.capacity, [own, *shares])

    async def export_metrics(self, label: str, interval: float) -> None:
        if self._exporter is not None:
            self._exporter.cancel()
        self._exporter = self._spawn(metrics.export(self.stats, label, interval))


async def _ticket_of(branch: Branch) -> Ticket:
    ticket: Ticket = await branch.call("ticket")
    return Ticket(ticket.memory, ticket.keeper_process, branch.outpost)


async def _failure_of(ref: ray.ObjectRef) -> BaseException | None:
    try:
        await ref
    except Exception as error:
        # A bare system error means that the task ended well, but we cannot unpickle its result.
        return None if type(error) is ray.exceptions.RaySystemError else error
    return None


def _pickled(error: Any) -> bytes:
    """As bytes, since Ray would raise an error that a call returns."""
    try:
        return bytes(ray.cloudpickle.dumps((str(error), ray.cloudpickle.dumps(error))))
    except Exception:
        return bytes(ray.cloudpickle.dumps((str(error), b"")))
