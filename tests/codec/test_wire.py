"""The wire format, with no Ray running."""

import pickle
import random
import struct
import threading
import tracemalloc
import weakref
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst
from samples import COMPILED, PICKLED, Holder, arrays_in, assert_same, step

import obswire as ow
from obswire._codec import native as codec

DATA = Path(__file__).parents[1] / "data"


def encode(value):
    return bytes(codec.encode(value))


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
    assert codec.pack(value).pickled == (name in PICKLED)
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


@settings(max_examples=300)
@given(values, st.booleans())
def test_random_values_come_back_exactly(value, in_object):
    value = Holder(inside=value) if in_object else value
    assert_same(round_trip(value), value)


def test_arrow_reads_the_same_data():
    image = np.arange(24, dtype="u1").reshape(2, 3, 4)
    value = {"obs": {"image": image, "mask": np.array([True, False])}, "r": 0.5, "id": ["a", b"b"]}
    table = pa.ipc.open_stream(encode(value)).read_all()
    assert table.schema.metadata == {b"obswire.format": b"2"}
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
    assert got["items"][1] is got and not codec.pack(loop).pickled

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
    got = round_trip(nested(codec.MAX_DEPTH, 7))
    for _ in range(codec.MAX_DEPTH):
        (got,) = got
    assert got == 7
    with pytest.raises(ow.TooLarge, match="more than 500 levels"):
        encode(nested(codec.MAX_DEPTH + 1, 7))
    with pytest.raises(ow.TooLarge, match="too deeply"):
        encode(Holder(deep=nested(100_000, 7)))


def test_the_limit_on_leaves():
    for count in (10_000, codec.MAX_LEAVES):
        value = ["a"] * count
        assert round_trip(value) == value
    with pytest.raises(ow.TooLarge, match="more than 1,000,000 leaves"):
        encode([None] * (codec.MAX_LEAVES + 1))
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
    packet = codec.pack(array)
    array.resize(1000, refcheck=False)
    with pytest.raises(RuntimeError, match="changed"):
        packet.write(codec.private_buffer(packet.size))


def test_a_message_holds_nothing_of_what_its_memory_held_before():
    for value in (COMPILED["odd leaf first"], PICKLED["arrays in an object"]):
        packet = codec.pack(value)
        dirty = codec.private_buffer(packet.size)
        dirty.fill(b"\xaa" * packet.size)
        packet.write(dirty)
        assert b"\xaa\xaa" not in bytes(dirty)


def test_caches_level_off_when_keys_keep_changing():
    def peak_over(numbers):
        tracemalloc.reset_peak()
        for number in numbers:
            codec.decode(codec.encode({f"key {number}": np.ones((1, number))}))
        return tracemalloc.get_traced_memory()[1]

    tracemalloc.start()
    try:
        assert peak_over(range(3000)) * 1.2 > peak_over(range(3000, 6000))
    finally:
        tracemalloc.stop()


def test_damage_gives_errors_and_never_a_view_outside_the_message():
    chance = random.Random(0)
    extremes = [0, 1, 63, 64, 2**31 - 1, 2**31, 2**32 - 1, 2**62, 2**63 - 1, 2**63, 2**64 - 1]
    shared = np.ones((3, 2))
    refused = tried = 0
    for value in [step(), [shared, shared], *COMPILED.values()]:
        whole = encode(value)
        signature_size, table_at, table_size = struct.unpack_from("<III", whole, 52)
        fields = [*range(52, 64 + signature_size), *range(table_at, table_at + table_size, 8)]
        for _ in range(1500):
            damaged = bytearray(whole)
            for at in chance.sample(fields, chance.randint(1, 2)):
                number = chance.choice([*extremes, chance.randrange(256)])
                width = chance.choice([1, 4, 8])
                damaged[at : at + width] = number.to_bytes(8, "little")[:width]
            message = codec.private_buffer(len(damaged))
            message.fill(damaged)
            start = np.frombuffer(message, "u1").ctypes.data
            tried += 1
            try:
                arrays = list(arrays_in(codec.decode(message)))
            except ValueError:
                refused += 1
                continue
            for array in arrays:
                assert start <= array.ctypes.data <= start + len(damaged) - array.nbytes
    assert refused > tried / 2


def test_every_damaged_length_of_a_leaf_is_noticed():
    for value in (step(), Holder(a=np.ones(100), b=np.ones(3))):
        whole = encode(value)
        (table_at,) = struct.unpack_from("<I", whole, 56)
        for at in range(table_at, table_at + 48, 8):
            for number in (-1, 10**6, 2**61, 2**63 - 1):
                damaged = bytearray(whole)
                struct.pack_into("<q", damaged, at, number)
                with pytest.raises(ValueError, match="damaged"):
                    ow.Batch.from_buffer(damaged).copy()


def test_a_message_cut_short_is_refused():
    whole = encode(step())
    for size in range(len(whole)):
        with pytest.raises(ValueError, match=r"damaged|not an obswire message"):
            ow.Batch.from_buffer(whole[:size]).copy()


def test_a_signature_cannot_ask_for_pointers():
    whole = encode(np.zeros(2, ">i8"))
    with pytest.raises(ValueError, match="dtype"):
        ow.Batch.from_buffer(whole.replace(b">i8", b"|O8", 1)).copy()


def test_a_later_format_is_refused_by_name():
    later = bytearray(encode(1))
    later[16] = 3
    with pytest.raises(ValueError, match=r"wire format 3.*Upgrade"):
        ow.Batch.from_buffer(later)


def stored_values():
    # Without long doubles, whose size depends on the platform.
    plain = dict(list(COMPILED.items())[:13])
    del plain["dtypes"], plain["numpy scalars"]
    plain["dtypes"] = [np.ones(2, "u1").astype(d) for d in ["?", "f2", "c8", "M8[ns]", ">i4", "U2"]]
    plain["repeats"] = [np.float32(1.5), plain["bare array"], plain["shapes"]]
    return plain, [np.arange(6.0).reshape(2, 3).T, {1, 2}]


def test_messages_saved_in_format_1_still_open():
    plain, pickled = stored_values()
    assert_same(ow.Batch.from_buffer((DATA / "plain-v1.arrows").read_bytes()).value, plain)
    value, table, sequences = ow.Batch.from_buffer((DATA / "pickled-v1.arrows").read_bytes()).value
    assert_same(value, pickled)
    assert table.to_pydict() == {"a": [1, None]}
    assert sequences.seq_lens.tolist() == [1, 2]


def test_a_tensor_saved_in_format_1_still_opens():
    torch = pytest.importorskip("torch")
    tensor = ow.Batch.from_buffer((DATA / "tensor-v1.arrows").read_bytes()).value
    assert torch.equal(tensor, torch.arange(3, dtype=torch.bfloat16))


def test_a_batch_cannot_be_made_or_pickled():
    with pytest.raises(TypeError, match="receive"):
        ow.Batch()
    with pytest.raises(TypeError, match=r"batch\.value"):
        pickle.dumps(ow.Batch.from_buffer(encode(1)))
