"""`TreeSpec`, and the registries that it and everything else ask."""

import collections
import uuid

import numpy as np
import pyarrow as pa
import pytest
from samples import FrozenSlotted, Point, Record, assert_same

import obswire as ow
from obswire._tree.leaf_kinds import LEAF_KINDS
from obswire._tree.native import spec_of
from obswire._wire.native import encode, pack

CONTAINERS = [
    lambda a, b: {"a": a, 7: b},
    lambda a, b: collections.OrderedDict(z=a, y=b),
    lambda a, b: [a, b],
    lambda a, b: (a, b),
    Point,
    Record,
    FrozenSlotted,
]


@pytest.mark.parametrize("inner", CONTAINERS)
@pytest.mark.parametrize("outer", CONTAINERS)
def test_unflatten_undoes_flatten(outer, inner):
    value = outer(inner(np.ones((2, 3), "f4"), None), 0.5)
    spec = spec_of(value)
    assert_same(spec.flatten(value), [np.ones((2, 3), "f4"), None, 0.5])
    assert_same(spec.unflatten("abc"), outer(inner("a", "b"), "c"))
    described = [(leaf.dtype, leaf.shape) for _, leaf in spec.leaves()]
    assert described == [("f4", (2, 3)), (None, ()), ("f8", ())]


def test_keys_match_in_any_order_and_other_nesting_does_not():
    spec = spec_of({"a": 1, "b": (2, 3)})
    assert [path for path, _ in spec.leaves()] == [("a",), ("b", 0), ("b", 1)]
    assert spec.flatten(collections.OrderedDict(b=[5, {}], a=4)) == [4, 5, {}]
    for other in ({"a": 1}, {"a": 1, "c": (2, 3)}, {"a": 1, "b": (2,)}, {"a": 1, "b": 2}, None):
        assert spec.flatten(other) is None


def test_repeats_cannot_make_a_spec_without_end():
    doubling = [1]
    for _ in range(60):
        doubling = (doubling, doubling)
    with pytest.raises(ow.TooLarge, match="leaves"):
        spec_of(doubling)


@pytest.mark.parametrize("kind", LEAF_KINDS, ids=lambda kind: kind.cls.__name__)
def test_a_registered_leaf_works_everywhere(kind):
    leaves = [kind.from_bytes(bytes([n]) * kind.dtype.itemsize) for n in (1, 200)]
    steps = [{"id": leaf, "reward": 1.0} for leaf in leaves]
    assert not pack(steps[0]).pickled
    batches = [ow.Batch.from_buffer(encode(step)) for step in steps]
    assert [batch.value for batch in batches] == steps
    assert pa.ipc.open_stream(batches[0].buffer).schema.field("id").type == kind.arrow_type
    stacked = ow.stack(batches)
    assert stacked["id"].tolist() == leaves
    table = ow.Batch.from_buffer(encode(stacked)).to_arrow()
    assert table["id"].type == kind.arrow_type and table["id"].to_pylist() == leaves
    replay = ow.ReplayBuffer(steps=2)
    replay.extend(stacked)
    assert set(replay.sample(64)["id"]) == set(leaves)


def test_a_uuid_is_as_its_constructor_makes_it():
    sent = uuid.UUID("12345678-1234-4678-9234-567812345678")
    got = ow.Batch.from_buffer(encode(sent)).value
    assert (got, hash(got), got.version, got.is_safe) == (sent, hash(sent), 4, sent.is_safe)
