"""A service's site on a node other than its own. It takes that node's calls, as a server would."""

import itertools
from dataclasses import dataclass

from obswire._errors import Closed
from obswire._keepers.outpost import Outpost
from obswire._keepers.site import in_thread
from obswire._transport import native
from obswire._transport.address import Settings
from obswire._transport.desk import LocalDesk
from obswire._transport.messages import Encoded
from obswire._transport.states import Ending
from obswire._transport.visitor import LONGEST_POLL, Answer
from obswire._transport.waiting import Deadline, Expired, run_async

BATCH_BYTES = 2**20  # a batch of requests or of replies is larger only if it has just one
_BATCH_CALLS = 256

# A call that an outpost has taken: the number of its group, and its index there.
Slip = tuple[int, int]


@dataclass(frozen=True)
class CallBatch:
    """One answer to `collect_calls`."""

    requests: dict[Slip, Encoded]
    abandoned: list[Slip]  # calls of earlier batches whose callers have gone
    next_size: int  # of a request that is over the limit by itself, or 0
    is_last: bool  # the service is closed, and all of this node's calls have been collected


class ServiceOutpost(Outpost):
    """The home site makes all the Ray calls that move requests and replies."""

    def __init__(self, name: str, settings: Settings, transit: int) -> None:
        super().__init__(name, settings, transit)
        self._desk = LocalDesk(self._host)
        self._groups: dict[int, native.Group] = {}
        self._numbers = itertools.count()

    def tend(self) -> None:
        super().tend()
        self._desk.tidy_at_once(self._desk.arena)

    async def collect_calls(self, limit: int) -> CallBatch:
        """Up to `limit` bytes of requests, as soon as there are any."""
        group, is_last = native.Group(self._desk.strays, _BATCH_CALLS, 0), False
        try:
            await run_async(self._desk.take(group, Deadline(LONGEST_POLL), stacks=False))
        except Expired:
            pass
        except Closed:
            is_last = True
        requests = await run_async(self._desk.requests_in(group))
        totals = list(itertools.accumulate(request.buffer.size for request in requests))
        fitting = [index for index, total in enumerate(totals) if total <= limit]
        group.keep_only(fitting)
        number = next(self._numbers)
        batch = CallBatch(
            {(number, i): self._compressor.shrink(requests[i].encoded()) for i in fitting},
            self._drop_abandoned(),
            totals[0] if totals and not fitting else 0,
            is_last,
        )
        self._transit.ask_for(sum(request.data.nbytes for request in batch.requests.values()))
        self._groups[number] = group
        return batch

    def _drop_abandoned(self) -> list[Slip]:
        abandoned = []
        for number, group in list(self._groups.items()):
            if not any(map(group.is_open, range(len(group)))):
                del self._groups[number]
                continue
            for index in self._desk.abandoned_in(group):
                group.drop(index)
                abandoned.append((number, index))
        return abandoned

    async def deliver(self, answers: dict[Slip, Answer]) -> None:
        self._transit.ask_for(sum(answer.size for answer in answers.values()))
        for (number, index), answer in answers.items():
            if (group := self._groups.get(number)) is None:
                continue
            if answer.message is None:
                group.drop(index, answer.ending is Ending.ORPHANED)
            else:
                failed = answer.ending is Ending.FAILED
                await run_async(self._desk.answer_one(group, index, answer.message, failed))

    async def retire(self) -> bool:
        """End if there is no call here. The node's next call then gets a new outpost."""
        return await in_thread(self._arenas.end_if_unused)
