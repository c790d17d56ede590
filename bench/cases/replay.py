"""Adding to a full replay buffer and sampling from it, in one process."""

import contextlib
import functools
import itertools
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from atari_steps import play_back, record
from harness import Case, Entry, on_one_cpu, ours, repeat

import obswire as ow

ALPHA, BETA = 0.6, 0.4
BATCH = 128
# For each kind of step: an observation, an action, and how many steps a buffer holds.
KINDS = {
    "control steps": (np.zeros(17, np.float32), np.zeros(6, np.float32), 200_000),
    "Atari steps": (np.zeros((84, 84, 4), np.uint8), np.zeros((), np.int64), 4_096),
}


@functools.cache
def rollouts(kind, count=4):
    """Batches of noise that make up one episode, in which each `next_obs` is the next `obs`."""
    obs, action, _ = KINDS[kind]
    rng = np.random.default_rng(0)
    frames = rng.integers(256, size=(count * BATCH + 1, *obs.shape), dtype=np.uint8)
    return [
        {
            "obs": frames[start : start + BATCH].astype(obs.dtype),
            "next_obs": frames[start + 1 : start + BATCH + 1].astype(obs.dtype),
            "action": rng.integers(6, size=(BATCH, *action.shape)).astype(action.dtype),
            "reward": np.arange(start, start + BATCH, dtype=np.float64),
            "done": np.zeros(BATCH, bool),
        }
        for start in range(0, count * BATCH, BATCH)
    ]


def single_steps(batches):
    """The same steps as an environment gives them, with Python numbers."""
    return [
        {key: rows[i] if rows.ndim > 1 else rows[i].item() for key, rows in batch.items()}
        for batch in batches
        for i in range(BATCH)
    ]


class Obswire:
    """Each peer has these methods. The arguments of `draw` are the new priorities."""

    def __init__(self, _like, steps, prioritized, **options):
        replay = ow.ReplayBuffer(steps=steps, alpha=ALPHA if prioritized else None, **options)
        self.append, self.extend, self.sample = replay.append, replay.extend, replay.sample
        self._replay = replay

    def draw(self, priorities):
        drawn = self._replay.draw(len(priorities), beta=BETA)
        self._replay.update_priorities(drawn.ids, priorities)
        return drawn.value


class Cpprb:
    """Without its `next_of`, which takes each step's successor to be the next one added."""

    def __init__(self, like, steps, prioritized):
        import cpprb

        fields = {key: {"shape": a.shape[1:] or 1, "dtype": a.dtype} for key, a in like.items()}
        make = partial(cpprb.PrioritizedReplayBuffer, alpha=ALPHA)
        self._replay = (make if prioritized else cpprb.ReplayBuffer)(steps, fields)
        self.append, self.sample = self.extend, self._replay.sample

    def extend(self, steps):
        self._replay.add(**steps)

    def draw(self, priorities):
        drawn = self._replay.sample(len(priorities), beta=BETA)
        self._replay.update_priorities(drawn["indexes"], priorities)
        return drawn


def check(drawn, steps):
    """Fail unless each drawn step is the one that its reward numbers."""
    for row, number in enumerate(drawn["reward"].ravel()):
        for key, leaf in steps[int(number)].items():
            np.testing.assert_array_equal(drawn[key][row], leaf)


@contextlib.contextmanager
def calling(peer, kind, method, size, capacity=None):
    batches, capacity = rollouts(kind), capacity or KINDS[kind][-1]
    replay, steps = peer(batches[0], capacity, method == "draw"), single_steps(batches)
    repeat(replay.extend, batches)(capacity // BATCH + 1)
    priorities = np.random.default_rng(0).exponential(size=(16, size)).astype(np.float32)
    arguments = {"append": steps, "extend": batches, "sample": [size], "draw": list(priorities)}
    yield repeat(getattr(replay, method), arguments[method])
    check(replay.draw(priorities[0]) if method == "draw" else replay.sample(32), steps)


@contextlib.contextmanager
def with_infos(method):
    """One step in 64 has an episode's statistics, which `optional` takes."""
    steps = single_steps(rollouts("control steps"))
    replay, ended = ow.ReplayBuffer(steps=200_000, optional="info"), {"episode": {"r": 21.0}}
    given = [step | {"info": {} if i % 64 else ended} for i, step in enumerate(steps)]
    replay.extend(given)
    yield repeat(getattr(replay, method), given if method == "append" else [256])
    check(replay.sample(32), steps)


@functools.cache
def recorded_atari():
    """Turns of sixteen environments of Ms. Pac-Man, whose frames are hard to compress."""
    with tempfile.TemporaryDirectory() as folder:
        record("ms_pacman", 2048, path := Path(folder, "steps"))
        return list(play_back(path))


@contextlib.contextmanager
def with_frames(method, options):
    # The buffer holds less than the recording, so the frames of its last round have left it.
    atari, turns = recorded_atari(), itertools.count()
    replay = ow.ReplayBuffer(steps=4 * len(atari), alpha=ALPHA, order=("episode", "t"), **options)

    def add(steps):
        replay.extend(steps | {"episode": steps["episode"] + 1000 * (next(turns) // len(atari))})

    repeat(add, atari)(len(atari))
    draw = partial(replay.draw, n_step=ow.NStep(3, 0.99))
    yield repeat(add, atari) if method == "add 16" else repeat(draw, [32])
    drawn = replay.sample(8)
    for episode, t, obs in zip(drawn["episode"] % 1000, drawn["t"], drawn["obs"], strict=True):
        played = (s["obs"][(s["episode"] == episode) & (s["t"] == t)] for s in atari)
        np.testing.assert_array_equal(np.concatenate(list(played)), [obs])


CALLS = {
    "add one": ("append", 1),
    f"add {BATCH}": ("extend", BATCH),
    "sample 32": ("sample", 32),
    "draw 256 and update": ("draw", 256),
}
_FRAMES = {"frames": {"obs": 0, "next_obs": 0}}
STORES = {"whole stacks": {}, "`frames`": _FRAMES, "`compress`": _FRAMES | {"compress": True}}


def cases():
    for kind, (name, call) in itertools.product(KINDS, CALLS.items()):
        mine = ours(partial(calling, Obswire, kind, *call), "`ReplayBuffer`", ray=None)
        entries = [mine, Entry("cpprb", partial(calling, Cpprb, kind, *call), "", "cpprb", None)]
        large = kind == "Atari steps" and call[1] > 1
        yield Case("replay", f"{kind}, {name}", entries + on_one_cpu(mine) * large)
    for method in ("add 16", "draw 32, 3-step"):
        entries = [
            ours(partial(with_frames, method, options), store, needs="ale_py", ray=None)
            for store, options in STORES.items()
        ]
        yield Case("frames", method, entries)
    linked, control = partial(Obswire, next_of={"next_obs": "obs"}), "control steps"
    others = {
        "add one, `next_of`": partial(calling, linked, control, "append", 1),
        "sample 256, `next_of`": partial(calling, linked, control, "sample", 256),
        "add one, `optional`": partial(with_infos, "append"),
        "sample 256, `optional`": partial(with_infos, "sample"),
        "draw 256 of 2,000,000": partial(calling, Obswire, control, "draw", 256, 2_000_000),
    }
    for name, open in others.items():
        yield Case("replay_options", name, [ours(open, ray=None)])
