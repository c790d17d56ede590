from collections import OrderedDict, defaultdict, namedtuple
from dataclasses import dataclass
from types import MappingProxyType

import pytest

from obswire._tree.tree import Attribute, format_path, leaves, map_leaves

Pair = namedtuple("Pair", "left right")


@dataclass(frozen=True, slots=True)
class Point:
    x: int
    y: int


class Steps(list):
    pass


def double(leaf):
    return leaf * 2


def test_a_path_is_written_as_the_expression_that_reaches_the_leaf():
    assert format_path(("obs", 0, Attribute("x"), ("a", 1))) == "value['obs'][0].x[('a', 1)]"
    assert format_path((), "out") == "out"


def test_leaves_come_depth_first_with_their_paths():
    value = {"b": [1, (2,)], "empty": {}, "a": Point("text", None)}
    assert [(format_path(path), leaf) for path, leaf in leaves(value)] == [
        ("value['b'][0]", 1),
        ("value['b'][1][0]", 2),
        ("value['a'].x", "text"),
        ("value['a'].y", None),
    ]


@pytest.mark.parametrize(
    "make",
    [
        lambda a, b: [a, b],
        lambda a, b: (a, b),
        lambda a, b: {2: a, 1: b},
        lambda a, b: Steps([a, b]),
        lambda a, b: OrderedDict(z=a, y=b),
        lambda a, b: defaultdict(list, z=a, y=b),
        lambda a, b: MappingProxyType({"z": a, "y": b}),
        Pair,
        Point,
    ],
)
def test_mapping_keeps_the_type_and_order_of_a_container(make):
    assert repr(map_leaves(double, make(1, 2))) == repr(make(2, 4))
    assert type(map_leaves(double, make(1, 2))) is type(make(2, 4))


def test_a_subclass_with_another_constructor_is_made_without_it():
    class Named(dict):
        def __init__(self, name, **contents):
            super().__init__(contents)

    mapped = map_leaves(double, Named("name", a=1))
    assert (type(mapped), mapped) == (Named, {"a": 2})


def test_a_dataclass_keeps_derived_attributes_and_is_not_initialised_again():
    @dataclass
    class Scaled:
        raw: int

        def __post_init__(self):
            self.raw += 1
            self.derived = 10

    assert vars(map_leaves(double, Scaled(1))) == {"raw": 4, "derived": 20}


def test_the_class_of_a_dataclass_is_a_leaf():
    assert list(leaves(Point)) == [((), Point)]
