"""The time for a step to reach another process and for a step to come back."""

import time

import numpy as np
import pytest
from harness import check_delivery
from messages import one_byte, step
from peers import TRANSPORTS

PEERS = ("obswire", "iceoryx2", "faster-fifo", "Compiled Graph", "actor calls")


@pytest.mark.parametrize("peer", [peer.param(peer) for peer in TRANSPORTS if peer.name in PEERS])
def test_round_trip(harness, actors, peer):
    touch, clock = one_byte(), time.perf_counter
    rounds = []

    def timed_round(count):
        arrivals = []
        rounds.append(arrivals)

        def read(answer):
            touch(answer)
            arrivals.append(clock())

        run(count, read)

    with peer.round_trips(actors, step) as run:
        check_delivery(run, step())
        harness.time("round_trip/step", peer.name, timed_round, seconds=0.2)
    trips = np.concatenate([np.diff(arrivals) for arrivals in rounds[-harness.rounds :]])
    harness.record(p50=np.percentile(trips, 50), p99=np.percentile(trips, 99))
