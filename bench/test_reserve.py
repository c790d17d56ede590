"""What `reserve()` itself costs, by the size of the message: the sender writes one byte."""

import functools

import pytest
from messages import blob, one_byte
from peers.base import Pushing
from peers.via_obswire import OBSWIRE, ChannelPipe

SIZES = {"1kB": 10**3, "100kB": 10**5, "1MB": 10**6, "10MB": 10**7, "50MB": 5 * 10**7}
DEPTH = 2  # what the largest size leaves room for, so that nothing but the size differs
MARK = 42


class ReservingPipe(ChannelPipe):
    def sender(self):
        def send(like):
            with self.channel.reserve(like) as slot:
                slot["obs"][0] = MARK

        return send


PEER = Pushing("obswire", pipe=ReservingPipe)


@pytest.mark.parametrize("size", [PEER.param(s, id=s, thorough=s != "50MB") for s in SIZES])
def test_reserve(harness, actors, size):
    read = one_byte()
    with PEER.stream(actors, functools.partial(blob, SIZES[size]), DEPTH) as run:
        seen = []
        run(1, lambda value: seen.append((read(value), value["obs"].nbytes)))
        assert seen == [(MARK, SIZES[size])]
        harness.time(f"reserve/{size}", PEER.name, lambda n: run(n, read))


@pytest.mark.parametrize(("peer", "name"), [(PEER, "obswire"), (OBSWIRE, "obswire, by `send`")])
def test_a_small_message_at_default_settings(harness, actors, peer, name):
    read = one_byte()
    with peer.stream(actors, functools.partial(blob, SIZES["1kB"]), None) as run:
        harness.time("reserve/1kB, no maxsize", name, lambda n: run(n, read))
