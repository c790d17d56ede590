"""One replay in another process: inserts from four writers, and a learner's loop.

Reverb needs TensorFlow and an older numpy. To include it, run only its cases with a folder on
PYTHONPATH that was made by:

    pip install --target FOLDER dm-reverb "tensorflow-cpu==2.15.*" "numpy<2" "pyarrow==18.*"
"""

import collections
import contextlib
import functools
import importlib.util
import itertools
from functools import partial

import numpy as np
import ray
from clusters import ACTOR, hire
from harness import Case, Entry, ours, repeat
from messages import columns, take
from peers.via_ray import call_ahead
from senders import child_context

import obswire as ow

WRITERS = 4
DRAW = 256
PREFETCH = 2
IN_FLIGHT = 64  # steps that each writer has under way, if it sends them singly
LOCAL = 64  # steps that a writer gathers first, as Ape-X does, where a single insert is dear
# For each kind of step: an observation, an action, and how many steps the replay holds.
KINDS = {
    "control steps": (np.zeros(17, np.float32), np.zeros(6, np.float32), 100_000),
    "Atari steps": (np.zeros((4, 84, 84), np.uint8), np.zeros((), np.int64), 4_096),
}


def make_steps(kind):
    """Steps whose reward is their number. Their observations are noise."""
    obs, action, _ = KINDS[kind]
    noise = np.random.default_rng(0).integers(256, size=(65, *obs.shape)).astype(obs.dtype)
    return [
        {"obs": noise[i], "action": action, "reward": float(i), "next_obs": noise[i + 1]}
        for i in range(64)
    ]


def gathered(steps):
    return map(columns, iter(partial(take, steps, LOCAL), []))


class Obswire:
    """Each peer has these methods. Its `draws` yields values, and gives each draw priorities."""

    def __init__(self, kind):
        self._replay = ow.SharedReplay(steps=KINDS[kind][-1], alpha=0.6)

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


@ray.remote(**ACTOR)
class ReplayActor:
    def __init__(self, steps):
        self._replay = ow.ReplayBuffer(steps=steps, alpha=0.6)

    def append(self, step):
        self._replay.append(step)

    def extend(self, steps):
        self._replay.extend(steps)

    def draw(self):
        drawn = self._replay.draw(DRAW, beta=0.4)
        return drawn.value, drawn.ids, drawn.weights

    def update_priorities(self, ids, priorities):
        self._replay.update_priorities(ids, priorities)


class RayActor:
    def __init__(self, kind, gathers=False):
        self._actor, self._gathers = ReplayActor.remote(KINDS[kind][-1]), gathers

    def insert(self, steps):
        if self._gathers:
            call_ahead(map(self._actor.extend.remote, gathered(steps)), 2, lambda _: None)
        else:
            call_ahead(map(self._actor.append.remote, steps), IN_FLIGHT, lambda _: None)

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

    def __init__(self, kind, gathers=False):
        import cpprb

        self._gathers, step = gathers, make_steps(kind)[0]
        fields = {
            key: {"shape": np.shape(leaf) or 1, "dtype": np.asarray(leaf).dtype}
            for key, leaf in step.items()
        }
        self._replay = cpprb.MPPrioritizedReplayBuffer(
            KINDS[kind][-1], fields, alpha=0.6, ctx=child_context()
        )

    def insert(self, steps):
        for given in gathered(steps) if self._gathers else steps:
            self._replay.add(**given)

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
        import reverb
        import tensorflow as tf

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
        import reverb

        return reverb.Client(self._address)

    def insert(self, steps):
        with self._client.trajectory_writer(num_keep_alive_refs=1) as writer:
            for step in steps:
                writer.append(step)
                writer.create_item("replay", 1.0, {key: writer.history[key][-1] for key in step})
                writer.flush(block_until_num_items=IN_FLIGHT)

    def draws(self, priorities):
        import reverb

        dataset = reverb.TrajectoryDataset.from_table_signature(
            self._address, "replay", max_in_flight_samples_per_worker=PREFETCH * DRAW
        )
        for drawn in dataset.batch(DRAW).prefetch(PREFETCH).as_numpy_iterator():
            updates = dict(zip(drawn.info.key.tolist(), priorities.tolist(), strict=True))
            self._client.mutate_priorities("replay", updates)
            yield drawn.data

    def close(self):
        self._server.stop()


class Writer:
    def open(self, replay, kind):
        self._replay, self._steps = replay, itertools.cycle(make_steps(kind))

    def insert(self, count):
        self._replay.insert(itertools.islice(self._steps, count))


def _write_when_asked(replay, kind, pipe):
    writer = Writer()
    writer.open(replay, kind)
    while count := pipe.recv():
        pipe.send(writer.insert(count))


@contextlib.contextmanager
def writers_in_actors(replay, kind):
    """Yield a function that has each writer insert that many steps, and waits for them."""
    actors = hire(Writer, WRITERS)
    ray.get([actor.open.remote(replay, kind) for actor in actors])
    yield lambda count: ray.get([actor.insert.remote(count) for actor in actors])
    ray.get([actor.open.remote(None, kind) for actor in actors])


@contextlib.contextmanager
def writers_in_children(replay, kind):
    def insert(count):
        for near, _ in pipes:
            near.send(count)
        for near, _ in pipes:
            near.recv()

    context = child_context()
    pipes = [context.Pipe() for _ in range(WRITERS)]
    children = [
        context.Process(target=_write_when_asked, args=[replay, kind, far]) for _, far in pipes
    ]
    try:
        for child in children:
            child.start()
        yield insert
    finally:
        for child in filter(context.Process.is_alive, children):
            child.kill()
            child.join()


def check(value, kind):
    """Fail unless each drawn step is the one that its reward numbers."""
    steps, numbers = make_steps(kind), value["reward"].ravel().astype(int)
    assert len(numbers) == DRAW
    np.testing.assert_array_equal(value["next_obs"], [steps[i]["next_obs"] for i in numbers])


@contextlib.contextmanager
def inserting(make, kind):
    with contextlib.closing(make(kind)) as replay:
        writers = writers_in_children if isinstance(replay, Cpprb) else writers_in_actors
        with writers(replay, kind) as insert:
            insert(KINDS[kind][-1] // WRITERS if kind == "Atari steps" else 1)  # touches its pages
            yield insert
        check(next(replay.draws(np.ones(DRAW))), kind)


@contextlib.contextmanager
def learning(make, kind):
    with contextlib.closing(make(kind)) as replay:
        replay.insert(itertools.islice(itertools.cycle(make_steps(kind)), 4_096))
        draws = replay.draws(np.random.default_rng(0).uniform(0.5, 2, DRAW))
        check(next(draws), kind)
        yield repeat(next, [draws])


def _entries(work, kind):
    yield ours(partial(work, Obswire, kind), "`SharedReplay`")
    settings = {"singly": False, f"{LOCAL} at a time": True} if work is inserting else {"": True}
    for setting, gathers in settings.items():
        actor, shared = partial(RayActor, gathers=gathers), partial(Cpprb, gathers=gathers)
        yield Entry("a buffer in a Ray actor", partial(work, actor, kind), setting)
        yield Entry("cpprb", partial(work, shared, kind), setting, needs="cpprb", ray=None)
    if importlib.util.find_spec("reverb"):
        yield Entry("Reverb", partial(work, Reverb, kind))


def cases():
    for kind in KINDS:
        name, entries = f"{kind}, insert one", list(_entries(inserting, kind))
        yield Case("shared_replay", name, entries, WRITERS, seconds=0.25, fewest=2 * LOCAL)
    for kind in KINDS:
        name, entries = f"{kind}, draw {DRAW} and update", list(_entries(learning, kind))
        yield Case("shared_replay", name, entries, seconds=0.2)
