"""The newest version of one value, such as a policy's weights."""

import operator
from typing import Any

from obswire._api.handle import Handle
from obswire._api.link import Link
from obswire._codec import native as codec
from obswire._errors import Empty
from obswire._transport.port import Port, Received
from obswire._transport.proxy import RemotePort
from obswire._transport.waiting import Deadline, Expired, Steps, run

# A small array that is kept, such as a statistic, must not keep its whole version's memory.
_DETACH_BELOW = 2**14


class Latest(Handle):
    """Hands the newest version of a value to any number of readers, with one transfer per node.

    The handle can be passed to any task or actor. It lives no longer than its creator.

    Args:
        capacity: Bytes to take from the object store on each node that reads. A version may take
            up to `max_message_size`, which is at least a quarter of that.

    Raises:
        CapacityError: The store cannot safely hold that capacity.
    """

    __module__ = "obswire"

    def __init__(self, capacity: int | str | None = None) -> None:
        self._link = Link.create("latest", capacity, on_full="keep_newest")
        self._is_creator = True

    def publish(self, value: Any) -> int:
        """Replace the value, and return its version, from 1 up. This never waits for readers.

        Raises:
            TooLarge: The value is over `max_message_size`.
            Closed: `close` was called.
            Broken: It is gone.
        """
        packet, deadline = codec.pack(value), Deadline(None)
        self._link.check_size(packet.size)
        port = run(self._link.port(deadline, writing=True))
        return run(port.send(packet, deadline))

    def get(self, *, newer_than: int = 0, timeout: float | None = None) -> tuple[int, Any]:
        """The newest `(version, value)`, once its version is above `newer_than`.

        The value is private and writable, and never a mix of versions. With `timeout=0`, finding
        that there is nothing newer takes no Ray call.

        Raises:
            Empty: No such version came within `timeout` seconds. None waits, and 0 does not.
            Closed: `close` was called, and there is no such version.
            Broken: It is gone.
        """
        deadline, floor = Deadline(timeout), max(operator.index(newer_than), 0)

        def read(port: Port | RemotePort) -> Steps[Received]:
            return port.newest(floor, deadline)

        try:
            received = run(self._link.through_port(deadline, read, writing=False))
        except Expired:
            raise Empty(
                f"No version above {newer_than} was published within {deadline.timeout:g} s. "
                "Go on with the one you have, or allow a longer `timeout`."
            ) from None
        return received.order, codec.decode(received.lease, received.handles, _DETACH_BELOW)

    @property
    def version(self) -> int:
        """The newest version that has reached this node, or 0. Asking takes no Ray call."""
        return self._counter("sent")
