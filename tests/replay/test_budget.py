"""`ReplayBuffer` keeps within its budget, and refuses one that the machine cannot hold."""

import pickle
import tracemalloc

import numpy as np
import pytest
from support import MiB, run_program

import obswire as ow
from obswire._memory import machine
from obswire._replay import budget, tables

NEXT_OF = {"next_obs": "obs"}


def step(i, reward=0):
    obs, next_obs = np.full((2, 250), [[i], [i + 1]], np.int32)
    return {"obs": obs, "next_obs": next_obs, "reward": np.asarray(reward)}


@pytest.fixture
def available(monkeypatch):
    """Set the memory that the machine reports: one figure for each call, the last for good."""

    def report(*figures):
        figures = iter([*figures, *figures[-1:] * 1000])
        monkeypatch.setattr(machine, "available_memory", lambda: next(figures))

    return report


@pytest.mark.parametrize(
    ("limits", "length"),
    [
        ({"max_bytes": 20_080}, 10),
        ({"max_bytes": 20_079}, 9),
        ({"max_bytes": "20 kB", "steps": 4}, 4),
        ({"max_bytes": "20 kB", "steps": 400}, 9),
    ],
)
def test_the_tighter_limit_holds(limits, length):
    replay = ow.ReplayBuffer(**limits)
    assert (len(replay), replay.nbytes) == (0, 0)
    replay.extend(map(step, range(30)))
    assert (len(replay), replay.nbytes) == (length, length * 2008)


def test_a_budget_below_one_step_is_refused():
    with pytest.raises(ow.CapacityError, match=r"max_bytes is 2,000 bytes.* takes 2,008 bytes"):
        ow.ReplayBuffer(max_bytes=2000).append(step(0))


def test_a_budget_beyond_any_machine_is_refused():
    with pytest.raises(ow.CapacityError, match=r"needs 1,000,000,000,000,000 bytes"):
        ow.ReplayBuffer(max_bytes="1000TB")
    with pytest.raises(ow.CapacityError, match=r"needs 2,008,000,000,000,000,000,000 bytes"):
        ow.ReplayBuffer(steps=10**18).append(step(0))
    with pytest.raises(ow.CapacityError, match="cannot number"):
        ow.ReplayBuffer(steps=2**32, next_of=NEXT_OF).append(step(0))


def test_a_refusal_gives_the_numbers_and_the_fix(available):
    available(100 * MiB)
    ow.ReplayBuffer(max_bytes="90MiB")
    numbers = r"\(91.0 MiB\).*\(100.0 MiB\) available.*\(90.0 MiB\) is safe.*lower max_bytes"
    with pytest.raises(ow.CapacityError, match=numbers):
        ow.ReplayBuffer(max_bytes="91MiB")


def test_steps_are_priced_at_the_first_and_a_refusal_is_not_final(available):
    available(MiB, 10 * MiB)
    replay = ow.ReplayBuffer(steps=1000)
    with pytest.raises(ow.CapacityError, match="1,000 such steps needs 2,008,000 bytes"):
        replay.append(step(0))
    assert (len(replay), replay.nbytes) == (0, 0)
    replay.append(step(0))
    assert len(replay) == 1


def test_next_of_is_priced_for_steps_that_share_nothing(available):
    available(2_000_000)
    with pytest.raises(ow.CapacityError, match="share nothing"):
        ow.ReplayBuffer(steps=1000, next_of=NEXT_OF).append(step(0))
    replay = ow.ReplayBuffer(steps=1000, max_bytes=1_100_000, next_of=NEXT_OF)
    replay.extend(map(step, range(1500)))
    assert len(replay) == 1000


def test_loading_is_priced_too(available):
    replay = ow.ReplayBuffer(steps=1000)
    replay.append(step(0))
    available(MiB)
    with pytest.raises(ow.CapacityError, match="2,008,000 bytes"):
        pickle.loads(pickle.dumps(replay))


def test_a_rival_for_the_same_memory_is_noticed(available, monkeypatch):
    monkeypatch.setattr(budget, "_SLICE", MiB)
    available(20 * MiB, 12 * MiB, 4 * MiB)
    with pytest.raises(ow.CapacityError, match="something else is taking memory"):
        ow.ReplayBuffer(steps=5000).append(step(0))


def test_the_first_step_takes_the_memory():
    # In a new process, whose heap has no freed pages to use again.
    growth = run_program("""
        import numpy as np, psutil
        import obswire as ow

        replay = ow.ReplayBuffer(max_bytes="128MiB")
        before = psutil.Process().memory_info().rss
        replay.append({"obs": np.ones(250, np.int32), "reward": 0})
        print(psutil.Process().memory_info().rss - before)
    """)
    assert int(growth) > 100 * MiB


@pytest.mark.parametrize("next_of", [None, NEXT_OF])
def test_a_wider_dtype_neither_copies_the_rest_nor_breaks_the_budget(next_of):
    tracemalloc.start()
    try:
        replay = ow.ReplayBuffer(max_bytes="4MiB", next_of=next_of, seed=0)
        replay.extend(step(i, np.zeros(16, np.int8)) for i in range(4500))
        length, (before, _) = len(replay), tracemalloc.get_traced_memory()
        tracemalloc.reset_peak()
        replay.append(step(4500, np.full(16, 0.5)))
        after, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    if np.lib.NumpyVersion(np.__version__) < "2.5.0":  # which traces a resize as a copy
        assert peak - before < 0.6 * MiB
    assert after - before < 0.1 * MiB
    assert 3.9 * MiB < replay.nbytes <= 4 * MiB
    assert 0.85 * length < len(replay) < length
    sample = replay.sample(5000)
    assert sample["obs"].min() > 4500 - len(replay)
    np.testing.assert_array_equal(sample["obs"] + 1, sample["next_obs"])


def test_a_wider_dtype_that_does_not_fit_changes_nothing(available):
    replay = ow.ReplayBuffer(steps=1000)
    replay.append(step(0))
    available(1000)
    with pytest.raises(ow.CapacityError, match=r"widening step\['reward'\] to float64 needs 8,000"):
        replay.append(step(1, 0.5))
    assert (len(replay), replay.sample(1)["reward"].dtype) == (1, np.int64)


@pytest.mark.parametrize("next_of", [None, NEXT_OF])
def test_adding_makes_no_second_copy(next_of):
    rows = np.arange(501 * 250, dtype=np.int32).reshape(501, 250)
    batch = {"obs": rows[:-1], "next_obs": rows[1:]}
    replay = ow.ReplayBuffer(steps=700, next_of=next_of)
    replay.extend(batch)
    tracemalloc.start()
    try:
        replay.extend(batch)
        assert tracemalloc.get_traced_memory()[1] < 10_000
    finally:
        tracemalloc.stop()


EVERYTHING = {"alpha": 0.6, "order": ("episode", "t"), "frames": {"obs": -1}, "compress": True}


def screens(first, count, noisy_rows):
    """Steps with stacks of two 64x64 frames, of which the top rows are noise."""
    frames = np.zeros((count + 1, 64, 64), np.uint8)
    frames[:, :noisy_rows] = np.random.default_rng(first).integers(
        256, size=(count + 1, noisy_rows, 64)
    )
    obs = np.stack([frames[:-1], frames[1:]], axis=-1)
    return {"episode": np.zeros(count, int), "t": first + np.arange(count), "obs": obs}


def assert_holds(replay, newest):
    drawn = replay.draw(500, length=2)
    rows = drawn.ids - newest["t"][0]
    assert (rows >= 0).any()
    np.testing.assert_array_equal(drawn.value["obs"][rows >= 0, 0], newest["obs"][rows[rows >= 0]])


def test_max_bytes_covers_everything_however_well_steps_compress():
    tracemalloc.start()
    try:
        replay, added, lengths = ow.ReplayBuffer(max_bytes="2MiB", **EVERYTHING, seed=0), 0, []
        for noisy_rows, count in [(1, 8000), (64, 2000), (12, 4000), (1, 12_000)]:
            for first in range(added, added := added + count, 500):
                replay.extend(screens(first, 500, noisy_rows))
                assert replay.nbytes <= 2 * MiB
                assert tracemalloc.get_traced_memory()[0] < replay.nbytes + 100_000
            lengths.append(len(replay))
            assert_holds(replay, screens(added - 500, 500, noisy_rows))
    finally:
        tracemalloc.stop()
    blocks = np.array([1, 17, 4, 1])
    np.testing.assert_allclose(lengths, 2 * MiB / (257 * blocks + 47), rtol=0.06)


def test_one_large_extend_fills_the_budget_too():
    replay = ow.ReplayBuffer(max_bytes="1MiB", **EVERYTHING)
    replay.extend(screens(0, 3000, 1))
    assert len(replay) == 3000


@pytest.mark.parametrize("compress", [False, True])
def test_with_steps_frames_take_memory_as_they_need_it(available, monkeypatch, compress):
    monkeypatch.setattr(tables, "_SEGMENT_BYTES", MiB)
    available(10 * MiB)
    replay = ow.ReplayBuffer(steps=100_000, **EVERYTHING | {"compress": compress})
    replay.extend(screens(0, 500, 64))
    before = replay.nbytes
    assert before < 9 * MiB
    available(MiB)
    with pytest.raises(ow.CapacityError, match="room for more frames"):
        replay.extend(screens(500, 1000, 64))
    assert (len(replay), replay.nbytes) == (500, before)
    available(10 * MiB)
    replay.extend(screens(500, 1000, 64))
    assert replay.nbytes - before == pytest.approx(1000 * 4096, rel=0.1)


@pytest.mark.parametrize("compress", [False, True])
def test_with_max_bytes_too_the_oldest_steps_leave_instead(available, monkeypatch, compress):
    monkeypatch.setattr(tables, "_SEGMENT_BYTES", MiB)
    available(1000 * MiB)
    options = EVERYTHING | {"compress": compress}
    replay = ow.ReplayBuffer(steps=10_000, max_bytes="800MiB", **options, seed=0)
    replay.extend(screens(0, 500, 64))
    assert replay.nbytes < 3 * MiB
    available(0)
    replay.extend(newest := screens(500, 1500, 64))
    assert 500 <= len(replay) < 1100
    assert_holds(replay, newest)
    held = len(replay)
    available(1000 * MiB)
    replay.extend(screens(2000, 1000, 64))
    assert len(replay) == held + 1000


@pytest.mark.parametrize("steps", [1, 9, 65, 513, 100_000])
def test_nbytes_counts_priorities_and_links(steps):
    tracemalloc.start()
    try:
        replay = ow.ReplayBuffer(steps=steps, alpha=1, order=("episode", "t"))
        replay.append({"episode": 0, "t": 0})
        arrays = tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)
        traces = tracemalloc.take_snapshot().filter_traces([arrays]).traces
    finally:
        tracemalloc.stop()
    assert 0.97 * replay.nbytes - 400 <= sum(trace.size for trace in traces) <= replay.nbytes


@pytest.mark.parametrize(
    ("sizes", "free", "batch", "compress"),
    [
        (2, 200, 8, False),
        (8, 300, 1, False),
        pytest.param(8, 400, 64, False, marks=pytest.mark.exhaustive),
        pytest.param(5, 300, 8, True, marks=pytest.mark.exhaustive),
    ],
)
def test_frames_of_many_sizes_leave_a_tenth_of_the_machine(sizes, free, batch, compress):
    """The machine has `free` MiB, less what the process has come to hold."""
    output = run_program(f"""
        import numpy as np, psutil
        import obswire as ow
        from obswire._memory import machine

        process, random = psutil.Process(), np.random.default_rng(0)
        steps = {{f"obs{{i}}": np.ones(({batch}, 2, 625 + 50 * i)) for i in range({sizes})}}
        start = process.memory_info().rss
        machine.available_memory = lambda: {free * MiB} - (process.memory_info().rss - start)
        replay = ow.ReplayBuffer(steps=10**6, frames=dict.fromkeys(steps, 0), compress={compress})
        try:
            while machine.available_memory() > 0:
                for leaf in steps.values():
                    random.random(out=leaf)
                replay.extend(steps)
        except ow.CapacityError:
            replay.sample(1)
        print(machine.available_memory())
    """)
    assert 0.1 <= int(output) / (free * MiB) < 0.25
