"""`next_of` saves memory, and never changes a result."""

import itertools
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import obswire as ow

NEXT_OF = {"next_obs": "obs"}
FRAME = (32, 32)


def play(rng, episode):
    """An actor's steps. Its frames are one background with a few pixels lit."""

    def frame():
        pixels = np.zeros(FRAME, np.uint8)
        pixels.flat[rng.integers(pixels.size, size=3)] = 255
        return pixels

    while True:
        frames = [frame() for _ in range(episode + 1)]
        for obs, next_obs in itertools.pairwise(frames):
            yield {"obs": obs, "next_obs": next_obs, "reward": 0.5}


def interleaved(count, *, actors=10, run=1, episode=25, dropped=0.02):
    """Steps of several actors, who take turns at random to send `run` steps or lose them."""
    rng = np.random.default_rng(0)
    players = [play(rng, episode) for _ in range(actors)]
    turns = (list(itertools.islice(players[rng.integers(actors)], run)) for _ in itertools.count())
    arrived = (turn for turn in turns if rng.random() >= dropped)
    return list(itertools.islice(itertools.chain.from_iterable(arrived), count))


def assert_same_samples(replay, plain):
    assert len(replay) == len(plain)
    sample, expected = replay.sample(500), plain.sample(500)
    np.testing.assert_equal(sample, expected)
    assert repr(sample) == repr(expected)  # which shows the dtypes


def both(steps, next_of=NEXT_OF, /, **limits):
    """A buffer of `steps` with `next_of`, and one without."""
    pair = [ow.ReplayBuffer(next_of=links, seed=0, **limits) for links in (next_of, None)]
    for replay in pair:
        replay.extend(iter(steps))
    return pair


@pytest.mark.parametrize("limit", [{"steps": 3000}, {"max_bytes": "3MiB"}], ids=repr)
@pytest.mark.parametrize(
    ("actors", "run"), [pytest.param(10, 1, marks=pytest.mark.exhaustive), (10, 16), (100, 1)]
)
def test_interleaved_actors_take_little_more_than_one_observation_a_step(limit, actors, run):
    steps = interleaved(7000, actors=actors, run=run)
    replay = ow.ReplayBuffer(next_of=NEXT_OF, seed=0, **limit)
    replay.extend(steps)
    assert replay.nbytes / len(replay) <= 1.15 * steps[0]["obs"].nbytes
    plain = ow.ReplayBuffer(steps=len(replay), seed=0)
    plain.extend(steps)
    assert_same_samples(replay, plain)


def test_65_536_interleaved_environments_take_little_more_than_one_observation_a_step():
    envs, turns = 65_536, 10
    obs = np.random.default_rng(0).random((turns + 1, envs, 4), np.float32)
    replay = ow.ReplayBuffer(steps=envs * turns, next_of=NEXT_OF, seed=0)
    for t in range(turns):
        replay.extend({"obs": obs[t], "next_obs": obs[t + 1]})
    assert replay._table.storage.pools[0].slab.live <= 1.15 * len(replay)
    drawn = replay.draw(1000)
    np.testing.assert_array_equal(drawn.value["next_obs"], obs.reshape(-1, 4)[drawn.ids + envs])


def test_steps_that_share_nothing_are_all_kept():
    assert_same_samples(*both(interleaved(300, episode=1), steps=100))


def test_steps_that_arrive_backwards_are_shared():
    replay, plain = both(interleaved(900, dropped=0)[::-1], steps=600)
    assert replay.nbytes < 0.6 * plain.nbytes
    assert_same_samples(replay, plain)


@pytest.mark.parametrize(
    ("nest", "next_of"),
    [
        (lambda a, b, c: (a, 1.0, b), {2: 0}),
        (lambda a, b, c: {"o": [a, 1, {"x": ~a}], "n": [b, 2, {"x": ~b}]}, {"n": "o"}),
        (lambda a, b, c: {"obs": a, "next": {"obs": b, "done": False}}, {("next", "obs"): "obs"}),
        (lambda a, b, c: {"a": a, "b": b, "c": c}, {"c": "b", "b": "a"}),
    ],
    ids=["tuple", "nested observation", "path", "chain"],
)
def test_next_of_reaches_any_part_of_a_step(nest, next_of):
    frames = np.random.default_rng(0).integers(256, size=(502, *FRAME), dtype=np.uint8)
    replay, plain = both(list(map(nest, frames, frames[1:], frames[2:])), next_of, steps=300)
    assert replay.nbytes < 0.55 * plain.nbytes
    assert_same_samples(replay, plain)


def test_each_key_keeps_its_own_dtype():
    frames = np.random.default_rng(0).random((41, 8), np.float32)
    steps = [{"obs": a, "next_obs": b.astype("f8")} for a, b in itertools.pairwise(frames)]
    assert_same_samples(*both(steps, steps=30))


def test_values_that_compare_equal_but_differ_are_not_shared():
    replay, _ = both([{"obs": np.zeros(4), "next_obs": -np.zeros(4)}], steps=1)
    assert [np.signbit(leaf).all() for leaf in replay.sample(1).values()] == [False, True]


@pytest.mark.parametrize(
    ("step", "next_of", "message"),
    [
        ({"obs": 1, "new_obs": 1}, NEXT_OF, r"names 'next_obs'.*\['obs', 'new_obs'\]"),
        ({"obs": np.ones(2), "next_obs": np.ones(3)}, NEXT_OF, r"\(3,\) to 'obs' of shape \(2,\)"),
        ({"obs": {"a": 1}, "next_obs": {"b": 1}}, NEXT_OF, r"'next_obs'\['b'\].*'obs'\['a'\]"),
        ({"obs": np.ones(2), "next_obs": np.array(["a", "b"])}, NEXT_OF, "float64 to .* <U1"),
        ({"a": [1], "b": [1], "c": 1}, {"b": "a", ("b", 0): "c"}, "overlap"),
    ],
)
def test_next_of_must_fit_the_first_step(step, next_of, message):
    with pytest.raises(ow.ShapeError, match=message):
        ow.ReplayBuffer(steps=4, next_of=next_of).append(step)


class World:
    """Actors whose steps are numbered. With so few distinct frames, many are equal by chance."""

    def __init__(self):
        self._ids = itertools.count()
        self._frames = {}

    def step(self, actor, frame, event, reward, dtype):
        obs = self._frames.get(actor, frame) if event != "reset" else frame + 1
        self._frames[actor] = frame
        return {
            "id": next(self._ids),
            "obs": np.arange(19, dtype=np.uint8) * np.uint8(obs),
            "next_obs": (np.arange(19, dtype=np.uint8) * np.uint8(frame)).astype(dtype),
            "reward": reward,
        }


MOVES = st.tuples(
    st.integers(0, 9),
    st.integers(0, 11),
    st.sampled_from(["step", "step", "step", "reset", "lost"]),
    st.sampled_from([False] * 9 + [np.int8(-1), np.float32(0.25), 0, 0.1]),
    st.sampled_from(["u1"] * 30 + ["i2", "f4"]),
)
CALLS = st.tuples(
    st.sampled_from(["append", "list", "columns", "pickle", "wrong"]), st.lists(MOVES, max_size=20)
)


def make_call(replay, call, steps):
    """Add `steps` in the way that `call` names, and return the buffer."""
    if call == "list":
        replay.extend(steps)
    elif call == "columns" and steps:
        replay.extend({key: np.stack([step[key] for step in steps]) for key in steps[0]})
    else:
        for step in steps:
            replay.append(step)
    if call == "wrong" and steps:
        with pytest.raises(ow.ShapeError):
            replay.append(steps[0] | {"id": 0.5, "reward": np.zeros(2)})
    return pickle.loads(pickle.dumps(replay)) if call == "pickle" else replay


@pytest.mark.filterwarnings("ignore:The replay buffer is widening")
@settings(max_examples=30)
@given(
    limit=st.integers(1, 25),
    max_bytes=st.none() | st.integers(1100, 2000),
    next_of=st.sampled_from([NEXT_OF, NEXT_OF, None]),
    calls=st.lists(CALLS, min_size=3, max_size=10),
)
def test_every_sample_is_what_a_plain_list_holds(limit, max_bytes, next_of, calls):
    replay = ow.ReplayBuffer(steps=limit, max_bytes=max_bytes, next_of=next_of, seed=0)
    world, added = World(), []
    for call, moves in calls:
        steps = [step for move in moves if (step := world.step(*move)) and move[2] != "lost"]
        try:
            replay = make_call(replay, call, steps)
        except ow.CapacityError:  # A promotion would have dropped many steps.
            assert max_bytes is not None
            newest = max(step["id"] for step in replay)
            steps = [step for step in steps if step["id"] <= newest]
        added += steps
        if max_bytes is None:
            assert len(replay) == min(limit, len(added))
        else:
            assert min(1, len(added)) <= len(replay) <= limit
            assert replay.nbytes <= max_bytes
        if added:
            expected = {key: np.stack([step[key] for step in added]) for key in added[0]}
            sample = replay.sample(40 * len(replay))
            assert set(sample["id"]) == set(expected["id"][-len(replay) :])
            rows = np.searchsorted(expected["id"], sample["id"])
            for key, column in expected.items():
                np.testing.assert_array_equal(sample[key], column[rows], strict=True)
