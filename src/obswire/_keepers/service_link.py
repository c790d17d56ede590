"""The home keeper's side of a service's outposts: it makes their nodes' calls in their stead."""

import asyncio
import contextlib
import time
from typing import Any

from obswire._codec.native import pack
from obswire._errors import Broken, Closed, TooLarge
from obswire._keepers import tasks
from obswire._keepers.branch import Branch, Spawn, State
from obswire._keepers.branches import Branches
from obswire._keepers.outpost import Outpost
from obswire._keepers.pool import KeeperPool
from obswire._keepers.service_outpost import BATCH_BYTES, ServiceOutpost, Slip
from obswire._keepers.site import OwnHost
from obswire._keepers.transit import Transit
from obswire._transport import native
from obswire._transport.address import Settings
from obswire._transport.calls import KeeperClient
from obswire._transport.compression import Compressor
from obswire._transport.desk import LocalDesk
from obswire._transport.messages import Encoded
from obswire._transport.sleeping import Nap
from obswire._transport.states import Ending, Flag, Moved
from obswire._transport.stats import Census
from obswire._transport.visitor import LONGEST_POLL, Answer
from obswire._transport.waiting import SLICE, Deadline, run_async


class Links(Branches):
    """All the outposts of one service."""

    def __init__(
        self, settings: Settings, pool: KeeperPool, host: OwnHost, transit: Transit, spawn: Spawn
    ) -> None:
        super().__init__(settings, pool, host, transit, spawn)
        self.desk = LocalDesk(host)

    async def _new_branch(self, node: str, outpost: KeeperClient[Outpost]) -> Branch:
        compressor = Compressor(self._settings.compression)
        return Link(node, outpost, self.desk, self._transit, compressor, self._spawn)

    def raise_flags(self, flags: Flag) -> None:
        for branch in self._living():
            self._spawn(branch.raise_flags(flags))


class Link(Branch):
    """One batch of requests and one of replies are under way at a time. Others gather meanwhile."""

    has_senders = True

    def __init__(
        self,
        node: str,
        outpost: KeeperClient[Outpost],
        desk: LocalDesk,
        transit: Transit,
        compressor: Compressor,
        spawn: Spawn,
    ) -> None:
        super().__init__(node, outpost)
        self._far = KeeperClient[ServiceOutpost](outpost.actor, outpost.site)
        self._desk, self._transit, self._compressor, self._spawn = desk, transit, compressor, spawn
        self._tickets: dict[Slip, native.Ticket] = {}
        self._answers: dict[Slip, Answer] = {}
        self._has_news, self._is_drained = asyncio.Event(), asyncio.Event()

    async def run(self) -> None:
        """This ends when no more calls will come. Replies go on being delivered after that."""
        self._spawn(self._serve())
        await self._is_drained.wait()

    async def note_use(self) -> None:
        if self._tickets:
            self.last_used = time.monotonic()

    async def begin_retiring(self) -> None:
        if self.state is State.SERVING:
            self.state = State.RETIRING  # already, since its end may be seen before its answer
            with contextlib.suppress(Broken):
                if not await self.call(Outpost.retire) and self.is_alive:
                    self.state = State.SERVING

    def share_of_stats(self) -> Census:
        """The calls that have reached the home arena are counted there."""
        share, far = super().share_of_stats(), self._known.totals
        queued = far["queued"] if self.is_alive else 0
        share.totals.update(
            sent=far["queued"] + far["dropped"],
            queued=queued,
            queued_bytes=far["queued_bytes"] if queued else 0,
            dropped=far["dropped"],
            lost=far["queued"] - queued,
            pickled=far["pickled"],
            blocked_seconds=far["blocked_seconds"],
        )
        return share

    async def _serve(self) -> None:
        """Serve the outpost until it retires or dies, and then hang up on its calls."""
        loops: list[asyncio.Task[Any]] = [self._spawn(self._pull()), self._spawn(self._push())]
        with self._serving():
            for ended in (await asyncio.wait(loops, return_when=asyncio.FIRST_COMPLETED))[0]:
                ended.result()
        for loop in loops:
            loop.cancel()
        while self._tickets:
            self._tickets.popitem()[1].hang_up()
        self._is_drained.set()
        if self.state is State.SERVING:
            self._end(State.LOST)

    # ---- Requests ----

    async def _pull(self) -> None:
        limit = BATCH_BYTES
        while True:
            batch = await run_async(self._far.ask(ServiceOutpost.collect_calls, limit).answer())
            limit = max(batch.next_size, BATCH_BYTES)
            self._transit.ask_for(batch.next_size)
            for slip in batch.abandoned:
                if (ticket := self._tickets.pop(slip, None)) is not None:
                    ticket.hang_up()
            for slip, request in batch.requests.items():
                await self._place(slip, request.expanded())
                self.last_used = time.monotonic()
                self._has_news.set()
            if batch.is_last:
                self._is_drained.set()
                await asyncio.sleep(LONGEST_POLL)

    async def _place(self, slip: Slip, request: Encoded) -> None:
        ticket = native.Ticket(self._desk.arena, self._desk.strays)
        try:
            if request.handles or not ticket.offer(request.data.data, True, True):
                placing = self._desk.place(request, Deadline(None), awaited=True, relayed=True)
                ticket = await run_async(placing)
        except TooLarge as error:  # this node's store is smaller than the caller's
            self._answers[slip] = Answer(Ending.FAILED, Encoded.of(pack(tasks.pickled(error))))
        else:
            self._desk.look_after(ticket)  # its node may stall, and its reply must not stay here
            self._tickets[slip] = ticket

    # ---- Replies ----

    async def _push(self) -> None:
        while True:
            self._has_news.clear()
            try:
                waits = await self._gather_answers()
            except Moved:
                await asyncio.sleep(0.001)  # another thread is just finishing the move
                continue
            if not self._answers:
                await self._sleep_on(waits)
            while self._answers:
                await self._deliver_some()

    async def _gather_answers(self) -> list[native.Wait]:
        """Move the calls that have ended to `_answers`, and return what the others wait on."""
        waits = []
        for slip, ticket in list(self._tickets.items()):
            with contextlib.suppress(Closed):  # the outpost is told too, and its callers hang up
                if isinstance(outcome := ticket.poll(self._desk.arena, True), native.Wait):
                    waits.append(outcome)
                    continue
                reply = await run_async(self._desk.reply_to(ticket, Deadline(None)))
                self._answers[slip] = Answer.of(reply, self._compressor)
                self._tickets.pop(slip, None)
        return waits

    async def _sleep_on(self, waits: list[native.Wait]) -> None:
        loop = asyncio.get_running_loop()
        for wait in {wait.key: wait for wait in waits}.values():
            nap = Nap(wait, SLICE).in_thread()
            nap.add_done_callback(lambda _: loop.call_soon_threadsafe(self._has_news.set))
        await self._has_news.wait()

    async def _deliver_some(self) -> None:
        batch: dict[Slip, Answer] = {}
        nbytes = 0
        for slip, answer in list(self._answers.items()):
            if batch and nbytes + answer.size > BATCH_BYTES:
                break
            batch[slip], nbytes = self._answers.pop(slip), nbytes + answer.size
        self._transit.ask_for(nbytes + BATCH_BYTES)
        await run_async(self._far.ask(ServiceOutpost.deliver, batch).answer())
