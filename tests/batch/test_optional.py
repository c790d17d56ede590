"""`optional=`: keys that only some steps have."""

from collections import OrderedDict, namedtuple

import numpy as np
import pytest
from numpy.testing import assert_equal

import obswire as ow

Step = namedtuple("Step", "obs info")
EPISODE = {"r": 9.0, "l": 9}


def steps(ending):
    infos = [{"lives": 3} | ({"episode": EPISODE} if row == ending else {}) for row in range(3)]
    return [{"obs": np.full(2, row), "info": info} for row, info in enumerate(infos)]


@pytest.mark.parametrize("ending", range(3))
@pytest.mark.parametrize("optional", ["info", ["other", "info"], ("info", "episode"), ()])
def test_a_missing_key_counts_as_none_and_the_others_stay_dense(ending, optional):
    columns = ow.stack(iter(steps(ending)), optional=optional)
    assert list(columns["info"]["episode"]) == [EPISODE if n == ending else None for n in range(3)]
    assert columns["info"]["episode"][ending] is not EPISODE
    assert columns["info"]["lives"].dtype == np.int64 and columns["obs"].shape == (3, 2)


def test_the_key_itself_may_be_missing():
    assert ow.stack([{}, {"info": {"a": 1}}], optional="info")["info"].tolist() == [None, {"a": 1}]


@pytest.mark.parametrize("optional", ["info", 1, -1])
@pytest.mark.parametrize("kind", [dict, OrderedDict])
def test_fields_go_by_name_or_position(optional, kind):
    info = ow.stack([Step(0, kind(a=1)), Step(1, kind(b=2))], optional=optional).info
    assert type(info) is kind
    assert_equal(dict(info), {"a": [1, None], "b": [None, 2]})


def test_elsewhere_it_is_an_error_that_names_the_option_and_loses_nothing():
    with pytest.raises(ow.ShapeError, match=r"item 1: .*\['episode'\].*optional='info'"):
        ow.stack(steps(1))
    items = [*steps(1), {"info": {}}]
    with pytest.raises(ow.ShapeError, match=r"item 3: .*optional=\['obs'\]") as caught:
        ow.stack(iter(items), optional="info")
    assert_equal(caught.value.consumed, items)


def test_out_needs_an_object_array_for_an_optional_key():
    out = {"obs": np.zeros((3, 2)), "info": {"lives": np.zeros(3)}}
    with pytest.raises(ow.ShapeError, match="give `out` an object array"):
        ow.stack(steps(1), out=out, optional="info")
    out["info"]["episode"] = np.empty(3, object)
    assert ow.stack(steps(1), out=out, optional="info") is out
    assert list(out["info"]["episode"]) == [None, EPISODE, None]


def test_a_bad_option_takes_no_item():
    items = iter(steps(0))
    with pytest.raises(TypeError, match="optional="):
        ow.stack(items, optional=[["info"]])
    assert len(list(items)) == 3
