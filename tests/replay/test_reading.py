"""The rule for lists, as `ReplayBuffer.extend` uses it."""

import itertools
from collections import namedtuple

import numpy as np
import pytest

import obswire as ow
from obswire._replay.reading import read_steps
from obswire._tree.tree import leaves

Transition = namedtuple("Transition", "obs action reward next_obs")
Pair = namedtuple("Pair", "obs next_obs")


def arrays(count, size, start=0):
    return list(np.arange(start, start + count * size, dtype=float).reshape(count, size))


def flat(value):
    def plain(leaf):
        is_objects = isinstance(leaf, np.ndarray) and leaf.dtype == object
        return [flat(entry) for entry in leaf] if is_objects else np.asarray(leaf).tolist()

    return [(path, plain(leaf)) for path, leaf in leaves(value)]


def columns_of(steps, like=None):
    value, is_columns = read_steps(steps, like)
    return flat(value if is_columns else ow.stack(value))


@pytest.mark.parametrize(
    ("steps", "key"),
    [
        ({"obs": arrays(4, 4), "reward": np.ones(4)}, r"steps\['obs'\]"),
        ({"obs": arrays(4, 4), "reward": [1.0] * 4}, r"steps\['obs'\]"),
        ({"obs": arrays(1, 4), "next_obs": arrays(1, 4)}, r"steps\['obs'\]"),
        ({"obs": [{"pos": row} for row in arrays(3, 4)]}, r"steps\['obs'\]"),
        (Pair(*zip(*zip(arrays(3, 4), arrays(3, 4), strict=True), strict=True)), r"steps\[0\]"),
        (tuple({"obs": row} for row in arrays(3, 4)), "steps"),
        (arrays(3, 4), "steps"),
        ([np.arange(3), np.ones(3)], "steps"),
    ],
)
def test_two_readings_are_an_error_that_names_both(steps, key):
    with pytest.raises(ow.ShapeError, match=f"{key} is .* as rows.* columns.*ow.stack.*dict"):
        read_steps(steps)


def test_the_other_leaves_and_the_steps_held_settle_it():
    obs = arrays(3, 4)
    dense = {"obs": np.stack(obs), "reward": np.ones(3)}
    assert columns_of({"obs": obs, "reward": np.ones(3)}) == flat(dense)
    square = {"obs": arrays(4, 4), "reward": np.ones(4)}
    as_rows = square | {"obs": np.stack(square["obs"])}
    assert columns_of(square, {"obs": obs[0], "reward": 1.0}) == flat(as_rows)
    assert columns_of(square, {"obs": [0.0] * 4, "reward": 1.0}) == flat(square)


@pytest.mark.parametrize(
    "columns",
    [
        {"state": tuple(arrays(2, 3)), "reward": np.ones(3)},
        {"state": arrays(2, 5), "reward": np.ones(5)},
        {"state": (None, None), "reward": np.ones(2)},
        {"state": tuple(arrays(2, 3))},
        tuple(arrays(2, 3)),
        [np.zeros((2, 4)), np.zeros((2, 3))],
    ],
)
def test_columns_stay_as_they_are(columns):
    value, is_columns = read_steps(columns)
    assert is_columns and value is columns


def test_lists_of_numbers_become_arrays():
    value, is_columns = read_steps({"obs": [[1, 2], [3, 4], [5, 6]], "reward": [0, 0.5, 1]})
    assert is_columns and value["obs"].shape == (3, 2) and value["reward"].tolist() == [0, 0.5, 1]


@pytest.mark.parametrize("length", [1, 2**14])
def test_zipped_texts_are_rows_however_long(length):
    steps = [{"task": "a" * length, "obs": obs} for obs in arrays(3, 3)]
    zipped = {key: tuple(step[key] for step in steps) for key in steps[0]}
    found = ow.stack(read_steps(zipped).value)
    assert found["task"].tolist() == ["a" * length] * 3
    assert found["obs"].tolist() == np.stack(zipped["obs"]).tolist()


def test_empty_lists_are_no_steps():
    assert read_steps([]) == read_steps({"obs": [], "reward": []}) == ([], False)


def test_a_list_of_another_length_is_named():
    with pytest.raises(ow.ShapeError, match=r"steps\['info'\] is a list of length 2, but 3 rows"):
        read_steps({"obs": np.zeros((3, 4)), "info": [{"a": 1}, {"a": 2}]})


def ways_to_write(steps):
    """Each way with the steps that it stands for."""
    fields = steps[0]._fields
    columns = list(zip(*steps, strict=True))
    dicts, tuples = [step._asdict() for step in steps], list(map(tuple, steps))
    for each in (steps, dicts, tuples):
        yield each, each
        yield tuple(each), each
    yield type(steps[0])(*columns), steps
    yield tuple(columns), tuples
    yield tuple(map(list, columns)), tuples
    yield dict(zip(fields, columns, strict=True)), dicts
    yield dict(zip(fields, map(list, columns), strict=True)), dicts
    yield dict(zip(fields, map(list, columns), strict=True)) | {"obs": ow.stack(columns[0])}, dicts


@pytest.mark.parametrize("is_held", [False, True])
def test_each_way_to_write_steps_gives_those_steps_or_an_error(is_held):
    outcomes = []
    for count, size, kind, has_none, is_dict in itertools.product(
        [1, 2, 3, 4], [1, 2, 4], [Pair, Transition], [False, True], [False, True]
    ):
        obs, after = arrays(count, size), arrays(count, size, 100)
        if is_dict:
            obs, after = ([{"pos": row} for row in rows] for rows in (obs, after))
        after[-1] = None if has_none else after[-1]
        numbers = [range(count), np.arange(count) / 2] if kind is Transition else []
        steps = [kind(*row) for row in zip(obs, *numbers, after, strict=True)]
        for written, meant in ways_to_write(steps):
            held = meant[0] if is_held else None
            try:
                found = columns_of(written, held)
            except ow.ShapeError as error:
                assert "two readings" in str(error), written
                assert kind is Pair or count == size, written
                outcomes.append(False)
            else:
                assert found == flat(ow.stack(meant)), written
                outcomes.append(True)
    assert np.mean(outcomes) > (0.95 if is_held else 0.6)
