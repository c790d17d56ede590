"""Messages from senders to a receiver in another process, through each transport."""

import contextlib
import sys
from functools import partial

import numpy as np
from harness import CPUS, ONE_CPU, Case, Entry, ours
from messages import (
    GROUP,
    batches,
    columns,
    every_byte,
    frames,
    grouped_steps,
    one_byte,
    rollouts,
    steps,
    take,
)
from peers.base import Pushing
from peers.via_faster_fifo import FifoPipe
from peers.via_iceoryx2 import IceoryxPipe
from peers.via_obswire import ChannelPipe, OneCpuPipe, StackingPipe
from peers.via_ray import ActorCalls, CompiledGraph, Generators, PutGet, QueuePipe

import obswire.queue

OBSWIRE = Pushing(ChannelPipe)
SOURCES = {"step": steps, "frame": frames, "rollout": rollouts, "batch": batches}
# A peer, the name of its way, and the depths worth trying with small and with large messages.
PEERS = [
    ("iceoryx2", "", Pushing(IceoryxPipe), (16, 1024), (1, 4)),
    ("faster-fifo", "", Pushing(FifoPipe), (16, 1024), (2,)),
    ("Ray's Compiled Graph", "", CompiledGraph(), (1, 8), (1, 2)),
    ("Ray's object store", "calls, ", ActorCalls(), (64,), (2, 4)),
    ("Ray's object store", "generator, ", Generators(), (64,), (4,)),
    ("Ray's object store", "`ray.put`, ", PutGet(), (32,), (4,)),
]
_OUTSIDE_RAY = {"iceoryx2": "iceoryx2", "faster-fifo": "faster_fifo"}


def check(run, count, expected):
    """Fail unless `run(count, read)` delivers just these messages, all intact."""
    received, keys = [], expected[0].keys()
    run(count, lambda message: received.append({key: np.array(message[key]) for key in keys}))
    if len(expected) > count:  # from several senders, in any order
        received, expected = (sorted(e, key=lambda m: m["reward"]) for e in (received, expected))
    np.testing.assert_equal(received, expected)


@contextlib.contextmanager
def reading(opener, source, reader=one_byte, senders=1):
    with opener() as run:
        check(run, 2, take(source(), 2) * senders)
        yield partial(run, read=reader(next(source())))


def stream(transport, source, depth=None, reader=one_byte, senders=1):
    opener = partial(transport.stream, source, depth, senders)
    return partial(reading, opener, source, reader, senders)


def _peer(name, open, setting=""):
    if "Graph" in name and sys.platform == "win32":
        return []
    needs = _OUTSIDE_RAY.get(name, "")
    return [Entry(name, open, setting, needs, ray=None if needs else "one node")]


def peers(source, reader=one_byte, senders=1):
    for name, way, transport, small, large in PEERS:
        for depth in large if source in (rollouts, batches) else small:
            open = stream(transport, source, depth, reader, senders)
            yield from _peer(name, open, f"{way}depth {depth:,}")


@contextlib.contextmanager
def stacked_by_receiver():
    with Pushing(StackingPipe).stream(steps, None) as run:
        check(run, GROUP, [columns(take(steps(), GROUP))])
        read = one_byte(None)
        yield lambda count: run(count * GROUP, read)


class StandInPipe(QueuePipe):
    queue_class = obswire.queue.Queue


def cases():
    for table, reader in {"streams": one_byte, "reading": every_byte}.items():
        for name, source in SOURCES.items():
            entries = [ours(stream(OBSWIRE, source, reader=reader))]
            if CPUS and source is not steps:
                entries.append(ours(stream(Pushing(OneCpuPipe), source, reader=reader), ONE_CPU))
            if (source, reader) != (steps, every_byte):
                yield Case(table, name, [*entries, *peers(source, reader)])

    entries = [ours(stacked_by_receiver), *peers(grouped_steps)]
    yield Case("small", f"a step, in groups of {GROUP}", entries, operations=GROUP)

    entries = [ours(partial(reading, partial(OBSWIRE.round_trips, steps, None), steps))]
    for name, _, transport, *_ in PEERS:
        if hasattr(transport, "round_trips"):
            entries += _peer(name, partial(reading, partial(transport.round_trips, steps), steps))
    yield Case("small", "a step there and back", entries)

    entries = [
        ours(stream(Pushing(StandInPipe), steps, 1024)),
        Entry("`ray.util.queue`", stream(Pushing(QueuePipe), steps, 1024)),
    ]
    yield Case("queue", "a step through a `Queue`", entries)

    for senders in (4, 16):
        entries = [ours(stream(OBSWIRE, steps, senders=senders)), *peers(steps, senders=senders)]
        # Longer rounds, since each begins and ends with a call to every sender.
        yield Case("senders", f"{senders} senders", entries, operations=senders, seconds=0.2)
