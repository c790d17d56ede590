"""Whether a list in a batch has an entry per step, or is a container of columns."""

from itertools import permutations

import numpy as np
import pytest
from numpy.testing import assert_equal

import obswire as ow
from obswire._values.tables import to_table

pytestmark = pytest.mark.filterwarnings("error")

MASK = np.array([True, False])


def rollout(key, entries):
    return {key: entries, "reward": np.zeros(len(entries))}


def ids(*lists):
    return [np.array(each) for each in lists]


@pytest.mark.parametrize(
    ("key", "lists"),
    [
        ("ids", [ids([1, 2], [3, 4, 5]), ids([6, 7, 8], [9])]),
        ("ids", [ids([1, 2], [3, 4]), ids([5, 6], [7]), ids([8])]),
        ("ids", [ids([1, 2, 3], [4, 5, 6]), ids([7, 8, 9], [0, 1, 2])]),
        ("frames", [[np.ones((3, 3))] * 2, [], [np.zeros((3, 3))]]),
        ("final_obs", [[None, np.ones(2)], [None, None]]),
        ("extras", [[{}, {"terminal_observation": np.ones(2)}], [{}, {}]]),
        ("extras", [[{"a": MASK}, {"b": MASK}], [{"b": MASK}, {"a": MASK}]]),
        ("extras", [[{"mask": np.ones(5)}] * 2, [{"mask": np.zeros(5)}] * 2]),
        ("infos", [[{"mask": MASK}] * 2, [{"mask": ~MASK}] * 2]),
    ],
)
def test_a_list_with_an_entry_per_step_is_chained_in_any_order(key, lists):
    for ordered in permutations(lists):
        joined = ow.concat(rollout(key, entries) for entries in ordered)
        assert_equal(joined[key], [entry for entries in ordered for entry in entries])
        assert len(joined[key]) == len(joined["reward"])


def test_lists_of_numbers_tell_the_rows_too():
    item = {"ids": ids([1, 2, 3], [4]), "scores": {"reward": [0.0, 1.0]}}
    assert len(ow.concat([item, item])["ids"]) == 4


def test_a_state_is_a_container_even_if_one_rollout_is_as_long_as_it():
    items = [{"obs": np.ones(rows), "state": [np.ones((1, 8))] * 2} for rows in (2, 5)]
    for ordered in permutations(items):
        assert_equal(ow.concat(ordered)["state"], [np.ones((2, 8))] * 2)


@pytest.mark.parametrize(
    "item", [rollout("x", [np.ones((2, 8))] * 2), {"x": [np.ones((2, 8)), np.ones((3, 8))]}]
)
def test_a_list_that_could_be_either_warns_and_the_advice_works(item):
    with pytest.warns(UserWarning, match=r"value\['x'\] is a list.*tuple.*object array") as seen:
        assert len(ow.concat([item, item])["x"]) == 2
    assert [warning.filename for warning in seen] == [__file__]
    assert len(ow.concat([item | {"x": tuple(item["x"])}] * 2)["x"]) == 2
    assert len(ow.concat([item | {"x": np.fromiter(item["x"], object)}] * 2)["x"]) == 4


def test_tables_read_lists_as_concat_does():
    assert to_table(rollout("ids", ids([1, 2], [3])))["ids"].to_pylist() == [[1, 2], [3]]
    infos = to_table(rollout("infos", [{}, {"mask": MASK}]))["infos"]
    assert infos.to_pylist() == [{"mask": None}, {"mask": [True, False]}]
    with pytest.warns(UserWarning, match="tuple"):
        to_table(rollout("ids", ids([1, 2], [3, 4])))
