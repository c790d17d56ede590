"""Padded windows, and endless draws. test_model.py compares them with a model too."""

import itertools

import numpy as np
import pyarrow as pa
import pytest

import obswire as ow
from replay.model import Model

ORDER = ("episode", "t")
STORES = {
    "plain": {},
    "next_of": {"next_of": {"next_obs": "obs"}},
    "frames": {"frames": {"obs": -1, "next_obs": -1}},
    "compress": {"frames": {"obs": 0, "next_obs": 0}, "compress": True},
    "fill": {"fill": {"never": 7, "sometimes": 7}},
}


def episodes(*lengths):
    for episode, length in enumerate(lengths, 1):
        for t in range(length):
            obs, next_obs = (np.full((2, 32, 32), 9 * episode + t + k, "u1") for k in (0, 1))
            step = {"run": "a", "episode": episode, "t": t, "obs": obs, "next_obs": next_obs}
            step |= {"reward": t + 1.0, "terminated": t == length - 1, "truncated": False}
            yield step | {"never": None, "sometimes": None if t == 1 else 3}


@pytest.mark.parametrize("n_step", [None, ow.NStep(2, 0.5)], ids=["steps", "n_step"])
@pytest.mark.parametrize("alpha", [None, 0.5])
@pytest.mark.parametrize("store", STORES)
def test_every_step_begins_a_window(store, alpha, n_step):
    options = STORES[store] | {"alpha": alpha, "order": ORDER}
    replay, model = ow.ReplayBuffer(steps=11, seed=0, **options), Model(options)
    for index, step in enumerate(episodes(3, 1, 6, 2)):
        priority = alpha and index % 3
        replay.append(step, priority=priority)
        model.add(step, priority)
    model.keep(11)
    model.check_draw(replay, 400, n_step, 4, pad=True)


def test_large_draws_reuse_memory_once_it_is_free_and_are_padded_afresh():
    replay = ow.ReplayBuffer(steps=20, seed=0, order=ORDER)
    replay.extend(episodes(3, 1, 6, 2))
    kept = replay.draw(64, length=4, pad=True)
    obs = kept.value["obs"].copy()
    for _ in range(5):
        drawn = replay.draw(64, length=4, pad=True)
        assert (drawn.value["obs"].all(axis=(2, 3, 4)) == drawn.mask).all()
        assert not drawn.value["obs"][~drawn.mask].any()
        drawn.value["obs"][:] = 255
    assert (kept.value["obs"] == obs).all()
    taken = pa.total_allocated_bytes()
    del kept
    assert taken - pa.total_allocated_bytes() >= 2 * obs.nbytes  # They go back to Arrow's pool.


def test_a_mask_becomes_a_tensor_and_no_windows_are_none():
    replay = ow.ReplayBuffer(steps=9, order=ORDER)
    replay.extend([{"episode": 0, "t": 5}])
    assert replay.draw(0, length=3, pad=True).mask.shape == (0, 3)
    torch = pytest.importorskip("torch")
    drawn = replay.draw(1, length=2, pad=True).to_torch()
    assert torch.equal(drawn.mask, torch.tensor([[True, False]]))
    assert drawn.value["t"].tolist() == [[5, 0]]


def test_draws_go_on_and_see_new_steps():
    replay = ow.ReplayBuffer(steps=1, order=ORDER)
    draws = replay.draws(1, length=2, pad=True)
    with pytest.raises(ow.Empty):
        next(draws)
    for t in 1, 2:
        replay.append({"episode": 0, "t": t})
        found = [drawn.value["t"].tolist() for drawn in itertools.islice(draws, 3)]
        assert found == [[[t, 0]]] * 3


@pytest.mark.parametrize("method", ["draw", "draws"])
def test_bad_arguments_are_refused_at_once(method):
    call = getattr(ow.ReplayBuffer(steps=1, order=ORDER), method)
    with pytest.raises(ValueError, match="give their length"):
        call(1, pad=True)
    with pytest.raises(TypeError, match="always zeros"):
        call(1, length=2, pad=-1)
