"""Which requests share a group, and how `Sequences` in a reply are shared out."""

import numpy as np
import pytest
from numpy.testing import assert_equal
from samples import Point, assert_same

import obswire as ow
from obswire._batch.requests import UNREADABLE, Likeness
from obswire._memory.native import private_buffer
from obswire._wire import native as wire


def prompt(length, dtype="i4"):
    return {"tokens": np.arange(length, dtype=dtype), "temperature": 0.5}


def test_only_equal_keys_dtypes_and_shapes_are_alike():
    requests = [prompt(2), prompt(3), prompt(2, "i8"), UNREADABLE, prompt(2) | {"x": 1}, prompt(2)]
    indices, value = Likeness().stack_like_first(requests)
    assert indices == [0, 5]
    assert_same(value, ow.stack([prompt(2)] * 2))


def test_the_requests_of_one_caller_stay_in_order():
    requests = [prompt(2), prompt(3), prompt(2), prompt(2)]
    assert Likeness().stack_like_first(requests, "abba")[0] == [0, 3]


def test_optional_keys_may_be_missing_but_keep_one_dtype_and_shape():
    infos = [{}, {"mask": np.ones(2)}, {"mask": np.ones(3)}, {"mask": None}, {"mask": np.ones(2)}]
    indices, value = Likeness("info").stack_like_first([{"info": info} for info in infos])
    assert indices == [0, 1, 3, 4]
    assert_equal(list(value["info"]["mask"]), [None, np.ones(2), None, np.ones(2)])


def test_a_ragged_leaf_becomes_sequences():
    requests = [prompt(2), prompt(3, "i8"), prompt(0), {"temperature": 0.5}, prompt(1)]
    indices, value = Likeness(ragged="tokens").stack_like_first(requests)
    assert indices == [0, 2, 4] and list(value) == ["tokens", "temperature"]
    assert_same(value["tokens"], ow.Sequences(np.int32([0, 1, 0]), None, [2, 0, 1]))
    assert value["temperature"].tolist() == [0.5] * 3


@pytest.mark.parametrize("ragged", ["x", 0, ("x",)])
def test_a_ragged_part_may_be_a_container_or_a_list(ragged):
    requests = [Point({"ids": [7] * n, "mask": np.ones(n)}, n) for n in (1, 2)]
    _, value = Likeness(ragged=ragged).stack_like_first(requests)
    assert_equal(value.x.steps, {"ids": [7, 7, 7], "mask": [1, 1, 1]})
    assert value.x.seq_lens.tolist() == value.y.tolist() == [1, 2]


@pytest.mark.parametrize("first", [{"tokens": None}, {"tokens": 1.0}, {"token": np.ones(2)}])
def test_a_first_request_without_ragged_rows_is_an_error(first):
    with pytest.raises(ow.ShapeError, match="ragged="):
        Likeness(ragged="tokens").stack_like_first([first, prompt(2)])


def replies(columns, count):
    unstacker = wire.Unstacker(columns, count)
    for index in range(count):
        draft = unstacker.row(index)
        draft.write(message := private_buffer(draft.size))
        yield wire.decode(message)


@pytest.mark.parametrize("lengths", [[2, 1], [1, 1]])
def test_each_caller_gets_its_own_rows_of_sequences(lengths):
    tokens = np.arange(sum(lengths))
    columns = {"out": (ow.Sequences({"ids": tokens}, None, lengths),), "score": np.arange(2.0)}
    expected = [
        {"out": ({"ids": ids},), "score": np.float64(row)}
        for row, ids in enumerate(np.split(tokens, lengths[:1]))
    ]
    assert_same(list(replies(columns, 2)), expected)
    with pytest.raises(ow.ShapeError, match=r"\['out'\]\[0\] has 2 sequences, but 3 rows"):
        wire.Unstacker(columns, 3)


def test_sequences_with_a_state_are_split_into_sequences():
    whole = ow.Sequences(np.arange(3), np.ones((2, 4)), [2, 1])
    assert_same(list(replies(whole, 2)), whole.split(2))
