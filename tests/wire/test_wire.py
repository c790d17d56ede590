"""The wire format, with no Ray running."""

import pickle
import threading
import tracemalloc
import weakref

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst
from samples import COMPILED, PICKLED, Holder, arrays_in, assert_same

import obswire as ow
from obswire._memory.native import private_buffer
from obswire._tree.native import MAX_DEPTH, MAX_LEAVES
from obswire._wire import native as wire


def encode(value):
    return bytes(wire.encode(value))


def round_trip(value):
    """`value` as received, after checking that Arrow accepts the message too."""
    batch = ow.Batch.from_buffer(encode(value))
    table = pa.ipc.open_stream(batch.buffer).read_all()
    table.validate(full=True)
    assert table.num_rows == 1
    return batch.value


@pytest.mark.parametrize("name", COMPILED | PICKLED)
def test_a_value_comes_back_exactly(name):
    value = (COMPILED | PICKLED)[name]
    assert wire.pack(value).pickled == (name in PICKLED)
    got = round_trip(value)
    assert_same(got, value)
    for array in arrays_in(got):
        assert not array.size or (array.ctypes.data % 64 == 0 and not array.flags.writeable)


@st.composite
def strided_arrays(draw):
    dtypes = st.one_of(
        npst.scalar_dtypes(), npst.byte_string_dtypes(), npst.unicode_string_dtypes()
    )
    dtype = draw(dtypes | npst.array_dtypes(dtypes, allow_subarrays=True, max_size=2))
    shape = draw(npst.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=4))
    array = draw(npst.arrays(dtype, shape))
    array = array.transpose(draw(st.permutations(range(array.ndim))))
    array = array[(*(draw(st.slices(side)) for side in array.shape), ...)]
    return np.broadcast_to(array, (2, *array.shape)) if draw(st.booleans()) else array


keys = st.text(max_size=4) | st.integers() | st.tuples(st.text(max_size=2), st.booleans())
atoms = st.one_of(
    strided_arrays(),
    npst.scalar_dtypes().flatmap(npst.from_dtype),
    st.none() | st.booleans() | st.integers() | st.floats() | st.complex_numbers(),
    st.text() | st.binary(),
    st.lists(st.floats(), min_size=8, max_size=12),
)
values = st.recursive(
    atoms,
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(keys, inner),
    max_leaves=8,
)


@pytest.mark.parametrize("examples", [40, pytest.param(400, marks=pytest.mark.exhaustive)])
def test_random_values_come_back_exactly(examples):
    settings(max_examples=examples)(given(values, st.booleans())(check_round_trip))()


def check_round_trip(value, in_object):
    value = Holder(inside=value) if in_object else value
    assert_same(round_trip(value), value)


def test_arrow_reads_the_same_data():
    image = np.arange(24, dtype="u1").reshape(2, 3, 4)
    value = {"obs": {"image": image, "mask": np.array([True, False])}, "r": 0.5, "id": ["a", b"b"]}
    table = pa.ipc.open_stream(encode(value)).read_all()
    assert table.schema.metadata == {b"obswire.format": b"3"}
    assert table.column_names == ["obs.image", "obs.mask", "r", "id.0", "id.1"]
    assert table["obs.image"].type == pa.large_list(pa.fixed_shape_tensor(pa.uint8(), [3, 4]))
    assert_same(table["obs.image"].chunk(0).values.to_numpy_ndarray(), image)
    assert table.drop_columns("obs.image").to_pylist() == [
        {"obs.mask": [True, False], "r": 0.5, "id.0": "a", "id.1": b"b"}
    ]


def test_one_key_is_never_cast_to_an_earlier_type():
    for item in (1, 1.0, np.array(1.0), np.ones(3), np.ones((4, 4)), np.ones((2, 4)), True, 1):
        assert_same(round_trip({"x": item}), {"x": item})


def test_what_occurs_twice_is_stored_once():
    image, text, pair = np.ones(100_000, "u1"), "x" * 100_000, (1, [2])
    value = [image, 0.0, False, image, text, {"again": text}, pair, pair]
    for extra in ([], [range(3)]):
        assert len(encode(value + extra)) < 205_000
        got = round_trip(value + extra)
        assert got[0] is got[3] and got[4] is got[5]["again"] and got[6] is got[7]


def test_cycles_work_as_in_pickle():
    loop = {"items": [np.arange(3)]}
    loop["items"].append(loop)
    got = round_trip(loop)
    assert got["items"][1] is got and not wire.pack(loop).pickled

    through_tuple = ([],)
    through_tuple[0].append(through_tuple)
    got = round_trip(through_tuple)
    assert got[0][0] is got

    doubling = [1]
    for _ in range(100):
        doubling = (doubling, doubling)
    assert len(encode(doubling)) < 5000


def nested(depth, leaf):
    for _ in range(depth):
        leaf = [leaf]
    return leaf


def test_the_limit_on_depth():
    got = round_trip(nested(MAX_DEPTH, 7))
    for _ in range(MAX_DEPTH):
        (got,) = got
    assert got == 7
    with pytest.raises(ow.TooLarge, match="more than 500 levels"):
        encode(nested(MAX_DEPTH + 1, 7))
    with pytest.raises(ow.TooLarge, match="too deeply"):
        encode(Holder(deep=nested(100_000, 7)))


def test_the_limit_on_leaves():
    for count in (10_000, MAX_LEAVES):
        value = ["a"] * count
        assert round_trip(value) == value
    with pytest.raises(ow.TooLarge, match="more than 1,000,000 leaves"):
        encode([None] * (MAX_LEAVES + 1))
    assert len(round_trip([0.5] * 2_000_000)) == 2_000_000  # a list of numbers is one leaf


def test_a_broadcast_array_cannot_overflow_the_size():
    huge = np.broadcast_to(np.uint8(0), (2**62,))
    with pytest.raises(ow.TooLarge):
        encode([huge[:], huge[:], huge[:], huge[:]])


@pytest.mark.parametrize(
    ("value", "path"),
    [
        ({"info": [1, {"lock": threading.Lock()}]}, r"value\['info'\]\[1\]\['lock'\]"),
        (Holder(env=Holder(steps=(n for n in "ab"))), r"value\.env\.steps is of type generator"),
        (np.array([None, threading.Lock()]), r"value\[1\]"),
    ],
)
def test_what_cannot_be_pickled_is_named(value, path):
    with pytest.raises(TypeError, match=path):
        encode(value)


def test_sequences_that_were_changed_after_being_built_are_refused():
    sequences = ow.Sequences({"obs": np.ones(3)}, np.ones((1, 2)), [3])
    sequences.steps["obs"] = np.ones(4)
    with pytest.raises(ow.ShapeError, match="obs"):
        encode(sequences)


def test_the_way_to_the_culprit_does_not_follow_a_cycle():
    value = {"child": {}, "lock": threading.Lock()}
    value["child"]["parent"] = value
    with pytest.raises(TypeError, match=r"^value\['lock'\]"):
        encode(value)


@pytest.mark.parametrize("wrap", [list, lambda arrays: Holder(arrays=arrays)])
def test_packing_keeps_no_reference(wrap):
    array = np.ones(3)
    watcher = weakref.ref(array)
    encode(wrap([array]))
    del array
    assert watcher() is None


def test_an_array_that_is_resized_before_it_is_copied_is_refused():
    array = np.ones(10)
    packet = wire.pack(array)
    array.resize(1000, refcheck=False)
    with pytest.raises(RuntimeError, match="changed"):
        packet.write(private_buffer(packet.size))


def test_a_message_holds_nothing_of_what_its_memory_held_before():
    for value in (COMPILED["odd leaf first"], PICKLED["arrays in an object"]):
        packet = wire.pack(value)
        dirty = private_buffer(packet.size)
        dirty.fill(b"\xaa" * packet.size)
        packet.write(dirty)
        assert b"\xaa\xaa" not in bytes(dirty)


def test_caches_level_off_when_keys_keep_changing():
    def peak_over(numbers):
        tracemalloc.reset_peak()
        for number in numbers:
            wire.decode(wire.encode({f"key {number}": np.ones((1, number))}))
        return tracemalloc.get_traced_memory()[1]

    tracemalloc.start()
    try:
        assert peak_over(range(3000)) * 1.2 > peak_over(range(3000, 6000))
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("count", [1000, 32_000, 33_000])
@pytest.mark.parametrize(
    "make",
    [
        lambda count: [f"token {number}" for number in range(count)],
        lambda count: ["the same rather long string, again and again"] * count,
        lambda count: {number.to_bytes(2): str(number) for number in range(count)},
    ],
)
def test_short_texts_cost_about_what_they_do_in_a_pickle(make, count):
    value = make(count)
    assert not wire.pack(value).pickled
    assert len(encode(value)) <= 4 * len(pickle.dumps(value))
    assert round_trip(value) == value


def test_many_scalars_cost_about_what_they_do_in_a_pickle():
    value = tuple(map(float, range(32_000)))
    assert len(encode(value)) <= 4 * len(pickle.dumps(value))
    assert round_trip(value) == value


class Counted:
    times_pickled = 0

    def __reduce__(self):
        Counted.times_pickled += 1
        return Counted, ()


@pytest.mark.parametrize("wrap", [lambda steps: steps, lambda steps: Holder(steps=steps)])
def test_the_search_for_the_culprit_pickles_a_shared_part_only_a_few_times(wrap):
    shared = {"config": Counted()}
    steps = [{"t": number, "shared": shared} for number in range(2000)]
    Counted.times_pickled = 0
    with pytest.raises(TypeError, match=r"\[2000\] is of type lock"):
        encode(wrap([*steps, threading.Lock()]))
    assert Counted.times_pickled <= 3


class Image(np.ndarray):
    pass


def test_an_array_of_a_subclass_is_a_view_of_that_class():
    records = np.rec.fromrecords([(1, 2.0), (3, 4.0)], names="a,b")
    masked = np.ma.array([1.0, 2.0], mask=[False, True], fill_value=7)
    sent = [records, np.ones((2, 3)).T.view(Image), masked]
    message = wire.encode(sent)
    views = wire.decode(message)
    for got, array in zip(views, sent, strict=True):
        assert_same(got, array)
        assert np.shares_memory(got, np.frombuffer(message, "u1"))
    assert views[0].b.tolist() == [2.0, 4.0]
    assert views[2].tolist() == [1.0, None] and views[2].fill_value == 7


def test_a_batch_cannot_be_made_or_pickled():
    with pytest.raises(TypeError, match="receive"):
        ow.Batch()
    with pytest.raises(TypeError, match=r"batch\.value"):
        pickle.dumps(ow.Batch.from_buffer(encode(1)))
