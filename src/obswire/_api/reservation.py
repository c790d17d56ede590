"""The life of a slot: getting its room, and sending or discarding it."""

import contextlib

from obswire._api.slot import Slot
from obswire._errors import Broken
from obswire._memory.native import Buffer, private_buffer
from obswire._shm import native
from obswire._shm.local import commit
from obswire._shm.messages import Encoded, bytes_of
from obswire._shm.sleeping import retry
from obswire._shm.states import Moved
from obswire._shm.waiting import Deadline, Expired, Steps, run
from obswire._wire import native as wire

native.set_slot_class(Slot)


class Reservation(native.ReservationBase):
    """The context manager that `Channel.reserve` returns. Its base class does the common case."""

    __slots__ = ()

    def _wait_for_room(self, model: wire.Draft) -> tuple[native.Lease | None, Buffer]:
        if model.pickled:
            raise TypeError(
                "`reserve` takes containers and records of plain numpy arrays, numbers and "
                "strings. This value holds something else, which needs pickle: use `send`."
            )
        deadline = Deadline(self._timeout)
        block = run(self._channel._write(model, deadline, lambda to: to.reserve(model, deadline)))
        memory = block if block and block.lendable else private_buffer(model.size)
        model.write(memory, False)
        return block, memory

    def _send(self) -> None:
        self._slot._end_after_checking()
        run(self._sending())

    def _sending(self) -> Steps[None]:
        block, memory, deadline = self._block, self._memory, Deadline(self._timeout)
        try:
            # The channel may have grown, or this node's replica ended, while the slot was open.
            with contextlib.suppress(Broken, Moved):
                if block is not None:
                    if block is not memory:
                        block.fill(memory)
                    if not block.exports:
                        yield from commit(block, deadline)
                        return
                    yield from retry(block.keep, deadline)
        except Expired:
            raise self._channel._full(memory.size, deadline) from None
        yield from self._channel._send(Encoded(bytes_of(memory)), deadline)

    @staticmethod
    def _give_up(block: native.Lease) -> None:
        """Give back a block, unless it was sent. Views of it may live on, like a batch's."""
        if block.exports:
            with contextlib.suppress(Broken, Moved):
                run(retry(block.keep, Deadline(None)))
        block.free()
