"""The one dtype rule: no value changes, except a float that is rounded to a chosen dtype."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

import obswire as ow
from obswire._tree.dtypes import fits

pytestmark = pytest.mark.filterwarnings("error")

REALS = st.sampled_from(["?", "u1", "i1", "i4", "u8", "i8", "f2", "f4", "f8"]).map(np.dtype)


def store(items):
    replay = ow.ReplayBuffer(steps=8)
    for item in items:
        replay.append(item)
    return replay.sample(1)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    "pair",
    [
        (2**53 + 1, 0.5),
        (2**63 + 1, -1),
        (np.int64(2**63 - 1), np.float32(1)),
        (np.array([2**53 + 1]), np.array([1j])),
        (np.datetime64("3000", "s"), np.datetime64(1, "ns")),
        (np.timedelta64(1, "s"), 1),
        (np.array([b"a"]), np.array(["a"])),
        (1, "1"),
    ],
)
def test_stack_concat_and_replay_refuse_the_same_values(pair, order):
    items = pair[::order]
    for join in ow.stack, store, lambda items: ow.concat(map(np.atleast_1d, items)):
        with pytest.raises(ow.ShapeError):
            join(items)


@pytest.mark.parametrize("pair", [(2**53, 0.5), (True, 2), (np.uint8(1), np.int8(-1)), ("a", "bc")])
def test_stack_and_replay_promote_alike(pair):
    assert ow.stack(pair).tolist() == list(pair)
    assert ow.stack(pair).dtype == store(pair).dtype


def test_the_error_comes_at_the_item_that_would_change_an_earlier_one():
    items = iter([1, 2**53 + 1, 0.5, 2])
    with pytest.raises(ow.ShapeError, match=r"^item 2: .*float64 would change") as caught:
        ow.stack(items)
    assert [*caught.value.consumed, *items] == [1, 2**53 + 1, 0.5, 2]


def test_tensors_follow_the_rule_too():
    torch = pytest.importorskip("torch")
    assert ow.stack([torch.tensor(2**24 + 1), torch.tensor(0.5)]).tolist() == [2**24 + 1, 0.5]
    with pytest.raises(ow.ShapeError, match="would change"):
        ow.stack([torch.tensor(2**53 + 1), torch.tensor(0.5)])
    with pytest.raises(ow.ShapeError, match="cannot hold"):
        ow.stack([257], out=torch.zeros(1, dtype=torch.bfloat16))


def test_records_promote_field_by_field():
    narrow, wide = np.array([(1, 2)], "i4,i8"), np.array([(3, 0.5)], "i8,f8")
    assert ow.concat([narrow, wide]).tolist() == [(1, 2), (3, 0.5)]
    narrow["f1"] = 2**53 + 1
    with pytest.raises(ow.ShapeError, match="would change"):
        ow.concat([narrow, wide])


@pytest.mark.parametrize(
    ("item", "dtype"), [(2**53 + 1, "f8"), (2**24 + 1, "f4"), (1e300, "f4"), (2**63, "i8")]
)
def test_out_neither_rounds_an_integer_nor_overflows(item, dtype):
    with pytest.raises(ow.ShapeError, match="cannot hold"):
        ow.stack([item], out=np.zeros(1, dtype))


def test_a_list_is_not_rounded_on_its_way_into_out():
    with pytest.raises(ow.ShapeError, match="no one dtype holds"):
        ow.concat([[2**53 + 1, 0.5]], out=np.zeros(2))


@given(npst.arrays(REALS, 1), REALS)
def test_fits_agrees_with_exact_arithmetic(array, dtype):
    value = array.item()
    with np.errstate(all="ignore"):
        cast = array.astype(dtype).item()
    if array.dtype.kind == dtype.kind == "f":
        assert fits(array, dtype) == (math.isfinite(cast) == math.isfinite(value))
    else:
        assert fits(array, dtype) == (cast == value)
