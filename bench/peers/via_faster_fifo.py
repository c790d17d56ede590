"""faster-fifo, read with `get_many`, and with a fixed layout in place of its default pickle."""

import ctypes

from senders import Children

from peers.base import Pipe
from peers.layout import Layout, fill

_FRAMING = 64  # more than the queue adds to a message
_PATIENCE = 20.0  # seconds: it cannot wait without a timeout


def _unchanged(message):
    return message


class FifoPipe(Pipe):
    hosts = Children

    def __init__(self, like, depth, senders):
        import faster_fifo

        self._layout = Layout(like)
        size = depth * senders * (self._layout.size + _FRAMING)
        self._queue = faster_fifo.Queue(size, dumps=_unchanged, loads=self._layout.views)

    def sender(self):
        # It takes one contiguous buffer, so the leaves are first gathered in one that is reused.
        buffer = (ctypes.c_char * self._layout.size)()
        views = self._layout.views(buffer)

        def send(value):
            fill(views, value)
            self._queue.put(buffer, timeout=_PATIENCE)

        return send

    def receiver(self):
        def receive(count, read):
            while count:
                values = self._queue.get_many(timeout=_PATIENCE, max_messages_to_get=count)
                count -= len(values)
                for value in values:
                    _obs = read(value)

        return receive
