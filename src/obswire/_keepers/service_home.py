"""A service's site on its own node."""

import asyncio
import contextlib
from dataclasses import dataclass, field

import ray

from obswire._keepers.home import Home
from obswire._keepers.pool import KeeperPool
from obswire._keepers.service_link import Links
from obswire._ray.tether import Tether, refs_in_scope
from obswire._transport import native
from obswire._transport.address import Settings
from obswire._transport.desk import Reply
from obswire._transport.messages import Encoded
from obswire._transport.states import Ending, Flag, Moved
from obswire._transport.visitor import Answer, Key, VisitorCalls
from obswire._transport.waiting import SLICE, Deadline, Expired, run_async

# Once a service is closed, its callers give up if no call is taken or answered for this long.
DESERTED_AFTER = 3.0


@dataclass
class _Visitor:
    """What the keeper holds for a process that cannot map the arena, by that process's numbers."""

    tickets: dict[int, native.Ticket] = field(default_factory=dict)
    replies: dict[int, Reply] = field(default_factory=dict)
    groups: dict[int, native.Group] = field(default_factory=dict)


class ServiceHome(Home, VisitorCalls):
    _branches_class = Links
    _branches: Links

    def __init__(self, settings: Settings, pool: KeeperPool) -> None:
        super().__init__(settings, pool)
        self._desk = self._branches.desk
        self._visitors: dict[str, _Visitor] = {}  # by the id of the tether

    # ---- Processes that cannot map the arena ----

    async def enroll(self) -> tuple[str, Tether]:
        await self._admit_transit()
        ref = ray.get_runtime_context().current_actor.nothing.remote()
        self._visitors[ref.hex()] = _Visitor()
        return ref.hex(), Tether(ref)

    def _visitor(self, key: Key) -> _Visitor:
        """For one that has died, whatever is put here is freed with it at once."""
        return self._visitors.get(key[0]) or _Visitor()

    async def place(self, key: Key, request: Encoded, awaited: bool, seconds: float) -> bool:
        self._transit.ask_for(request.data.nbytes)
        with contextlib.suppress(Expired):
            ticket = await run_async(self._desk.place(request, Deadline(seconds), awaited=awaited))
            self._desk.look_after(ticket)
            self._visitor(key).tickets[key[1]] = ticket
            return True
        return False

    async def reply_to(self, key: Key, seconds: float) -> Answer | None:
        visitor = self._visitor(key)
        if (ticket := visitor.tickets.get(key[1])) is None:
            return Answer(Ending.LOST, None)
        try:
            reply = visitor.replies.get(key[1]) or await run_async(
                self._desk.reply_to(ticket, Deadline(seconds))
            )
        except Expired:
            return None
        if key[1] in visitor.tickets:
            visitor.replies[key[1]] = reply  # until it hangs up, since it may have to ask again
        return Answer.of(reply, self._compressor)

    async def take(
        self, key: Key, most: int, wait: float, seconds: float
    ) -> list[tuple[int, Encoded]] | None:
        group = native.Group(self._desk.strays, most, wait)
        while not len(group):
            try:
                await run_async(self._desk.take(group, Deadline(seconds), stacks=False))
            except Expired:
                if not group.is_gathering or key[0] not in self._visitors:
                    return None
        requests = await run_async(self._desk.requests_in(group))
        group.keep_only(list(range(len(group))) if key[0] in self._visitors else [])
        self._visitor(key).groups[key[1]] = group
        shrunk = [self._compressor.shrink(request.encoded()) for request in requests[: len(group)]]
        self._transit.ask_for(sum(request.data.nbytes for request in shrunk))
        return [(group.caller(index), request) for index, request in enumerate(shrunk)]

    async def keep_only(self, key: Key, indices: list[int]) -> None:
        if (group := self._visitor(key).groups.get(key[1])) is not None:
            group.keep_only(indices)

    async def answer(self, key: Key, replies: list[Encoded], failed: bool) -> None:
        if (group := self._visitor(key).groups.get(key[1])) is not None:
            await run_async(self._desk.answer(group, replies, failed=failed))
            self._visitor(key).groups.pop(key[1], None)

    async def let_go(self, key: Key, is_unseen: bool) -> None:
        visitor = self._visitor(key)
        visitor.replies.pop(key[1], None)
        if (ticket := visitor.tickets.pop(key[1], None)) is not None:
            ticket.hang_up()
        if (group := visitor.groups.pop(key[1], None)) is not None and is_unseen:
            group.keep_only([])

    def tend(self) -> None:
        super().tend()
        self._desk.tidy_at_once(self._desk.arena)
        if known := set(self._visitors):
            for dead in known - refs_in_scope():
                for group in list(self._visitors.pop(dead).groups.values()):
                    for index in range(len(group)):
                        group.drop(index, orphaned=True)

    # ---- Ending ----

    async def close(self) -> None:
        if not self._is_shut:
            self._spawn(self._notice_desertion())
        await super().close()

    async def _notice_desertion(self) -> None:
        progress, patience = None, Deadline(DESERTED_AFTER)
        while patience.left() > 0:
            await asyncio.sleep(SLICE)
            with contextlib.suppress(Moved):
                if progress != (progress := self._desk.arena.progress):
                    patience = Deadline(DESERTED_AFTER)
        await self.raise_flags(Flag.DESERTED)
        self._branches.raise_flags(Flag.DESERTED)
