"""Whether a list in a batch has an entry per step, or is a container of columns."""

from itertools import permutations

import numpy as np
import pytest
from numpy.testing import assert_equal
from samples import assert_same

import obswire as ow
from obswire._memory.native import private_buffer
from obswire._wire import native as wire
from obswire._wire.replies import ReplyHistory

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


TWO_READINGS = r"\['x'\] is a list of length 2 that has two readings.*rows.*columns.*stack.*tuple"


@pytest.mark.parametrize(
    "item",
    [
        rollout("x", [np.ones((2, 8))] * 2),
        {"x": [np.ones((2, 8)), np.ones((3, 8))]},
        {"x": [np.ones(3)] * 2},
    ],
)
def test_a_list_that_could_be_either_is_an_error_and_the_advice_works(item):
    with pytest.raises(ow.ShapeError, match=TWO_READINGS) as caught:
        ow.concat(iter([item, item]))
    assert_equal(caught.value.consumed, [item, item])
    assert len(ow.concat([item | {"x": tuple(item["x"])}] * 2)["x"]) == 2
    assert len(ow.concat([item | {"x": np.fromiter(item["x"], object)}] * 2)["x"]) == 4


@pytest.mark.parametrize("other", [np.ones((2, 3)), np.ones((2, 4), int)])
def test_neither_dtypes_nor_shapes_break_a_tie(other):
    with pytest.raises(ow.ShapeError, match=TWO_READINGS):
        ow.concat([rollout("x", [np.ones((2, 4)), other])] * 2)


@pytest.mark.parametrize("key", ["info", "infos", "extras"])
def test_the_name_of_a_key_is_no_evidence(key):
    assert len(ow.concat([rollout(key, [{"mask": MASK}] * 3)] * 2)[key]) == 6
    with pytest.raises(ow.ShapeError, match="two readings"):
        ow.concat([rollout(key, [{"mask": MASK}] * 2)] * 2)


def test_concat_refuses_a_list_that_fits_no_reading():
    item = {"obs": np.ones(5), "state": [np.ones((3, 8))] * 2}
    with pytest.raises(ow.ShapeError, match=r"\['state'\] is a list .* no reading.*a tuple"):
        ow.concat([item, item])


def test_tables_read_lists_as_concat_does():
    assert ow.to_arrow(rollout("ids", ids([1, 2], [3])))["ids"].to_pylist() == [[1, 2], [3]]
    infos = ow.to_arrow(rollout("infos", [{}, {"mask": MASK}]))["infos"]
    assert infos.to_pylist() == [{"mask": None}, {"mask": [True, False]}]


def replies(columns, count):
    unstacker = wire.Unstacker(columns, count)
    for index in range(count):
        unstacker.row(index).write(message := private_buffer(unstacker.row(index).size))
        yield wire.decode(message)


@pytest.mark.parametrize(
    "use",
    [ow.to_arrow, lambda item: list(replies(item, 2)), lambda item: ow.Sequences(item, None, [2])],
)
def test_every_call_names_both_readings_and_takes_a_tuple_as_columns(use):
    item = rollout("x", [np.ones((2, 8))] * 2)
    with pytest.raises(ow.ShapeError, match=TWO_READINGS):
        use(item)
    use(item | {"x": tuple(item["x"])})


@pytest.mark.parametrize("x", [[np.ones((4, 2))] * 2, [np.ones(2)] * 4])
def test_a_piece_of_sequences_keeps_the_reading_of_the_whole(x):
    steps, _ = ow.Sequences({"x": x}, None, [2, 2]).split(2)[0].padded()
    assert np.shape(steps["x"]) == ((2, 1, 2, 2) if len(x) == 2 else (1, 2))


@pytest.mark.parametrize("empty", [np.array([]), np.zeros((0, 7), complex), [], ()])
@pytest.mark.parametrize("use_out", [False, True])
def test_an_empty_rollout_adds_no_rows_and_changes_no_dtype(empty, use_out):
    def full(rows):
        return {"obs": {"pixels": np.ones((rows, 4), "u1")}, "action": np.ones(rows, "i4")}

    for items in permutations([full(2), {"obs": empty, "action": empty}, full(3)]):
        joined = ow.concat(iter(items), out=full(5) if use_out else None)
        assert_same(joined, full(5))
        with pytest.raises(ow.ShapeError, match="item 3") as caught:
            ow.concat([*items, 1.0])
        assert_equal(caught.value.consumed, [*items, 1.0])


@pytest.mark.parametrize("count", [1, 3])
def test_a_tuple_of_rows_is_refused_with_the_way_to_write_it(count):
    columns = {"action": tuple(np.ones((count, 2))), "value": np.ones(count)}
    for use in (
        lambda: list(replies(columns, count)),
        lambda: ow.Sequences(columns, None, [count]),
    ):
        with pytest.raises(ow.ShapeError, match=r"\['action'\]\[0\].*write a list"):
            use()


def test_a_server_whose_replies_have_shown_both_readings_keeps_neither():
    history, square = ReplyHistory(), {"x": list(np.eye(2))}
    wire.Unstacker({"x": list(np.ones((3, 2)))}, 3, history)
    wire.Unstacker(square, 2, history)
    wire.Unstacker({"x": list(np.ones((2, 3)))}, 3, history)
    with pytest.raises(ow.ShapeError, match=TWO_READINGS):
        wire.Unstacker(square, 2, history)


@pytest.mark.parametrize("holds_rows", [False, True])
def test_a_service_keeps_the_reading_of_its_earlier_replies(cluster, holds_rows):
    with ow.Service() as service:
        for count in 3, 2:
            states = np.arange(2.0 * count).reshape(count, 2)
            calls = [service.submit(0) for _ in range(count)]
            group = next(service.requests(count))
            group.reply({"state": list(states if holds_rows else states.T)})
            found = [call.result(10)["state"] for call in calls]
            assert_equal(np.array(found), states)
            assert type(found[0]) is (np.ndarray if holds_rows else list)


def test_a_received_sequences_needs_only_to_add_up():
    """An earlier release took a tuple of rows, and its stored messages must open."""
    stored = ow.Sequences({"x": np.ones(3)}, None, [3])
    stored.steps["x"] = tuple(np.ones((3, 2)))
    stored._check(was_checked=True)
    stored.steps["x"] = tuple(np.ones((4, 2)))
    with pytest.raises(ow.ShapeError):
        stored._check(was_checked=True)
