"""The ways to move data that come with Ray."""

import collections
import contextlib
import copy
import dataclasses
import sys

import pytest
import ray
import ray.dag
import ray.util.queue
from messages import payload_size
from ray.experimental.channel import ChannelContext

from peers.base import Peer, Pipe, Pushing

_INLINE_LIMIT = 100 * 1024  # Ray puts larger arguments and results in its store


def _pipeline(calls, depth, finish):
    """Start `calls`, a lazy iterable, with at most `depth` of them unfinished."""
    started = collections.deque()
    for call in calls:
        started.append(call)
        del call  # a reference kept here would keep the result's memory from being reused
        if len(started) == depth:
            finish(started.popleft())
    while started:
        finish(started.popleft())


class ActorCalls(Peer):
    """A call for each message, with `depth` calls to each sender in flight."""

    @contextlib.contextmanager
    def stream(self, actors, make, depth, senders=1):
        with actors.open(senders, make) as opened:

            def run(count, read):
                calls = (actor.message.remote() for _ in range(count) for actor in opened)
                _pipeline(calls, depth * senders, lambda call: read(ray.get(call)))

            yield run

    @contextlib.contextmanager
    def round_trips(self, actors, make):
        value = make()
        with actors.open(1, make) as (actor,):

            def run(count, read):
                for _ in range(count):
                    read(ray.get(actor.message.remote(value)))

            yield run


class Generators(Peer):
    """A streaming generator in each sender, which runs at most `depth` messages ahead."""

    @contextlib.contextmanager
    def stream(self, actors, make, depth, senders=1):
        with actors.open(senders, make) as opened:
            methods = [
                a.generate.options(_generator_backpressure_num_objects=depth) for a in opened
            ]

            def run(count, read):
                for refs in zip(*(method.remote(count) for method in methods), strict=True):
                    for ref in refs:
                        read(ray.get(ref))

            yield run


@dataclasses.dataclass(frozen=True)
class PutGet(Peer):
    """A `ray.put` for each message. Two calls are in flight, each for `depth / 2` references."""

    deep_copy: bool = False

    @contextlib.contextmanager
    def stream(self, actors, make, depth, senders=1):
        group = depth // 2
        with actors.open(senders, make) as opened:

            def run(count, read):
                def finish(call):
                    for value in ray.get(ray.get(call)):
                        read(copy.deepcopy(value) if self.deep_copy else value)

                sizes = (min(group, left) for left in range(count, 0, -group))
                calls = (actor.put.remote(size) for size in sizes for actor in opened)
                _pipeline(calls, 2 * senders, finish)

            yield run


def _do_without_torch(_actor):
    """Spare a graph the time and memory of importing torch, which it does wherever it can."""
    ChannelContext.get_current()._torch_available = False


class CompiledGraph(Peer):
    """One graph over all senders, with `depth` executions in flight."""

    @contextlib.contextmanager
    def stream(self, actors, make, depth, senders=1, request=b""):
        if sys.platform == "win32":
            pytest.skip("Compiled Graph does not run on Windows")
        with actors.open(senders, make) as opened:
            ray.get([actor.__ray_call__.remote(_do_without_torch) for actor in opened])
            with ray.dag.InputNode() as given:
                outputs = ray.dag.MultiOutputNode([actor.message.bind(given) for actor in opened])
            graph = outputs.experimental_compile(
                _buffer_size_bytes=payload_size(make()) + 2**14, _max_inflight_executions=depth
            )

            def run(count, read):
                def finish(results):
                    for result in results:
                        read(result.get())

                _pipeline((graph.execute(request) for _ in range(count)), depth, finish)

            try:
                yield run
            finally:
                graph.teardown()

    def round_trips(self, actors, make):
        return self.stream(actors, make, depth=1, request=make())


class QueuePipe(Pipe):
    """`put` and `get` on a `ray.util.queue.Queue`, or on a stand-in."""

    queue_class = ray.util.queue.Queue

    def __init__(self, like, depth, senders):
        self.queue = self.queue_class(depth * senders, actor_options={"num_cpus": 0})

    def sender(self):
        return self.queue.put

    def receiver(self):
        get = self.get

        def receive(count, read):
            for _ in range(count):
                read(get())

        return receive

    @property
    def get(self):
        return self.queue.get

    def close(self):
        self.queue.shutdown(force=True)


class ReferenceQueuePipe(QueuePipe):
    """The same, but large messages go by reference, so the queue's actor does not copy them."""

    def __init__(self, like, depth, senders):
        super().__init__(like, depth, senders)
        self._large = payload_size(like) > _INLINE_LIMIT

    def sender(self):
        # Inside a list, or Ray would fetch the object for the queue's actor.
        return (lambda value: self.queue.put([ray.put(value)])) if self._large else self.queue.put

    @property
    def get(self):
        return (lambda: ray.get(self.queue.get()[0])) if self._large else self.queue.get


ACTOR_CALLS = ActorCalls("actor calls", small=(8, 64), large=(2, 4))
RAY_PEERS = (
    CompiledGraph("Compiled Graph", small=(1, 8), large=(1, 2)),
    ACTOR_CALLS,
    Generators("streaming generator", small=(64,), large=(2, 4)),
    PutGet("ray.put/get", small=(32,), large=(2, 4)),
    PutGet("ray.put/get, deep copy", small=(32,), large=(2,), deep_copy=True),
    Pushing("ray.util.queue", small=(64,), large=(2,), pipe=ReferenceQueuePipe),
)
