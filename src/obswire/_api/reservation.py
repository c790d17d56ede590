"""The life of a slot: getting its room, and sending or discarding it."""

import contextlib
from collections.abc import Callable
from typing import Any, Self

from obswire._api.slot import Slot
from obswire._codec import native as codec
from obswire._errors import Broken, TooLarge
from obswire._transport import native
from obswire._transport.local import commit
from obswire._transport.messages import Encoded, Message, bytes_of
from obswire._transport.port import Port
from obswire._transport.sleeping import persist
from obswire._transport.states import Moved, Outcome
from obswire._transport.waiting import Deadline, Steps, run


def measure_model(like: Any) -> codec.Draft:
    """`like`, measured so that each of its arrays gets room of its own."""
    draft = codec.pack(like, merge_repeats=False)
    if draft.pickled:
        raise TypeError(
            "`reserve` takes containers and records of plain numpy arrays, numbers and strings. "
            "This value holds something else, which needs pickle: use `send`."
        )
    return draft


class Reservation:
    """The slot is the block itself if that may be kept, and otherwise private memory."""

    def __init__(self, block: native.Lease | None, model: codec.Draft) -> None:
        self._block = block
        self._memory = block if block and block.lendable else codec.private_buffer(model.size)
        model.write(self._memory, False)
        self.slot = Slot(self._memory)

    @classmethod
    def at_once(cls, arena: native.Arena, model: codec.Draft) -> Self | None:
        """The common case of `make`: None if there is anything to wait for or to explain."""
        if not arena.is_attached:
            return None
        block = native.Lease(arena)
        try:
            if block.acquire(model.size, 0, False, False) is Outcome.DONE:
                return cls(block, model)
        except (Broken, Moved, TooLarge):
            pass
        block.free()
        return None

    @classmethod
    def make(cls, port: Port, model: codec.Draft, deadline: Deadline) -> Steps[Self]:
        return cls((yield from port.reserve(model, deadline)), model)

    def finish_at_once(self) -> bool:
        """End the slot, and send it if that takes no copy and no wait. If not, use `finish`."""
        self.slot._end(check=True)
        block = self._block
        if block is not self._memory or block.exports:
            return False
        try:
            return block.commit(0) is Outcome.DONE
        except (Broken, Moved):
            return False

    def finish(self, deadline: Deadline, send: Callable[[Message], Steps[Any]]) -> Steps[None]:
        """Send the slot. `send` is for when it has no block that may be queued."""
        block, memory = self._block, self._memory
        # The channel may have grown, or this node's outpost ended, while the slot was open.
        with contextlib.suppress(Broken, Moved):
            if block is not None:
                if block is not memory:
                    block.fill(memory)
                if not block.exports:
                    yield from commit(block, deadline)
                    return
                yield from persist(block.keep, deadline)
        yield from send(Encoded(bytes_of(memory)))

    def discard(self) -> None:
        """Give up the block, if it was not sent. Views of it may live on, like a batch's."""
        self.slot._end(check=False)
        block = self._block
        del self._block, self._memory
        if block is not None:
            if block.exports:
                with contextlib.suppress(Broken, Moved):
                    run(persist(block.keep, Deadline(None)))
            block.free()
