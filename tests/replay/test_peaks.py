"""No input makes a buffer take much more than `max_bytes` on the way in."""

import contextlib
import copy
import pickle
import signal
import tracemalloc

import numpy as np
import pytest
from support import MiB

import obswire as ow
from obswire._replay import migration

pytestmark = [
    pytest.mark.filterwarnings("ignore:The replay buffer is widening"),
    pytest.mark.skipif(
        np.lib.NumpyVersion(np.__version__) >= "2.5.0", reason="numpy traces a resize as a copy"
    ),
]
BUDGET = 4 * MiB
STORES = {
    "plain": {},
    "next_of": {"next_of": {"next_obs": "obs"}},
    "everything": {
        "alpha": 0.6,
        "order": ("episode", "t"),
        "frames": {"obs": 0, "next_obs": 0},
        "compress": True,
    },
}
each_store = pytest.mark.parametrize("options", STORES.values(), ids=STORES)
FRAMES = np.random.default_rng(0).integers(256, size=(6002, 1024), dtype=np.uint8)
STACKS = np.lib.stride_tricks.sliding_window_view(FRAMES, 2, axis=0).transpose(0, 2, 1)


def steps(first, count):
    """Their stacks are views that are not contiguous, so each must be converted."""
    times = np.arange(first, first + count)
    obs = STACKS[first : first + count + 1]
    return {"episode": times * 0, "t": times, "obs": obs[:-1], "next_obs": obs[1:]}


@contextlib.contextmanager
def within(limit):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < limit
    finally:
        tracemalloc.stop()


def assert_holds_up_to(replay, end):
    assert [step["t"] for step in replay] == list(range(end - len(replay), end))
    value = replay.sample(100)
    np.testing.assert_array_equal(value["obs"], STACKS[value["t"]])


@each_store
def test_a_huge_extend(options):
    given = [steps(0, 3000), steps(3000, 3000) | {"next_obs": None}]
    with within(1.25 * BUDGET):
        replay = ow.ReplayBuffer(max_bytes=BUDGET, **options)
        for each in given:
            replay.extend(each)
    assert_holds_up_to(replay, 6000)


def test_a_huge_extend_of_small_steps_in_another_dtype():
    count = 2_000_000
    given = {"episode": np.zeros(count), "t": np.arange(count), "x": np.ones((count, 2))}
    with within(1.8 * BUDGET):
        replay = ow.ReplayBuffer(max_bytes=BUDGET, order=("episode", "t"), dtypes={"x": "f4"})
        replay.extend(given)
        given["episode"] += 1
        replay.extend(given)
    assert replay.draw(1, length=50).value["t"].min() >= count - len(replay)


def test_a_long_list_of_steps_that_are_made_on_demand():
    class LazyFrames:
        def __array__(self, dtype=None, copy=None):
            return np.ones((4, 84, 84), np.uint8)

    given = [{"obs": LazyFrames()}] * 1000
    with within(1.25 * BUDGET):
        ow.ReplayBuffer(max_bytes=BUDGET).extend(given)


@each_store
@pytest.mark.parametrize("share", [0.1, 0.55])
def test_a_promotion(options, share):
    """The steps grow to twice their size, so a share of over a half fills the budget."""
    with within(1.35 * BUDGET):
        replay = ow.ReplayBuffer(max_bytes=BUDGET, **options)
        count = int(share * BUDGET / {0: 4096, 1: 2048, 4: 1330}[len(options)])
        replay.extend(steps(0, count))
        wide = steps(count, 1)
        replay.extend(wide | {key: wide[key].astype("i2") for key in ("obs", "next_obs")})
    assert len(replay) == count + 1 or (share > 0.5 and len(replay) > 0.85 * count)
    assert replay.nbytes <= BUDGET
    assert_holds_up_to(replay, count + 1)


def test_a_first_none_among_small_steps():
    given = {"episode": np.zeros(100_000, int), "t": np.arange(100_000), "x": np.ones(100_000)}
    with within(1.45 * BUDGET):
        replay = ow.ReplayBuffer(max_bytes=BUDGET, alpha=1, order=("episode", "t"))
        replay.extend(given, priorities=given["x"])
        replay.append({"episode": 0, "t": 100_000, "x": None}, priority=1e12)
    assert replay.draw(1, n_step=ow.NStep(2, 1, "x")).ids.tolist() == [100_000]


@pytest.mark.parametrize("length", [BUDGET // 5, 2 * BUDGET])
@pytest.mark.parametrize("way", ["append", "steps", "column"])
def test_a_long_string(length, way):
    texts = ["short"] * 50 + ["x" * length]
    with within(1.25 * BUDGET):
        replay = ow.ReplayBuffer(max_bytes=BUDGET)
        replay.extend({"text": np.array(["short"] * 1000)})
        with pytest.raises(ow.CapacityError):
            if way == "append":
                replay.append({"text": texts[-1]})
            else:
                replay.extend({"text": texts} if way == "column" else [{"text": t} for t in texts])
    assert len(replay) == 1000


@pytest.mark.parametrize(("store", "protocol"), [("plain", 4), ("plain", 5), ("everything", 5)])
def test_saving_and_loading(store, protocol, tmp_path):
    replay = ow.ReplayBuffer(max_bytes=BUDGET, **STORES[store])
    replay.extend(steps(0, 5000))
    with within(0.15 * BUDGET), open(tmp_path / "replay", "wb") as file:
        pickle.dump(replay, file, protocol)
    with within(1.25 * BUDGET), open(tmp_path / "replay", "rb") as file:
        loaded = pickle.load(file)
    assert len(loaded) == len(replay)
    assert_holds_up_to(loaded, 5000)


@pytest.mark.parametrize("way", ["deepcopy", "extend"])
def test_copying(way):
    replay = ow.ReplayBuffer(max_bytes=BUDGET)
    replay.extend(steps(0, 2000))
    with within(1.25 * BUDGET):
        made = copy.deepcopy(replay) if way == "deepcopy" else ow.ReplayBuffer(max_bytes=BUDGET)
        if way == "extend":
            made.extend(replay)
    assert len(made) == len(replay)
    assert_holds_up_to(made, 2000)


def test_an_interrupt_while_the_steps_move_loses_none(monkeypatch):
    replay, read = ow.ReplayBuffer(max_bytes=BUDGET), migration._read_as
    replay.extend(steps(0, 200))
    monkeypatch.setattr(
        migration, "_read_as", lambda *given: signal.raise_signal(signal.SIGINT) or read(*given)
    )
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            replay.extend(steps(200, 1) | {"obs": STACKS[200:201].astype("i2")})
    finally:
        signal.signal(signal.SIGINT, handler)
    assert len(replay) == 200
    assert_holds_up_to(replay, 200)
