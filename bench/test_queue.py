"""`obswire.queue.Queue` beside the queue that it stands in for, on items of 1 kB."""

import functools

import pytest
from harness import check_delivery
from messages import blob
from peers.base import Pushing
from peers.via_ray import QueuePipe

import obswire.queue

MAXSIZE = 1024


class StandInPipe(QueuePipe):
    queue_class = obswire.queue.Queue


def array():
    return blob(1000)["obs"]


def raw_bytes():
    return array().tobytes()


PEERS = (Pushing("obswire", pipe=StandInPipe), Pushing("ray.util.queue", pipe=QueuePipe))


@pytest.mark.parametrize("peer", [peer.param(peer) for peer in PEERS])
@pytest.mark.parametrize("item", ["bytes", "array"])
def test_queue(harness, actors, peer, item):
    make = {"bytes": raw_bytes, "array": array}[item]
    with peer.stream(actors, make, MAXSIZE) as run:
        check_delivery(run, make())
        harness.time(f"queue/{item}", peer.name, functools.partial(run, read=len))
