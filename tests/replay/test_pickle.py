"""A pickled `ReplayBuffer` goes on where it stopped, in this release and in later ones."""

import copy
import dataclasses
import pickle
import pickletools
from pathlib import Path

import numpy as np
import pytest
import ray
from support import needs_numpy_2

import obswire as ow
from obswire._tree.tree import leaves
from obswire._units import parse_size
from replay import samples
from replay.model import row, same

DATA = Path(__file__).parents[1] / "data"


def step(i):
    def observe(t):
        return {"image": np.full((4, 4), t, np.uint8), "goal": (t, np.float32(-t))}

    return {"id": i, "obs": observe(i), "next_obs": observe(i + 1), "reward": i / 2, "state": None}


def played(count=11):
    """With the default count, this is the buffer in replay-v1.pickle."""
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
    [
        copy.copy,
        copy.deepcopy,
        *(lambda x, p=p: pickle.loads(pickle.dumps(x, p)) for p in (0, 2, 5)),
    ],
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
    replay = pickle.loads((DATA / "replay-v1.pickle").read_bytes())
    assert_holds(replay, range(3, 11))
    replay.extend(map(step, range(11, 14)))
    assert_holds(replay, range(6, 14))


@pytest.mark.parametrize("name", samples.FORMAT_1)
def test_format_1_opens_whole_and_goes_on(name):
    options, make_step, added, held = samples.FORMAT_1[name]
    replay = pickle.loads((DATA / f"replay-v1-{name}.pickle").read_bytes())
    assert len(replay) == held
    for end in (added, added + 3):
        replay.extend(map(make_step, range(added, end)))
        if len(replay):
            drawn = replay.draw(300)
            numbers = drawn.ids + added - held
            assert set(numbers) == set(range(end - len(replay), end))
            assert type(drawn.value) is type(make_step(0))
            for at, number in enumerate(numbers[:30].tolist()):
                pairs = zip(leaves(drawn.value), leaves(make_step(number)), strict=True)
                for (path, got), (same_path, leaf) in pairs:
                    assert path == same_path
                    assert got is leaf is None or np.array_equal(got[at], leaf)
    assert replay.nbytes <= parse_size(options.get("max_bytes", "1MiB"))


def test_format_2_opens_and_goes_on():
    replays = [pickle.loads((DATA / "replay-v2.pickle").read_bytes()), samples.format_2()]
    for i in range(17, 30):
        one, other = (r.draw(20, beta=0.5, n_step=ow.NStep(2, 0.5), length=2) for r in replays)
        np.testing.assert_equal(dataclasses.astuple(one), dataclasses.astuple(other))
        step = samples.stacked_step(int(one.ids[0]))
        np.testing.assert_array_equal(one.value["obs"]["image"][0, 0], step["obs"]["image"])
        for replay in replays:
            replay.append(samples.stacked_step(i))


@pytest.mark.parametrize("protocol", [4, pytest.param(5, marks=needs_numpy_2)])
def test_format_3_opens_and_goes_on(protocol):
    stored = (DATA / f"replay-v3-protocol{protocol}.pickle").read_bytes()
    replays = [pickle.loads(stored), samples.format_3()]
    for i, got in enumerate(replays[0], 5):
        step = samples.uneven_step(i)
        assert same(got, step | {"reward": np.float32(step["reward"] or -1)})
    assert len(replays[0]) == 12
    for i in range(17, 30):
        one, other = (r.draw(20, beta=0.5, n_step=ow.NStep(2, 0.5)) for r in replays)
        np.testing.assert_equal((one.ids, one.weights), (other.ids, other.weights))
        assert all(same(row(one.value, at), row(other.value, at)) for at in range(20))
        for replay in replays:
            replay.append(samples.uneven_step(i))


def test_a_pickle_names_only_the_documented_paths_of_ours():
    replays = [samples.format_3(), *map(samples.format_1, ["dataclass", "namedtuple"])]
    words = {str(word) for _, word, _ in pickletools.genops(pickle.dumps(replays, 5))}
    ours = {word for word in words if word.startswith("obswire")}
    assert ours == {f"obswire._replay.{name}" for name in ("buffer", "saving", "streams")}


def test_a_later_format_is_refused():
    with pytest.raises(ValueError, match=r"saved in format 4.*reads formats up to 3: upgrade"):
        samples.loaded({"format": 4}, b"")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:64] + b"\xff" + data[65:], "cannot refer to row 255"),
        (lambda data: data[:-1], "too few bytes"),
        (lambda data: data + b"0", "too many bytes"),
    ],
)
def test_damaged_steps_are_refused(damage, message):
    header, data = samples.saved(played())
    with pytest.raises(ValueError, match=f"damaged.*{message}"):
        samples.loaded(header, damage(data))
