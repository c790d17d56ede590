"""The yardstick: one copy of a message's bytes, in one process, and then the read."""

import contextlib

import numpy as np

from peers.base import Peer
from peers.layout import Layout, fill


class Memcpy(Peer):
    @contextlib.contextmanager
    def stream(self, actors, make, depth):
        value = make()
        layout = Layout(value)
        source, target = (np.zeros(layout.size, np.uint8).data for _ in range(2))
        fill(layout.views(source), value)
        copied = layout.views(target)

        def run(count, read):
            for _ in range(count):
                target[:] = source
                read(copied)

        yield run


MEMCPY = Memcpy("memcpy")
