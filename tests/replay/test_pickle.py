"""A pickled `ReplayBuffer` goes on where it stopped, in this release and in later ones."""

import copy
import pickle
from pathlib import Path

import numpy as np
import pytest
import ray

import obswire as ow
from obswire._values.tree import leaves

GOLDEN = Path(__file__).parents[1] / "data" / "replay-v1.pickle"


def step(i):
    def observe(t):
        return {"image": np.full((4, 4), t, np.uint8), "goal": (t, np.float32(-t))}

    return {"id": i, "obs": observe(i), "next_obs": observe(i + 1), "reward": i / 2, "state": None}


def played(count=11):
    """With the default count, this is the buffer in GOLDEN."""
    replay = ow.ReplayBuffer(steps=8, max_bytes="4KiB", next_of={"next_obs": "obs"}, seed=0)
    replay.extend(map(step, range(count)))
    return replay


def assert_holds(replay, ids):
    expected = ow.ReplayBuffer(steps=len(ids), seed=1)
    expected.extend(map(step, ids))
    ordered = []
    for sample in (replay.sample(300), expected.sample(300)):
        _, first = np.unique(sample["id"], return_index=True)
        ordered.append([(path, leaf[first]) for path, leaf in leaves(sample) if leaf is not None])
    np.testing.assert_equal(*ordered)


@pytest.mark.parametrize("count", [0, 3, 11])
@pytest.mark.parametrize(
    "clone",
    [copy.copy, copy.deepcopy, *(lambda x, p=p: pickle.loads(pickle.dumps(x, p)) for p in (2, 5))],
)
def test_a_copy_goes_on_as_the_original_does(count, clone):
    original = played(count)
    replays = [original, clone(original)]
    for i in range(count, count + 10):
        for replay in replays:
            replay.append(step(i))
        np.testing.assert_equal(*(replay.sample(20) for replay in replays))
        assert replays[0].nbytes == replays[1].nbytes


def test_a_buffer_from_the_object_store_is_private(cluster):
    replay = ray.get(ray.put(played()))
    replay.append(step(11))
    assert_holds(replay, range(4, 12))


def test_unused_room_is_not_saved():
    replay = ow.ReplayBuffer(max_bytes="8MiB")
    replay.append(step(0))
    assert len(pickle.dumps(replay)) < 4000


def test_format_1_opens():
    replay = pickle.loads(GOLDEN.read_bytes())
    assert_holds(replay, range(3, 11))
    replay.extend(map(step, range(11, 14)))
    assert_holds(replay, range(6, 14))


def restore(state):
    ow.ReplayBuffer.__new__(ow.ReplayBuffer).__setstate__(state)


def test_a_later_format_is_refused():
    with pytest.raises(ValueError, match=r"saved in format 3.*reads formats up to 2: upgrade"):
        restore({"format": 3})


def test_a_reference_to_no_row_is_refused():
    state = played().__getstate__()
    saved = state["store"]
    saved["columns"][min(saved["groups"][0]["axes"])][0][0] = 1000
    with pytest.raises(ValueError, match="damaged"):
        restore(state)
