"""What `Channel` and `Latest` have in common."""

import contextlib
from typing import Self

from obswire._api.link import Link
from obswire._errors import Broken
from obswire._transport import native
from obswire._transport.proxy import RemotePort
from obswire._transport.waiting import Deadline, run
from obswire._units import format_size


class Handle:
    """A picklable handle, whose creator's `with` block destroys what it stands for."""

    _link: Link
    _is_creator = False
    # The arenas that the extension tries first, without any Python.
    _outbox = _inbox = native.Arena()

    def __getstate__(self) -> Link:
        return self._link

    def __setstate__(self, link: Link) -> None:
        self._link = link

    @property
    def capacity(self) -> int:
        """The bytes that it takes from the object store of each node that uses it."""
        return self._link.address.capacity

    @property
    def max_message_size(self) -> int:
        """The most bytes that one message may take, with its metadata."""
        return self._link.address.max_message_size

    def close(self) -> None:
        """Refuse any more messages, on all nodes. What was sent can still be received."""
        with contextlib.suppress(Broken):
            run(self._link.ask("close"))

    def destroy(self) -> None:
        """End it now, for everyone, with `Broken`. Its memory goes when the last view does."""
        self._link.destroy()

    def _counter(self, name: str) -> int:
        """One of the counters of the arena that this process reads, if it can, with no Ray call."""
        if not self._inbox.is_attached:
            port = run(self._link.port(Deadline(None), writing=False))
            if isinstance(port, RemotePort):
                return int(run(self._link.ask("counter", name)))
            self._inbox = port.arena
        return int(getattr(self._inbox, name))

    def __repr__(self) -> str:
        address, attachment = self._link.address, self._link.attachment()
        state = ", gone" if address.fate else ""
        if attachment is not None:
            with contextlib.suppress(Broken):
                state = ", closed" if attachment.arena.flags & native.SHUT else state
        return f"<{address.settings.name}: {format_size(address.capacity)}{state}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._is_creator:
            self.destroy()
