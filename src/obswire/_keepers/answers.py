"""Making a call act once, however often Ray delivers it."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable, Coroutine, Iterable
from typing import Any

from obswire._errors import Broken

# Seconds that an answer waits for its receipt. By then Ray has long given up a node that it cannot
# reach, so the caller is dead or has stopped listening.
_KEPT_FOR = 300.0
# A delivery that was held up on a broken connection may come after the receipt. So the ids of this
# many settled calls are remembered.
_REMEMBERED = 2**16


class Answers:
    """The answers of one keeper, each kept until its caller has it."""

    def __init__(self) -> None:
        self._answers: dict[int, asyncio.Task[Any]] = {}
        self._ready_since: dict[int, float] = {}  # oldest first
        self._settled: OrderedDict[int, None] = OrderedDict()

    async def once(self, call: int, work: Callable[[], Coroutine[Any, Any, Any]]) -> Any:
        """Do the work at the call's first delivery, and give every delivery the same outcome."""
        if call in self._settled:
            raise Broken(
                f"This call was answered, but the answer could not be delivered for {_KEPT_FOR:g} "
                "s, and has been discarded. Check the network between the nodes."
            )
        if call not in self._answers:
            self._answers[call] = asyncio.create_task(self._timed(call, work))
        return await self._answers[call]

    async def _timed(self, call: int, work: Callable[[], Coroutine[Any, Any, Any]]) -> Any:
        try:
            return await work()
        finally:
            self._ready_since[call] = time.monotonic()

    def settle(self, calls: Iterable[int]) -> None:
        for call in calls:
            self._answers.pop(call, None)
            self._ready_since.pop(call, None)
            self._settled[call] = None
        while len(self._settled) > _REMEMBERED:
            self._settled.popitem(last=False)

    def forget_the_unclaimed(self) -> None:
        too_old = time.monotonic() - _KEPT_FOR
        self.settle([call for call, since in self._ready_since.items() if since < too_old])
