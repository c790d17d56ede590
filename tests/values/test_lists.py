"""Whether a list in a batch has an entry per step, or is a container of columns."""

import random
from collections import namedtuple
from itertools import permutations

import numpy as np
import pytest
from numpy.testing import assert_equal
from samples import assert_same

import obswire as ow
from obswire._codec import native as codec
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
def test_arrays_of_other_kinds_or_shapes_are_columns(other):
    item = rollout("x", [np.ones((2, 4)), other])
    assert [len(column) for column in ow.concat([item, item])["x"]] == [4, 4]


def test_tables_read_lists_as_concat_does():
    assert to_table(rollout("ids", ids([1, 2], [3])))["ids"].to_pylist() == [[1, 2], [3]]
    infos = to_table(rollout("infos", [{}, {"mask": MASK}]))["infos"]
    assert infos.to_pylist() == [{"mask": None}, {"mask": [True, False]}]


def replies(columns, count):
    unstacker = codec.Unstacker(columns, count)
    for index in range(count):
        unstacker.row(index).write(message := codec.private_buffer(unstacker.row(index).size))
        yield codec.decode(message)


@pytest.mark.parametrize(
    "use",
    [to_table, lambda item: list(replies(item, 2)), lambda item: ow.Sequences(item, None, [2])],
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


Pair = namedtuple("Pair", "obs next_obs")
Transition = namedtuple("Transition", "obs next_obs action reward")


def write_column(rows, style):
    """The rows of one field as people write them."""
    if style == "dense":
        return ow.stack(rows) if rows else np.array([])
    return {"list": list, "tuple": tuple}[style](rows)


def plain(part):
    if isinstance(part, dict):
        return {key: plain(child) for key, child in part.items()}
    if isinstance(part, list | tuple) or getattr(part, "dtype", None) == np.dtype(object):
        return [plain(child) for child in part]
    return None if part is None else np.asarray(part).tolist()


def rows_in(column):
    """The rows of a column in any of its forms."""
    if isinstance(column, dict):
        return [
            dict(zip(column, row, strict=True))
            for row in zip(*map(rows_in, column.values()), strict=True)
        ]
    return plain(column)


def fields_of(batch):
    return list(batch.values() if isinstance(batch, dict) else batch)


def through_concat(batches, count):
    return [rows_in(column) for column in fields_of(ow.concat(iter(batches)))]


def through_replies(batches, count):
    rows = [plain(fields_of(reply)) for reply in replies(batches[0], count)]
    return plain(list(zip(*rows, strict=True)))


def through_sequences(batches, count):
    pieces = ow.Sequences(batches[0], None, [1] * count).split(count)
    rows = [[rows_in(column)[0] for column in fields_of(piece.steps)] for piece in pieces]
    return plain(list(zip(*rows, strict=True)))


def through_arrow(batches, count):
    return [column.to_pylist() for column in to_table(batches[0]).columns]


@pytest.mark.parametrize("use", [through_concat, through_replies, through_sequences, through_arrow])
def test_each_way_to_write_a_batch_gives_the_dense_value_or_an_error(use):
    chance, outcomes = random.Random(0), []
    numbers = iter(range(10**6))
    for _ in range(300):
        kind, size = chance.choice([Pair, Transition]), chance.choice([1, 2, 3])
        is_dict, has_none = chance.random() < 0.3, chance.random() < 0.3
        counts = [chance.choice([1, 2, 3])]
        counts += chance.choices([0, 1, 2, 3], k=chance.choice([0, 1, 2]) * (use is through_concat))
        # A tuple beside other forms is how columns are written, so rows are tuples only by `zip`.
        is_zipped = chance.random() < 0.4
        forms = ["list"] if has_none else ["list", "dense"]
        styles = ["tuple" if is_zipped else chance.choice(forms) for _ in kind._fields]
        wrap = chance.choice([kind._make, lambda parts, k=kind: k._make(parts)._asdict(), tuple])

        def observe(size=size, is_dict=is_dict):
            array = np.array([next(numbers) for _ in range(size)], float)
            return {"position": array} if is_dict else array

        batches, expected = [], [[] for _ in kind._fields]
        for count in counts:
            steps = [[observe(), observe(), next(numbers), next(numbers) / 2] for _ in range(count)]
            if has_none and steps:
                steps[-1][1] = None
            columns = [[step[field] for step in steps] for field in range(len(kind._fields))]
            batches.append(wrap(list(map(write_column, columns, styles))))
            expected = [old + plain(new) for old, new in zip(expected, columns, strict=True)]
        try:
            found = use(batches, counts[0])
        except ow.ShapeError as error:
            assert "two readings" in str(error), batches
            outcomes.append(False)
        else:
            assert found == expected, batches
            outcomes.append(True)
    assert 0.3 < np.mean(outcomes) < 1
