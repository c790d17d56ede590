"""obswire, used as its README shows, with no setting changed."""

from itertools import islice

from messages import GROUP

import obswire as ow
from peers.base import Pipe


class ChannelPipe(Pipe):
    def __init__(self, like, depth, senders):
        self.channel = ow.Channel(maxsize=depth)

    def sender(self):
        return self.channel.send

    def receiver(self):
        def receive(count, read):
            for batch in islice(self.channel, count):
                _obs = read(batch)

        return receive

    def close(self):
        self.channel.destroy()


class OneCpuPipe(ChannelPipe):
    """The sender's second copying thread cannot help."""

    one_cpu = True


class StackingPipe(ChannelPipe):
    """Messages are sent singly, and received as columns."""

    def receiver(self):
        def receive(count, read):
            for left in range(count, 0, -GROUP):
                _obs = read(self.channel.receive_stacked(min(left, GROUP)))

        return receive
