"""Time per step when several senders feed one receiver."""

import pytest
from harness import check_delivery
from messages import one_byte, step
from peers import TRANSPORTS


@pytest.mark.parametrize("peer", [p.param(p) for p in TRANSPORTS if "deep copy" not in p.name])
@pytest.mark.parametrize(
    "senders", [pytest.param(n, marks=[] if n == 4 else pytest.mark.thorough) for n in (1, 4, 16)]
)
def test_senders(harness, actors, peer, senders):
    depth, read = peer.depths(step)[-1], one_byte()
    with peer.stream(actors, step, depth, senders) as run:
        check_delivery(run, step(), senders)
        # Longer rounds, since each begins and ends with a call to every sender.
        harness.time(
            f"senders/{senders}", peer.name, lambda n: run(n, read), senders=senders, seconds=0.2
        )
