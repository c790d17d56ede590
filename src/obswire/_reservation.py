"""The life of a slot: getting its room, and sending or discarding it."""

from collections.abc import Callable
from typing import Any

from obswire import _core
from obswire._port import Message, Packed, Port, bytes_of
from obswire._remote import RemotePort
from obswire._slot import Slot
from obswire._steps import Deadline, Steps


def model(like: Any) -> _core.Packet:
    """`like`, measured so that each of its arrays gets room of its own."""
    packet = _core.pack(like, merge_repeats=False)
    if packet.pickled:
        raise TypeError(
            "`reserve` takes dicts, lists and tuples of plain numpy arrays, numbers and strings. "
            "This value holds something else, which needs pickle: use `send`."
        )
    return packet


class Reservation:
    """The slot is the block itself if that may be kept, and otherwise private memory."""

    def __init__(self, port: Port | RemotePort, block: _core.Lease | None, model: _core.Packet):
        self._port, self._block = port, block
        in_place = block is not None and block.lendable
        self._memory = block if block and in_place else _core.private_lease(model.size)
        model.write(self._memory, False)
        self.slot = Slot(self._memory)

    @classmethod
    def make(cls, port: Port | RemotePort, model: _core.Packet, deadline: Deadline) -> Steps[Any]:
        block = (yield from port.acquire(model, deadline)) if isinstance(port, Port) else None
        return cls(port, block, model)

    def finish(self, deadline: Deadline, send: Callable[[Message], Steps[Any]]) -> Steps[None]:
        """Send the slot. `send` is for when it has no block that may be queued."""
        self.slot._end(check=True)
        port, block, memory = self._port, self._block, self._memory
        if isinstance(port, Port) and block is not None:
            if block is not memory:
                block.fill(memory)
            if not block.exports:
                yield from port.commit(block, deadline)
                return
            yield from port.persist(block.keep, deadline)
        yield from send(Packed(bytes_of(memory)))

    def discard(self) -> Steps[None]:
        """Give up the block, if it was not sent. Views of it may live on, like a batch's."""
        self.slot._end(check=False)
        port, block = self._port, self._block
        del self._block, self._memory
        if isinstance(port, Port) and block is not None:
            if block.exports and port.arena.is_attached:
                yield from port.persist(block.keep, Deadline(None))
            block.free()
