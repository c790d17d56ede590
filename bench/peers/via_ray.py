"""The ways to move data that come with Ray."""

import collections
import contextlib
import itertools

import ray
import ray.util.queue
from clusters import ACTOR
from messages import payload_size, take
from senders import Actors

from peers.base import Pipe


def pipeline(calls, depth, finish):
    """Start `calls`, a lazy iterable, with at most `depth` of them unfinished."""
    started = collections.deque()
    for call in calls:
        started.append(call)
        del call  # a reference kept here would keep the result's memory from being reused
        if len(started) == depth:
            _obs = finish(started.popleft())
    while started:
        _obs = finish(started.popleft())


def _read_all(refs, read):
    for value in ray.get(refs):
        obs = read(value)
    return obs


def call_ahead(calls, depth, read):
    """Keep `depth` calls in flight, and fetch a quarter at once, which is cheaper than singly."""
    size = max(1, depth // 4)
    groups = iter(lambda: take(calls, size), [])
    pipeline(groups, depth // size, lambda refs: _read_all(refs, read))


class ActorCalls:
    """A call for each message, with `depth` calls to each sender in flight."""

    @contextlib.contextmanager
    def stream(self, source, depth, senders=1):
        with Actors.open(senders, source) as opened:

            def run(count, read):
                calls = (actor.message.remote() for _ in range(count) for actor in opened)
                call_ahead(calls, depth * senders, read)

            yield run

    @contextlib.contextmanager
    def round_trips(self, source):
        values = source()
        with Actors.open(1, source) as (actor,):

            def run(count, read):
                for value in itertools.islice(values, count):
                    _obs = read(ray.get(actor.message.remote(value)))

            yield run


class Generators:
    """A streaming generator in each sender, which runs at most `depth` messages ahead."""

    @contextlib.contextmanager
    def stream(self, source, depth, senders=1):
        with Actors.open(senders, source) as opened:
            methods = [
                a.generate.options(_generator_backpressure_num_objects=depth) for a in opened
            ]

            def run(count, read):
                for refs in zip(*(method.remote(count) for method in methods), strict=True):
                    _obs = _read_all(list(refs), read)

            yield run


class PutGet:
    """A `ray.put` for each message. Two calls are in flight, each for `depth / 2` references."""

    @contextlib.contextmanager
    def stream(self, source, depth, senders=1):
        group = depth // 2
        with Actors.open(senders, source) as opened:

            def run(count, read):
                sizes = (min(group, left) for left in range(count, 0, -group))
                calls = (actor.put.remote(size) for size in sizes for actor in opened)
                pipeline(calls, 2 * senders, lambda call: _read_all(ray.get(call), read))

            yield run


def _do_without_torch(_actor=None):
    """Spare a graph the time and memory of importing torch, which it does wherever it can."""
    from ray.experimental.channel import ChannelContext

    ChannelContext.get_current()._torch_available = False


@contextlib.contextmanager
def compiled_graph(actors, method, **options):
    """A graph that gives its input to a method of each actor."""
    import ray.dag

    _do_without_torch()
    ray.get([actor.__ray_call__.remote(_do_without_torch) for actor in actors])
    with ray.dag.InputNode() as given:
        outputs = ray.dag.MultiOutputNode([getattr(each, method).bind(given) for each in actors])
    # Its timeouts must outlast the time for which its processes are suspended.
    graph = outputs.experimental_compile(_submit_timeout=300, **options)
    try:
        yield graph
    finally:
        graph.teardown()


class CompiledGraph:
    """One graph over all senders, with `depth` executions in flight."""

    @contextlib.contextmanager
    def stream(self, source, depth, senders=1, requests=None):
        requests, size = requests or itertools.repeat(b""), payload_size(next(source())) + 2**14
        options = {"_buffer_size_bytes": size, "_max_inflight_executions": depth}
        with (
            Actors.open(senders, source) as opened,
            compiled_graph(opened, "message", **options) as graph,
        ):

            def run(count, read):
                def finish(results):
                    for result in results:
                        read(result.get())  # not bound, since a kept view would block the graph

                pipeline(map(graph.execute, itertools.islice(requests, count)), depth, finish)

            yield run

    def round_trips(self, source):
        return self.stream(source, depth=1, requests=source())


class QueuePipe(Pipe):
    """`put` and `get` on a `ray.util.queue.Queue`, or on a stand-in."""

    queue_class = ray.util.queue.Queue

    def __init__(self, like, depth, senders):
        self.queue = self.queue_class(depth * senders, actor_options=dict(ACTOR))

    def sender(self):
        return self.queue.put

    def receiver(self):
        get = self.queue.get

        def receive(count, read):
            for _ in range(count):
                _obs = read(get())

        return receive

    def close(self):
        self.queue.shutdown(force=True)
