"""Floats that torch has and numpy lacks are stored as they are, and serve wherever floats do."""

import pickle
import warnings

import ml_dtypes
import numpy as np
import pytest

import obswire as ow

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore:ComplexHalf")


@pytest.fixture(params=["bfloat16", "float8_e4m3fn", "float8_e5m2", "complex32"])
def dtype(request):
    if not hasattr(ml_dtypes, request.param):
        pytest.skip(f"ml_dtypes is too old for {request.param}")
    return getattr(torch, request.param)


def rows(dtype):
    return (2.0 ** (torch.arange(4 * 2 * 600) % 7)).reshape(4, 2, 600).to(dtype)


def assert_drawn_as(drawn, expected):
    value = drawn.to_torch().value
    for found, wanted in [(value["obs"], expected), (value["number"], expected[:, 0, 0])]:
        assert found.dtype == wanted.dtype
        assert torch.equal(found.to(torch.complex64), wanted.to(torch.complex64)[value["t"]])


def fill(replay, obs):
    def step(t):
        return {"t": t, "obs": obs[t], "number": obs[t, 0, 0]}

    replay.append(step(0))
    replay.extend([step(1)])
    replay.extend(step(torch.tensor([2, 3])) if obs.element_size() == 2 else map(step, (2, 3)))


@pytest.mark.parametrize("options", [{}, {"frames": {"obs": 0}}, {"compress": True}])
def test_they_keep_their_size_and_dtype_through_copies(dtype, options):
    replay = ow.ReplayBuffer(steps=4, **options)
    fill(replay, obs := rows(dtype))
    if not options:
        assert replay.nbytes == 4 * (8 + 1201 * obs.element_size())
    by_buffer, by_step = ow.ReplayBuffer(steps=4), ow.ReplayBuffer(steps=4)
    by_buffer.extend(replay)
    by_step.extend(iter(replay))
    pickled = [pickle.loads(pickle.dumps(replay, protocol)) for protocol in (4, 5)]
    for copy in (replay, by_buffer, by_step, *pickled):
        assert_drawn_as(copy.draw(20), obs)


def test_another_dtype_promotes_them_and_dtypes_rounds_to_them():
    promoted = ow.ReplayBuffer(steps=3)
    for dtype in (torch.float8_e4m3fn, torch.float8_e5m2, torch.bfloat16):
        promoted.append({"x": torch.tensor([1.5]).to(dtype)})
    assert promoted.sample(9)["x"].dtype == np.float32
    assert [step["x"].item() for step in promoted] == [1.5] * 3
    for name in ("bfloat16", torch.bfloat16, ml_dtypes.bfloat16):
        pinned = ow.ReplayBuffer(steps=3, dtypes={"x": name}, fill={"x": 2})
        pinned.extend([{"x": 1.001}, {"x": None}])
        assert [float(step["x"]) for step in pinned] == [1, 2] and pinned.nbytes == 6
        with pytest.raises(ow.ShapeError, match=r"\['x'\]"):
            pinned.append({"x": 257})


def test_they_serve_as_rewards_ends_times_and_priorities():
    def column(*numbers):
        return torch.tensor(numbers, dtype=torch.bfloat16)

    replay = ow.ReplayBuffer(steps=3, alpha=1, order=("episode", "t"))
    steps = {"episode": column(0, 0, 0), "t": column(0, 1, 2), "done": column(-0.0, 1, 0)}
    replay.extend(steps | {"reward": column(256, 1, 4)}, priorities=column(1, 1, 1))
    replay.update_priorities([1, 2], column(0, 0))
    reward = replay.draw(2, n_step=ow.NStep(3, gamma=0.5)).value["reward"]
    assert (reward.dtype, reward.tolist()) == (np.float32, [256.5, 256.5])


def quantized():
    with warnings.catch_warnings(action="ignore"):
        return torch.quantize_per_tensor(torch.ones(2, 2), 0.1, 0, torch.qint8)


def assert_refuses_quantized(replay, step):
    bad = step | {"obs": quantized()}
    for add, steps in [(replay.append, bad), (replay.extend, [bad])]:
        with pytest.raises((TypeError, ow.ShapeError), match=r"\['obs'\].*qint8"):
            add(steps)


def test_a_quantized_tensor_is_refused_by_its_key():
    replay = ow.ReplayBuffer(steps=3)
    for _ in range(2):
        assert_refuses_quantized(replay, {})
        with pytest.raises(TypeError, match=r"\['obs'\].*qint8"):
            replay.extend({"obs": quantized()})
        replay.append({"obs": torch.ones(2, 2)})


@pytest.mark.exhaustive
def test_in_a_shared_replay_and_its_checkpoint(cluster, tmp_path):
    obs = rows(torch.bfloat16)
    with ow.SharedReplay(steps=4, shards=2) as replay:
        fill(replay, obs)
        assert_refuses_quantized(replay, {"t": 0, "number": obs[0, 0, 0]})
        assert_drawn_as(replay.draw(20), obs)
        assert replay.stats().nbytes == 4 * (8 + 1201 * 2)
        replay.save(tmp_path / "replay")
    with ow.SharedReplay.load(tmp_path / "replay") as loaded:
        assert_drawn_as(loaded.draw(20), obs)
