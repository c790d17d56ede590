"""However a batch is written with lists, `extend` stores what its dense form has, or raises."""

import collections
import random

import numpy as np
import pytest

import obswire as ow
from obswire._tree.tree import leaves, map_leaves

Transition = collections.namedtuple("Transition", "obs action reward")
TWO_READINGS = "two readings: as rows.*or as a container"


def arrays(count, size=4):
    return list(np.arange(count * size, dtype=float).reshape(count, size))


def extended(steps, first=None):
    replay = ow.ReplayBuffer(steps=100)
    if first is not None:
        replay.append(first)
    replay.extend(steps)
    return list(replay)[first is not None :]


@pytest.mark.parametrize(
    "steps",
    [
        {"obs": arrays(4), "reward": np.ones(4)},
        {"obs": arrays(4), "reward": [1.0] * 4},
        {"obs": tuple(arrays(4)), "reward": np.ones(4)},
        {"obs": arrays(1), "next_obs": arrays(1)},
        {"obs": [{"x": x} for x in arrays(3)]},
        Transition(*zip(*[arrays(3)] * 2, strict=True)),
        tuple({"obs": x} for x in arrays(3)),
        arrays(3),
        tuple(zip(*[({"x": x, "y": 0}, {"x": -x, "y": 1}) for x in arrays(3)], strict=True)),
        ((tuple(arrays(2)), None), (None, None), (None, {"x": np.ones(2), "y": 8})),
    ],
)
def test_two_readings_are_an_error_that_changes_nothing(steps):
    replay = ow.ReplayBuffer(steps=100)
    with pytest.raises(ow.ShapeError, match=TWO_READINGS):
        replay.extend(steps)
    assert (len(replay), replay.nbytes) == (0, 0)


@pytest.mark.parametrize(("count", "first"), [(3, None), (4, {"obs": np.ones(4), "reward": 1.0})])
def test_the_other_leaves_or_an_earlier_step_settle_it(count, first):
    steps = extended({"obs": arrays(count), "reward": np.ones(count)}, first)
    np.testing.assert_equal(steps, [{"obs": obs, "reward": 1} for obs in arrays(count)])


def test_an_earlier_step_shows_a_container_too():
    first = {"state": [0.0] * 4, "reward": 1.0}
    steps = extended({"state": arrays(4), "reward": np.ones(4)}, first)
    np.testing.assert_equal([step["state"] for step in steps], np.transpose(arrays(4)))


@pytest.mark.parametrize("count", [3, 4])
def test_zipped_steps_are_those_steps(count):
    steps = [Transition(obs, i, i / 2) for i, obs in enumerate(arrays(count))]
    np.testing.assert_equal(extended(Transition(*zip(*steps, strict=True))), steps)


@pytest.mark.parametrize("empty", [[], (), {"obs": [], "reward": []}, {"obs": np.array([])}])
@pytest.mark.parametrize("first", [None, {"obs": np.ones(4, "u1")}])
def test_an_empty_batch_adds_no_step_and_changes_no_dtype(empty, first):
    replay, step = ow.ReplayBuffer(steps=8), {"obs": np.ones(4, "u1")}
    replay.extend([first] if first else [])
    if first and "reward" in empty:
        empty = {"obs": []}
    replay.extend(empty)
    replay.append(step)
    assert (len(replay), replay.sample(1)["obs"].dtype) == (1 + bool(first), np.uint8)


def random_steps(rng):
    """Steps in which sizes are often equal, and a maker of their outermost container."""
    count, numbers = rng.randint(0, 4), iter(range(10**6))

    def array(*shape):
        return lambda: np.reshape([next(numbers) for _ in range(np.prod(shape))], shape)

    def part():
        size = rng.choice([count or 1, 2, 3])
        vector = array(size)
        make = rng.choice(
            [
                lambda: next(numbers),
                lambda: next(numbers) / 2,
                vector,
                vector,
                array(size, size),
                lambda: {"x": vector(), "y": next(numbers)},
                lambda: {"x": vector()},
                lambda: (vector(), vector()),
            ]
        )
        return make, rng.choice([0, 0, 0, 0.4])

    parts = [part() for _ in range(3)]
    wrap = rng.choice([lambda p: dict(zip("abc", p, strict=True)), Transition._make, tuple])
    rows = [[None if rng.random() < p else make() for make, p in parts] for _ in range(count)]
    return wrap, [make() for make, _ in parts], rows


def ways_to_write(rng, wrap, rows):
    columns = list(zip(*rows, strict=True)) or [()] * 3
    steps = list(map(wrap, rows))

    def mixed(column):
        return ow.stack(column) if column and rng.random() < 0.5 else list(column)

    yield from (steps, tuple(steps), iter(steps))
    yield from (wrap(columns), wrap(map(list, columns)), wrap(map(mixed, columns)))
    if steps:
        yield ow.stack(steps)


def flat(step):
    return [(path, np.asarray(leaf).tolist()) for path, leaf in leaves(step)]


@pytest.mark.parametrize(
    "seeds", [range(60), pytest.param(range(60, 5000), marks=pytest.mark.exhaustive)]
)
def test_each_way_gives_the_steps_or_an_error(seeds):
    stored, refused, wrong = 0, 0, []
    for seed in seeds:
        rng = random.Random(seed)
        wrap, first, rows = random_steps(rng)
        for way, steps in enumerate(ways_to_write(rng, wrap, rows)):
            has_first = rng.random() < 0.5
            try:
                got = extended(steps, wrap(first) if has_first else None)
            except ow.ShapeError:
                refused += 1
                continue
            stored += 1
            if list(map(flat, got)) != [flat(wrap(row)) for row in rows]:
                wrong.append((seed, way, has_first, map_leaves(np.shape, steps)))
    assert not wrong
    assert stored > 5 * refused > 0


@pytest.mark.parametrize(
    "ids", [[1, 2**63], [2**64 - 1, 0], [np.int64(1), np.uint64(2**63 + 1)], [[1, 2**63], [3, 4]]]
)
def test_a_list_of_random_64_bit_ids_is_exact(ids):
    steps = extended({"id": ids, "t": np.arange(2)})
    assert [step["id"].tolist() for step in steps] == ids
    assert steps[0]["id"].dtype == np.uint64
