"""Adding to a full replay buffer and sampling from it, in one process."""

import itertools
import pickle

import numpy as np
import pytest

import obswire as ow

BATCH = 128
# For each kind of step: an observation, an action, and how many steps a buffer holds.
KINDS = {
    "vector": (np.zeros(17, np.float32), np.zeros(6, np.float32), 200_000),
    "image": (np.zeros((84, 84, 4), np.uint8), np.zeros((), np.int64), 4_096),
}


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


def with_obswire(_like, steps, next_of=None):
    replay = ow.ReplayBuffer(steps=steps, next_of=next_of, seed=0)
    return replay.append, replay.extend, replay.sample


def with_obswire_next_of(like, steps):
    return with_obswire(like, steps, {"next_obs": "obs"})


def with_cpprb(like, steps):
    """Without cpprb's `next_of`, which takes each step's successor to be the next one added."""
    cpprb = pytest.importorskip("cpprb")
    fields = {
        key: {"shape": rows.shape[1:] or 1, "dtype": rows.dtype} for key, rows in like.items()
    }
    replay = cpprb.ReplayBuffer(steps, fields)

    def add(value):
        replay.add(**value)

    return add, add, replay.sample


PEERS = {
    "obswire": with_obswire,
    "obswire, next_of": with_obswire_next_of,
    "cpprb": with_cpprb,
}


def check(sample, steps):
    """Fail unless each sampled step is the one that its reward numbers."""
    drawn = sample(BATCH)
    for row, number in enumerate(drawn["reward"].ravel()):
        for key, leaf in steps[int(number)].items():
            np.testing.assert_array_equal(drawn[key][row], leaf)


def repeat(call, arguments):
    arguments = itertools.cycle(arguments)

    def run(count):
        for argument in itertools.islice(arguments, count):
            call(argument)

    return run


@pytest.mark.parametrize("peer", PEERS)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("case", ["add one", f"add {BATCH}", "sample 32", "sample 256"])
def test_replay(harness, case, kind, peer):
    batches, capacity = rollouts(kind), KINDS[kind][-1]
    steps = single_steps(batches)
    append, extend, sample = PEERS[peer](batches[0], capacity)
    repeat(extend, batches)(capacity // BATCH + 1)
    call, arguments = {
        "add one": (append, steps),
        f"add {BATCH}": (extend, batches),
        "sample 32": (sample, [32]),
        "sample 256": (sample, [256]),
    }[case]
    harness.time(f"replay/{kind}, {case}", peer, repeat(call, arguments))
    check(sample, steps)


@pytest.mark.parametrize("infos", ["no optional", "optional, empty", "optional, 1 in 64"])
@pytest.mark.parametrize("case", ["add one", "sample 256"])
def test_optional(harness, case, infos):
    steps = single_steps(rollouts("vector"))
    replay = ow.ReplayBuffer(steps=200_000, optional=None if infos == "no optional" else "info")
    ended = {"episode": {"r": 21.0, "l": 21}} if infos == "optional, 1 in 64" else {}
    given = [step | {"info": {} if i % 64 else ended} for i, step in enumerate(steps)]
    replay.extend(given)
    call, arguments = (replay.append, given) if case == "add one" else (replay.sample, [256])
    harness.time(f"replay_optional/{case}", infos, repeat(call, arguments))
    check(replay.sample, steps)


@pytest.mark.parametrize("protocol", [4, 5])
def test_save_and_load(harness, protocol, tmp_path):
    """A buffer of 29 MB, through a file."""
    batches, copies = rollouts("image"), [None]
    replay = ow.ReplayBuffer(steps=len(batches) * BATCH)
    repeat(replay.extend, batches)(len(batches))

    def save_and_load(path):
        with path.open("wb") as file:
            pickle.dump(replay, file, protocol)
        with path.open("rb") as file:
            copies[0] = pickle.load(file)

    run = repeat(save_and_load, [tmp_path / "replay"])
    harness.time("replay_saving/save and load", f"protocol {protocol}", run)
    check(copies[0].sample, single_steps(batches))
