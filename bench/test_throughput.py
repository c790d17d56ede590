"""Time and CPU per message, from one sender to a receiver in another process."""

import pytest
from harness import check_delivery
from messages import MESSAGES, every_byte, one_byte
from peers import MEMCPY, TRANSPORTS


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
