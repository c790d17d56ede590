"""The life of a slot: getting its room, and sending or discarding it."""

import contextlib
from typing import TYPE_CHECKING, Any

from obswire._api.slot import Slot
from obswire._codec import native as codec
from obswire._errors import Broken
from obswire._transport import native
from obswire._transport.local import commit
from obswire._transport.messages import Encoded, bytes_of
from obswire._transport.sleeping import persist
from obswire._transport.states import Moved
from obswire._transport.waiting import Deadline, Expired, Steps, run

if TYPE_CHECKING:
    from obswire._api.channel import Channel


class Reservation:
    """The context manager that `Channel.reserve` returns.

    The slot's memory is the channel's block itself if that may be kept, and is otherwise private.
    """

    __slots__ = ("_block", "_channel", "_like", "_memory", "_slot", "_timeout")

    _block: native.Lease | None
    _memory: codec.Buffer

    def __init__(self, channel: "Channel", like: Any, timeout: float | None) -> None:
        self._channel, self._like, self._timeout = channel, like, timeout

    def __enter__(self) -> Slot:
        if hasattr(self, "_slot"):
            raise RuntimeError("This slot has been opened once already. Call `reserve` again.")
        found = native.reserve(self._channel._outbox, self._like, self._timeout)
        if isinstance(found, native.Lease):
            self._block = self._memory = found
        else:
            self._block, self._memory = self._wait_for_room(found)
        self._slot = Slot(self._memory)
        return self._slot

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: object) -> None:
        block = self._block
        try:
            self._slot._end(check=kind is None)
            if block is self._memory and kind is None and native.send_reserved(block):
                block = None
            elif kind is None:
                run(self._send())
        finally:
            del self._block, self._memory
            if block is not None:
                _give_up(block)

    def _wait_for_room(self, model: codec.Draft) -> tuple[native.Lease | None, codec.Buffer]:
        if model.pickled:
            raise TypeError(
                "`reserve` takes containers and records of plain numpy arrays, numbers and "
                "strings. This value holds something else, which needs pickle: use `send`."
            )
        deadline = Deadline(self._timeout)
        block = run(self._channel._write(model, deadline, lambda to: to.reserve(model, deadline)))
        memory = block if block and block.lendable else codec.private_buffer(model.size)
        model.write(memory, False)
        return block, memory

    def _send(self) -> Steps[None]:
        """Send the slot, when that takes a copy or a wait."""
        block, memory, deadline = self._block, self._memory, Deadline(self._timeout)
        try:
            # The channel may have grown, or this node's outpost ended, while the slot was open.
            with contextlib.suppress(Broken, Moved):
                if block is not None:
                    if block is not memory:
                        block.fill(memory)
                    if not block.exports:
                        yield from commit(block, deadline)
                        return
                    yield from persist(block.keep, deadline)
        except Expired:
            raise self._channel._full(memory.size, deadline) from None
        yield from self._channel._send(Encoded(bytes_of(memory)), deadline)


def _give_up(block: native.Lease) -> None:
    """Give back a block, unless it was sent. Views of it may live on, like a batch's."""
    if block.exports:
        with contextlib.suppress(Broken, Moved):
            run(persist(block.keep, Deadline(None)))
    block.free()
