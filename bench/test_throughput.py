"""Time and CPU per message, from one sender to a receiver in another process."""

import numpy as np
import pytest
from harness import check_delivery
from messages import MESSAGES, every_byte, one_byte, step
from peers import MEMCPY, TRANSPORTS
from peers.base import Pushing
from peers.via_obswire import ChannelPipe


@pytest.fixture(
    scope="module",
    params=[p for m in MESSAGES for peer in (*TRANSPORTS, MEMCPY) for p in peer.at_each_depth(m)],
)
def link(request, actors):
    """An open stream, which the two receivers share because it is slow to set up."""
    peer, make, depth = request.param
    with peer.stream(actors, make, depth) as run:
        check_delivery(run, make())
        yield peer, make, depth, run


@pytest.mark.parametrize("receiver", [one_byte, every_byte])
def test_throughput(harness, link, receiver):
    peer, make, depth, run = link
    read = receiver(make())
    harness.time(f"{receiver.__name__}/{make.__name__}", peer.name, lambda n: run(n, read))
    harness.record(depth=depth)


GROUP = 256


class StackingPipe(ChannelPipe):
    def receiver(self):
        def receive(count, read):
            for left in range(count, 0, -GROUP):
                read(self.channel.receive_stacked(min(left, GROUP)))

        return receive


STACKED = Pushing(f"obswire, stacked({GROUP})", pipe=StackingPipe)


def test_steps_as_columns(harness, actors):
    with STACKED.stream(actors, step, None) as run:
        groups = []
        run(GROUP, groups.append)
        np.testing.assert_equal(groups, [{k: np.stack([v] * GROUP) for k, v in step().items()}])
        harness.time("one_byte/step", STACKED.name, lambda n: run(n, lambda c: c["obs"].item(0)))
