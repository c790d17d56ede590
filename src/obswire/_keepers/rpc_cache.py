"""Making an RPC act once, however often Ray delivers it."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable, Coroutine, Iterable
from typing import Any

from obswire._errors import Broken

# Seconds that a response waits to be acknowledged. By then Ray has long given up a node that it
# cannot reach, so the caller is dead or has stopped listening.
_KEPT_FOR = 300.0
# A delivery that was held up on a broken connection may come after the acknowledgement. So the ids
# of this many forgotten responses are remembered.
_REMEMBERED = 2**16


class RpcCache:
    """The responses of one keeper, each kept until its caller has it."""

    def __init__(self) -> None:
        self._responses: dict[int, asyncio.Task[Any]] = {}
        self._ready_since: dict[int, float] = {}  # oldest first
        self._forgotten: OrderedDict[int, None] = OrderedDict()

    def once(self, rpc: int, work: Callable[[], Coroutine[Any, Any, Any]]) -> asyncio.Task[Any]:
        """Start the work at the RPC's first delivery, and give every delivery the same task."""
        if rpc in self._forgotten:
            raise Broken(
                f"The keeper responded, but its response could not be delivered for {_KEPT_FOR:g} "
                "s, and has been discarded. Check the network between the nodes."
            )
        if rpc not in self._responses:
            self._responses[rpc] = asyncio.create_task(self._timed(rpc, work))
        return self._responses[rpc]

    async def _timed(self, rpc: int, work: Callable[[], Coroutine[Any, Any, Any]]) -> Any:
        try:
            return await work()
        finally:
            self._ready_since[rpc] = time.monotonic()

    def forget(self, rpcs: Iterable[int]) -> None:
        for rpc in rpcs:
            self._responses.pop(rpc, None)
            self._ready_since.pop(rpc, None)
            self._forgotten[rpc] = None
        while len(self._forgotten) > _REMEMBERED:
            self._forgotten.popitem(last=False)

    def forget_the_unclaimed(self) -> None:
        too_old = time.monotonic() - _KEPT_FOR
        self.forget([rpc for rpc, since in self._ready_since.items() if since < too_old])
