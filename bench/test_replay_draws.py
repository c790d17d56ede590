"""Prioritized draws beside other buffers, their growth with size, and the cost of compression."""

import itertools

import numpy as np
import pytest
from atari_steps import play_back, record
from test_replay import KINDS, repeat, rollouts

import obswire as ow

ALPHA, BETA = 0.6, 0.4


def with_obswire(like, steps):
    replay = ow.ReplayBuffer(steps=steps, alpha=ALPHA, seed=0)

    def draw_and_update(priorities):
        drawn = replay.draw(len(priorities), beta=BETA)
        replay.update_priorities(drawn.ids, priorities)
        return drawn.value, drawn.weights

    return replay.extend, draw_and_update


def with_cpprb(like, steps):
    cpprb = pytest.importorskip("cpprb")
    fields = {
        key: {"shape": rows.shape[1:] or 1, "dtype": rows.dtype} for key, rows in like.items()
    }
    replay = cpprb.PrioritizedReplayBuffer(steps, fields, alpha=ALPHA)

    def draw_and_update(priorities):
        drawn = replay.sample(len(priorities), beta=BETA)
        replay.update_priorities(drawn["indexes"], priorities)
        return drawn, drawn["weights"]

    return lambda columns: replay.add(**columns), draw_and_update


def with_torchrl(like, steps):
    # Its sum tree is compiled, and loads only with the torch that it was built for.
    pytest.importorskip("torchrl._torchrl", exc_type=ImportError)
    data, tensordict = pytest.importorskip("torchrl.data"), pytest.importorskip("tensordict")
    replay = data.PrioritizedReplayBuffer(
        alpha=ALPHA, beta=BETA, storage=data.LazyTensorStorage(steps)
    )

    def extend(columns):
        replay.extend(tensordict.TensorDict(columns, [len(columns["reward"])]))

    def draw_and_update(priorities):
        value, info = replay.sample(len(priorities), return_info=True)
        replay.update_priority(info["index"], priorities)
        return value, info["priority_weight"]

    return extend, draw_and_update


PEERS = {"obswire": with_obswire, "cpprb": with_cpprb, "TorchRL": with_torchrl}


def time_draws(harness, case, peer, kind, capacity, count):
    """Time a full buffer, and check that it draws whole steps whose priorities have changed."""
    batches = rollouts(kind)
    steps = {key: np.concatenate([batch[key] for batch in batches]) for key in batches[0]}
    extend, draw_and_update = PEERS[peer](steps, capacity)
    repeat(extend, [steps])(capacity // len(steps["reward"]) + 1)
    priorities = list(np.random.default_rng(0).exponential(size=(16, count)).astype(np.float32))
    harness.time(case, peer, repeat(draw_and_update, priorities))
    value, weights = draw_and_update(priorities[0])
    numbers = np.asarray(value["reward"]).ravel().astype(int)
    np.testing.assert_array_equal(value["next_obs"], steps["next_obs"][numbers])
    assert 0 < min(weights) < 1


@pytest.mark.parametrize("peer", PEERS)
@pytest.mark.parametrize("count", [32, 256])
@pytest.mark.parametrize("kind", KINDS)
def test_prioritized(harness, kind, count, peer):
    time_draws(harness, f"prioritized/{kind}, {count}", peer, kind, KINDS[kind][-1], count)


@pytest.mark.parametrize(
    "capacity", [20_000, 200_000, pytest.param(2_000_000, marks=pytest.mark.thorough)]
)
def test_size(harness, capacity):
    time_draws(harness, f"replay_size/{capacity:,}", "obswire", "vector", capacity, 256)


STORES = {
    "obswire": {},
    "obswire, frames": {"frames": {"obs": 0, "next_obs": 0}},
    "obswire, frames, compress": {"frames": {"obs": 0, "next_obs": 0}, "compress": True},
}
ATARI_STEPS = 4096


@pytest.fixture(scope="module")
def atari(tmp_path_factory, pytestconfig):
    """Turns of sixteen environments of Ms. Pac-Man, whose frames are hard to compress."""
    pytest.importorskip("ale_py.vector_env")
    path = tmp_path_factory.mktemp("atari") / "steps"
    record("ms_pacman", 64 if pytestconfig.getoption("quick") else ATARI_STEPS, path)
    return list(play_back(path))


@pytest.mark.parametrize("peer", STORES)
@pytest.mark.parametrize("case", ["add 16", "draw 32", "draw 32, 3-step"])
def test_atari(harness, atari, case, peer):
    # The buffer holds less than the recording, so the frames of its last round have left it.
    replay = ow.ReplayBuffer(
        steps=max(64, 4 * len(atari)), alpha=ALPHA, order=("episode", "t"), **STORES[peer]
    )
    turns = itertools.count()

    def add(steps):
        replay.extend(steps | {"episode": steps["episode"] + 1000 * (next(turns) // len(atari))})

    repeat(add, atari)(len(atari))
    call, arguments = {
        "add 16": (add, atari),
        "draw 32": (replay.draw, [32]),
        "draw 32, 3-step": (lambda n: replay.draw(n, n_step=ow.NStep(3, 0.99)), [32]),
    }[case]
    harness.time(f"atari_replay/{case}", peer, repeat(call, arguments))
    drawn = replay.sample(8)
    for episode, t, obs in zip(drawn["episode"] % 1000, drawn["t"], drawn["obs"], strict=True):
        played = (s["obs"][(s["episode"] == episode) & (s["t"] == t)] for s in atari)
        np.testing.assert_array_equal(np.concatenate(list(played)), [obs])
