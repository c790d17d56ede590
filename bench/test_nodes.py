"""Time per message from a sender on another Ray node, at default settings.

Both nodes run on this machine, unless BENCH_CLUSTER has the address of a cluster. Then run this on
one of its nodes, and the sender goes to another, which needs obswire too.
"""

import collections
import contextlib
import copy
import itertools
import os
import sys

import numpy as np
import pytest
import ray
from harness import wait_until_idle
from messages import rollout, step
from ray.cluster_utils import Cluster
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

import obswire as ow

pytestmark = pytest.mark.own_ray

ADDRESS = os.environ.get("BENCH_CLUSTER")
TABLE = "link" if ADDRESS else "remote"
GROUP = 256
GAMES = ("breakout", "ms_pacman", "pong", "seaquest")

if ADDRESS:

    @pytest.fixture(scope="module", autouse=True)
    def offline():
        """This replaces the fixture that keeps Ray on this machine."""


def steps():
    """No two are alike, or compression would gain more than it can in practice."""
    rng = np.random.default_rng(0)
    arrays = {key: leaf for key, leaf in step().items() if isinstance(leaf, np.ndarray)}
    return [
        {key: rng.standard_normal(leaf.shape, leaf.dtype) for key, leaf in arrays.items()}
        | {"reward": rng.random(), "done": False}
        for _ in range(1024)
    ]


def atari_rollouts():
    """One from each game, played at random, with the usual stacks of four 84x84 frames."""
    vector_env = pytest.importorskip("ale_py.vector_env")
    rollouts, rng = [], np.random.default_rng(0)
    for game in GAMES:
        env = vector_env.AtariVectorEnv(game, 1, num_threads=1)
        env.reset(seed=0)
        actions = rng.integers(env.single_action_space.n, size=(256, 1))
        frames = [env.step(action)[0][0].copy() for action in actions][128:]
        rollouts.append(rollout() | {"obs": np.stack(frames)})
    return rollouts


STREAMS = {"step": steps, "rollout": lambda: [rollout()], "atari": atari_rollouts}


class Sender:
    def open(self, values, channel=None):
        self._values = itertools.cycle(copy.deepcopy(values))  # out of Ray's store
        self._channel, self._version = channel, 0

    def message(self):
        return next(self._values)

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
def two_nodes(node_options):
    cluster = Cluster()
    try:
        cluster.add_node(**node_options)
        ray.init(cluster.address)  # before the second node starts, so it joins the first
        cluster.add_node(**node_options)
        wait_until_idle()
        yield
    finally:
        ray.shutdown()
        cluster.shutdown()


@pytest.fixture(scope="module")
def sender(node_options):
    ray.shutdown()
    ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])  # other nodes lack this file
    with ray.init(ADDRESS) if ADDRESS else two_nodes(node_options):
        here = ray.get_runtime_context().get_node_id()
        there = next(n["NodeID"] for n in ray.nodes() if n["Alive"] and n["NodeID"] != here)
        strategy = NodeAffinitySchedulingStrategy(there, soft=False)
        yield ray.remote(num_cpus=0, scheduling_strategy=strategy)(Sender).remote()


@pytest.fixture(scope="module")
def streams():
    made = {}
    return lambda name: made.get(name) or made.setdefault(name, STREAMS[name]())


def check_and_time(harness, case, peer, run, values):
    """`run(count, read)` must hand `read` the sender's values, in their order."""
    expected = iter(values)
    run(len(values), lambda value: np.testing.assert_equal(value, next(expected)))
    assert next(expected, None) is None
    harness.time(f"{TABLE}/{case}", peer, lambda n: run(n, lambda v: v["obs"].item(0)), seconds=0.4)


@pytest.mark.parametrize("stream", STREAMS)
def test_obswire(harness, sender, streams, stream):
    def run(count, read):
        sending = sender.send.remote(count)
        for batch in itertools.islice(channel, count):
            read(batch.value)
        ray.get(sending)

    with ow.Channel() as channel:
        ray.get(sender.open.remote(streams(stream), channel))
        check_and_time(harness, stream, "obswire", run, streams(stream))


def test_obswire_stacked(harness, sender, streams):
    """The channel is on the sender's node, and this process fetches groups from it."""

    def run(count):
        sending = sender.send.remote(count)
        groups = [channel.receive_stacked(min(GROUP, left)) for left in range(count, 0, -GROUP)]
        ray.get(sending)
        return groups

    with ow.Channel(near=sender) as channel:
        ray.get(sender.open.remote(values := streams("step"), channel))
        np.testing.assert_equal(ow.concat(run(len(values))), ow.stack(values))
        harness.time(f"{TABLE}/stacked", "obswire", run, seconds=0.4)


@pytest.mark.parametrize(
    ("case", "shape", "at_once"),
    [("call", (17,), 1), ("calls", (17,), 32), ("frame calls", (4, 84, 84), 8)],
)
def test_obswire_service(harness, sender, case, shape, at_once):
    """The far process keeps `at_once` calls under way, and this one serves them."""

    def run(count):
        calling = sender.call.remote(count, at_once)
        for group in service.requests(64):
            group.reply(np.arange(len(group)))
            if not (count := count - len(group)):
                break
        ray.get(calling)

    with ow.Service() as service:
        obs = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
        ray.get(sender.open.remote([obs], service))
        harness.time(f"{TABLE}/{case}", "obswire", run, seconds=0.4)


def test_obswire_latest(harness, sender):
    """From publishing 4 MB of weights until the far process says that it has them."""

    def run(count):
        following = sender.follow.remote(count, done)
        for _ in range(count):
            latest.publish(weights)
            done.receive()
        ray.get(following)

    weights = np.random.default_rng(0).standard_normal(1_000_000, np.float32)
    with ow.Latest() as latest, ow.Channel() as done:
        ray.get(sender.open.remote([], latest))
        harness.time(f"{TABLE}/version", "obswire", run, seconds=0.4)


@pytest.mark.parametrize(
    ("stream", "depth"),
    [
        ("step", 64),
        ("rollout", 4),
        ("atari", 4),
        pytest.param("step", 8, marks=pytest.mark.thorough),
        pytest.param("rollout", 2, marks=pytest.mark.thorough),
        pytest.param("atari", 2, marks=pytest.mark.thorough),
    ],
)
def test_actor_calls(harness, sender, streams, stream, depth):
    """A call for each message, with `depth` of them in flight."""

    def run(count, read):
        calls = collections.deque()
        for _ in range(count):
            calls.append(sender.message.remote())
            if len(calls) == depth:
                read(ray.get(calls.popleft()))
        while calls:
            read(ray.get(calls.popleft()))

    ray.get(sender.open.remote(streams(stream)))
    check_and_time(harness, stream, "actor calls", run, streams(stream))
    harness.record(depth=depth)
