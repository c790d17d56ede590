"""obswire, used as its README shows, with no setting changed."""

from itertools import islice

import obswire as ow
from peers.base import Pipe, Pushing


class ChannelPipe(Pipe):
    def __init__(self, like, depth, senders):
        self.channel = ow.Channel(maxsize=depth)

    def sender(self):
        return self.channel.send

    def receiver(self):
        def receive(count, read):
            for batch in islice(self.channel, count):
                read(batch.value)

        return receive

    def close(self):
        self.channel.destroy()


OBSWIRE = Pushing("obswire", pipe=ChannelPipe)
