"""Messages between two Ray nodes, at default settings.

Both nodes run on this machine, unless BENCH_CLUSTER has the address of a cluster. Then run this on
one of its nodes, and the sender goes to another, which needs obswire too.
"""

import contextlib
import copy
import functools
import itertools
import sys
from functools import partial

import numpy as np
import ray
from clusters import ACTOR, ADDRESS
from harness import Case, Entry, ours
from messages import GROUP, columns, one_byte, rollouts, steps, take
from peers.via_ray import call_ahead
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

import obswire as ow
from cases.streams import check

GAMES = ("breakout", "ms_pacman", "pong", "seaquest")


@functools.cache
def atari_rollouts():
    """One from each game, played at random, with the usual stacks of four 84x84 frames."""
    from ale_py import vector_env

    played, rng = [], np.random.default_rng(0)
    for game in GAMES:
        env = vector_env.AtariVectorEnv(game, 1, num_threads=1)
        env.reset(seed=0)
        actions = rng.integers(env.single_action_space.n, size=(256, 1))
        frames = [env.step(action)[0][0].copy() for action in actions][128:]
        played.append(next(rollouts()) | {"obs": np.stack(frames)})
    return played


STREAMS = {
    "step": lambda: take(steps(), 4 * GROUP),
    "rollout of noise": lambda: take(rollouts(), 2),
    "rollout from Atari": atari_rollouts,
}


class Sender:
    def open(self, values, channel=None):
        self._values = itertools.cycle(copy.deepcopy(values))  # out of Ray's store
        self._channel, self._version = channel, 0

    def message(self):
        return next(self._values)

    def group(self):
        values = [next(self._values) for _ in range(GROUP)]
        return {key: np.array([value[key] for value in values]) for key in values[0]}

    def send(self, count):
        for value in itertools.islice(self._values, count):
            self._channel.send(value)

    def call(self, count, at_once):
        for start in range(0, count, at_once):
            values = itertools.islice(self._values, min(at_once, count - start))
            for call in [self._channel.submit(value) for value in values]:
                call.result()

    def follow(self, count, done):
        """Read each version of a `Latest`, and say when that is done."""
        for _ in range(count):
            self._version, _ = self._channel.get(newer_than=self._version)
            done.send(None)


@contextlib.contextmanager
def far_sender():
    ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])  # other nodes lack this file
    here = ray.get_runtime_context().get_node_id()
    there = next(n["NodeID"] for n in ray.nodes() if n["Alive"] and n["NodeID"] != here)
    strategy = NodeAffinitySchedulingStrategy(there, soft=False)
    sender = ray.remote(scheduling_strategy=strategy, **ACTOR)(Sender).remote()
    yield sender
    ray.kill(sender)


@contextlib.contextmanager
def by_channel(stream):
    def run(count, read):
        sending = sender.send.remote(count)
        for batch in itertools.islice(channel, count):
            _obs = read(batch)
        ray.get(sending)

    with far_sender() as sender, ow.Channel() as channel:
        ray.get(sender.open.remote(values := STREAMS[stream](), channel))
        check(run, len(values), values)
        yield partial(run, read=one_byte(None))


@contextlib.contextmanager
def by_calls(stream, depth, grouped=False):
    """A call for each message or group of them, with `depth` calls in flight."""

    def run(count, read):
        method, calls = (sender.group, count // GROUP) if grouped else (sender.message, count)
        call_ahead((method.remote() for _ in range(calls)), depth, read)
        if grouped and count % GROUP:  # rounded up, at the peer's cost
            ray.get(method.remote())

    with far_sender() as sender:
        ray.get(sender.open.remote(values := STREAMS[stream]()))
        expected = [columns(values[:GROUP])] if grouped else values[:2]
        check(run, GROUP if grouped else 2, expected)
        yield partial(run, read=one_byte(None))


@contextlib.contextmanager
def far_groups():
    """The channel is on the sender's node, and this process fetches groups from it."""

    def run(count):
        sending = sender.send.remote(count)
        groups = [channel.receive_stacked(min(GROUP, left)) for left in range(count, 0, -GROUP)]
        ray.get(sending)
        return groups

    with far_sender() as sender, ow.Channel(near=sender) as channel:
        ray.get(sender.open.remote(values := STREAMS["step"](), channel))
        np.testing.assert_equal(ow.concat(run(len(values))), columns(values))
        yield run


@contextlib.contextmanager
def far_calls(shape, at_once):
    """The far process keeps `at_once` calls under way, and this one serves them."""

    def run(count):
        calling = sender.call.remote(count, at_once)
        for group in service.requests(64):
            group.reply(np.arange(len(group)))
            if not (count := count - len(group)):
                break
        ray.get(calling)

    with far_sender() as sender, ow.Service() as service:
        observations = np.random.default_rng(0).integers(256, size=(64, *shape), dtype=np.uint8)
        ray.get(sender.open.remote(list(observations), service))
        yield run


@contextlib.contextmanager
def far_weights():
    """From publishing 4 MB until the far process says that it has them."""

    def run(count):
        following = sender.follow.remote(count, done)
        for weights in itertools.islice(versions, count):
            latest.publish(weights)
            done.receive()
        ray.get(following)

    versions = itertools.cycle(np.random.default_rng(0).standard_normal((2, 10**6), np.float32))
    with far_sender() as sender, ow.Latest() as latest, ow.Channel() as done:
        ray.get(sender.open.remote([], latest))
        yield run


def cases():
    table = "link" if ADDRESS else "two_nodes"
    for stream in STREAMS:
        where = {"needs": "ale_py" * ("Atari" in stream), "ray": "two nodes"}
        ways = {"depth 2": (2,), "depth 4": (4,)}
        if stream == "step":
            ways = {"singly": (64,), f"{GROUP} at a time": (8, True)}
        entries = [ours(partial(by_channel, stream), **where)]
        for setting, way in ways.items():
            open = partial(by_calls, stream, *way)
            entries.append(Entry("Ray actor calls", open, setting, **where))
        yield Case(table, stream, entries, seconds=0.4)
    others = {
        f"a step, by a far `receive_stacked({GROUP})`": far_groups,
        "a lone `Service.call`": partial(far_calls, (17,), 1),
        "a call, with 32 under way": partial(far_calls, (17,), 32),
        "a call with Atari frames, with 8 under way": partial(far_calls, (4, 84, 84), 8),
        "4 MB of weights through a `Latest`": far_weights,
    }
    for name, open in others.items():
        yield Case(f"{table}_calls", name, [ours(open, ray="two nodes")], seconds=0.4)
