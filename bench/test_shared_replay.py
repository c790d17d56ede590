"""One replay in another process: inserts from four writers, and a learner's loop.

Reverb needs TensorFlow and an older numpy. To include it, run only its cases with a folder on
PYTHONPATH that was made by:

    pip install --target FOLDER dm-reverb "tensorflow-cpu==2.15.*" "numpy<2" "pyarrow==18.*"
"""

import collections
import contextlib
import functools
import itertools
import multiprocessing

import numpy as np
import pytest
import ray

import obswire as ow

WRITERS = 4
DRAW = 256
PREFETCH = 2
IN_FLIGHT = 64  # inserts that each writer has under way to the Ray actor
# For each kind of step: an observation, an action, and how many steps the replay holds.
KINDS = {
    "vector": (np.zeros(17, np.float32), np.zeros(6, np.float32), 100_000),
    "atari": (np.zeros((4, 84, 84), np.uint8), np.zeros((), np.int64), 4_096),
}


def make_steps(kind):
    """Steps whose reward is their number. Their observations are noise."""
    obs, action, _ = KINDS[kind]
    noise = np.random.default_rng(0).integers(256, size=(65, *obs.shape)).astype(obs.dtype)
    return [
        {"obs": noise[i], "action": action, "reward": float(i), "next_obs": noise[i + 1]}
        for i in range(64)
    ]


class Obswire:
    """Each peer has these methods. Its `draws` yields values, and gives each draw priorities."""

    def __init__(self, kind, shards=1):
        self._replay = ow.SharedReplay(steps=KINDS[kind][-1], alpha=0.6, shards=shards)

    def insert(self, steps):
        for step in steps:
            self._replay.append(step)
        self._replay.flush()

    def draws(self, priorities):
        for drawn in self._replay.draws(DRAW, beta=0.4, prefetch=PREFETCH):
            self._replay.update_priorities(drawn.ids, priorities)
            yield drawn.value

    def close(self):
        self._replay.destroy()


@ray.remote(num_cpus=0)
class ReplayActor:
    def __init__(self, steps):
        self._replay = ow.ReplayBuffer(steps=steps, alpha=0.6)

    def append(self, step):
        self._replay.append(step)

    def draw(self):
        drawn = self._replay.draw(DRAW, beta=0.4)
        return drawn.value, drawn.ids, drawn.weights

    def update_priorities(self, ids, priorities):
        self._replay.update_priorities(ids, priorities)


class RayActor:
    def __init__(self, kind):
        self._actor = ReplayActor.remote(KINDS[kind][-1])

    def insert(self, steps):
        steps, last = iter(steps), None
        # An actor runs one caller's calls in order, so it is enough to wait for one in each group.
        while group := list(itertools.islice(steps, IN_FLIGHT // 2)):
            earlier, last = last, [self._actor.append.remote(step) for step in group][-1]
            if earlier is not None:
                ray.get(earlier)
        ray.get(last)

    def draws(self, priorities):
        ahead = collections.deque(self._actor.draw.remote() for _ in range(PREFETCH))
        while True:
            value, ids, _ = ray.get(ahead.popleft())
            ahead.append(self._actor.draw.remote())
            self._actor.update_priorities.remote(ids, priorities)
            yield value

    def close(self):
        ray.kill(self._actor)


class Cpprb:
    """Shared memory on one machine. Only a process's own children can be given it."""

    def __init__(self, kind):
        cpprb, step = pytest.importorskip("cpprb"), make_steps(kind)[0]
        fields = {
            key: {"shape": np.shape(leaf) or 1, "dtype": np.asarray(leaf).dtype}
            for key, leaf in step.items()
        }
        context = multiprocessing.get_context("spawn")
        self._replay = cpprb.MPPrioritizedReplayBuffer(
            KINDS[kind][-1], fields, alpha=0.6, ctx=context
        )

    def insert(self, steps):
        for step in steps:
            self._replay.add(**step)

    def draws(self, priorities):
        while True:
            value = self._replay.sample(DRAW, beta=0.4)
            self._replay.update_priorities(value["indexes"], priorities)
            yield value

    def close(self):
        del self._replay


class Reverb:
    """Its server is in the learner's process, on threads of its own."""

    def __init__(self, kind):
        reverb, tf = pytest.importorskip("reverb"), pytest.importorskip("tensorflow")
        step = make_steps(kind)[0]
        table = reverb.Table(
            "replay",
            sampler=reverb.selectors.Prioritized(0.6),
            remover=reverb.selectors.Fifo(),
            max_size=KINDS[kind][-1],
            rate_limiter=reverb.rate_limiters.MinSize(1),
            signature={k: tf.TensorSpec(np.shape(v), np.asarray(v).dtype) for k, v in step.items()},
        )
        self._server = reverb.Server([table])
        self._address = f"localhost:{self._server.port}"

    def __getstate__(self):
        return {"_address": self._address}

    @functools.cached_property
    def _client(self):
        return pytest.importorskip("reverb").Client(self._address)

    def insert(self, steps):
        with self._client.trajectory_writer(num_keep_alive_refs=1) as writer:
            for step in steps:
                writer.append(step)
                writer.create_item("replay", 1.0, {key: writer.history[key][-1] for key in step})
                writer.flush(block_until_num_items=IN_FLIGHT)

    def draws(self, priorities):
        dataset = pytest.importorskip("reverb").TrajectoryDataset.from_table_signature(
            self._address, "replay", max_in_flight_samples_per_worker=PREFETCH * DRAW
        )
        for drawn in dataset.batch(DRAW).prefetch(PREFETCH).as_numpy_iterator():
            updates = dict(zip(drawn.info.key.tolist(), priorities.tolist(), strict=True))
            self._client.mutate_priorities("replay", updates)
            yield drawn.data

    def close(self):
        self._server.stop()


PEERS = {
    "obswire": Obswire,
    "obswire, 2 shards": functools.partial(Obswire, shards=2),
    "Ray actor": RayActor,
    "cpprb": Cpprb,
    "Reverb": Reverb,
}


class Writer:
    def __init__(self, peer, kind):
        self._peer, self._steps = peer, make_steps(kind)

    def insert(self, count):
        self._peer.insert(itertools.islice(itertools.cycle(self._steps), count))

    def serve(self, pipe):
        while count := pipe.recv():
            pipe.send(self.insert(count))


@contextlib.contextmanager
def writers(peer, kind):
    """Yield a function that has each writer insert that many steps, and waits for them."""
    if not isinstance(peer, Cpprb):
        actors = [ray.remote(num_cpus=0)(Writer).remote(peer, kind) for _ in range(WRITERS)]
        try:
            yield lambda count: ray.get([actor.insert.remote(count) for actor in actors])
        finally:
            for actor in actors:
                ray.kill(actor)
        return

    def insert(count):
        for near, _ in pipes:
            near.send(count)
        for near, _ in pipes:
            near.recv()

    context = multiprocessing.get_context("spawn")
    pipes = [context.Pipe() for _ in range(WRITERS)]
    children = [context.Process(target=Writer(peer, kind).serve, args=[far]) for _, far in pipes]
    try:
        for child in children:
            child.start()
        yield insert
    finally:
        for child in filter(context.Process.is_alive, children):
            child.kill()
            child.join()


@pytest.fixture
def replay(cluster, peer, kind):
    with contextlib.closing(PEERS[peer](kind)) as made:
        yield made


def check(value, kind):
    """Fail unless each drawn step is the one that its reward numbers."""
    steps, numbers = make_steps(kind), value["reward"].ravel().astype(int)
    assert len(numbers) == DRAW
    np.testing.assert_array_equal(value["next_obs"], [steps[i]["next_obs"] for i in numbers])


@pytest.mark.parametrize("peer", PEERS)
@pytest.mark.parametrize("kind", KINDS)
def test_inserts(harness, replay, kind, peer):
    with writers(replay, kind) as insert:
        insert(1)
        case = f"shared_replay/{kind}, insert from {WRITERS} writers"
        harness.time(case, peer, insert, senders=WRITERS, seconds=0.5)
    check(next(replay.draws(np.ones(DRAW))), kind)


@pytest.mark.parametrize("peer", PEERS)
@pytest.mark.parametrize("kind", KINDS)
def test_learner(harness, replay, kind, peer):
    Writer(replay, kind).insert(4_096)
    draws = replay.draws(np.random.default_rng(0).uniform(0.5, 2, DRAW))
    check(next(draws), kind)

    def learn(count):
        collections.deque(itertools.islice(draws, count), maxlen=0)

    harness.time(f"shared_replay/{kind}, draw {DRAW} and update", peer, learn, seconds=0.5)
