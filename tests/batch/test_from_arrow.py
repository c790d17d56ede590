"""Tables come back as the values that they were made of, and other writers' tables are read."""

import datetime
import decimal
import json
import re
import uuid
from pathlib import Path

import ml_dtypes
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst
from samples import assert_same

import obswire as ow
from obswire._batch.tables import shortcuts
from obswire._batch.tables.reading import read_table
from obswire._tree.arrays import object_array as objects

DATA = Path(__file__).parents[1] / "data"


def decimals(*digits):
    return [None if each is None else decimal.Decimal(each) for each in digits]


TOO_EXACT = decimals("0.10000000000000000001") * 3


def through_parquet(table):
    pq.write_table(table, file := pa.BufferOutputStream())
    return pq.read_table(pa.BufferReader(file.getvalue()))


def assert_comes_back(value):
    table = ow.to_arrow(value)
    table.validate(full=True)
    assert_same(ow.from_arrow(table), value)
    assert_same(ow.from_arrow(stored := through_parquet(table)), value)
    for batch in table.to_batches() + stored.to_batches():
        assert_read_alike(batch, batch, batch[1:])


def assert_read_alike(*batches):
    """What was learnt from the first batch changes nothing in how the others are read."""
    shortcuts._recent = ()
    for batch in filter(len, batches):
        try:
            expected = read_table(batch, as_steps=True)
        except ow.ShapeError as error:
            with pytest.raises(ow.ShapeError, match=re.escape(str(error))):
                shortcuts.read_batch(batch)
        else:
            assert_same(shortcuts.read_batch(batch), expected)


DTYPES = st.one_of(
    npst.boolean_dtypes(),
    npst.integer_dtypes(),
    npst.unsigned_integer_dtypes(),
    npst.floating_dtypes(),
    npst.complex_number_dtypes(),
    npst.byte_string_dtypes(),
    npst.unicode_string_dtypes(),
    npst.timedelta64_dtypes(),
    npst.datetime64_dtypes(),
    npst.array_dtypes(npst.integer_dtypes(), max_size=2),
)
KEYS = st.sampled_from(["obs", "a.b", "value", "0", "é", 1, -2])


@st.composite
def arrays(draw, rows):
    dtype, shape = draw(DTYPES), (rows, *draw(st.lists(st.integers(0, 3), max_size=3)))
    elements = None
    if dtype.kind == "U":
        elements = st.text("ab\0é😀", max_size=dtype.itemsize // 4).map(lambda s: s.rstrip("\0"))
    elif dtype.kind == "M":  # Parquet turns seconds into milliseconds.
        elements = (st.integers(-(2**50), 2**50) | st.just("NaT")).map(
            lambda time: np.array(time, dtype)[()]
        )
    return draw(npst.arrays(dtype, shape, elements=elements))


def values(rows):
    def containers(parts):
        return st.dictionaries(KEYS, parts | st.none() | st.just({}), max_size=3).flatmap(
            lambda others: parts.map(lambda part: others | {"last": part})
        ) | st.tuples(parts, parts)

    return st.recursive(arrays(rows), containers, max_leaves=5)


@st.composite
def sequences(draw):
    lengths = draw(st.lists(st.integers(0, 2), max_size=5))
    state = draw(st.none() | values(len(lengths)))
    return ow.Sequences(draw(values(sum(lengths))), state, np.array(lengths, np.int64))


@pytest.mark.parametrize("runs", [100, pytest.param(2000, marks=pytest.mark.exhaustive)])
def test_a_value_comes_back_from_parquet_with_its_keys_dtypes_shapes_and_bytes(runs):
    @settings(max_examples=runs)
    @example(np.zeros((2, 1, 3), "M8[s]"))
    @given(st.integers(0, 4).flatmap(values) | sequences())
    def check(value):
        assert_comes_back(value)

    check()


def stored_value():
    """What tests/data/table-v1.parquet holds. It has each kind of note, and must never change."""
    steps = {
        "obs": (np.arange(12, dtype="u1").reshape(3, 2, 2), np.arange(3).astype(">f4")),
        "agents": {7: np.array([1.5, 2, 3], ml_dtypes.bfloat16), "info": {}},
        "phase": np.array([1j, 2, 3], "c8"),
        "words": np.array([["a", "bc"]] * 3, "U4"),
        "time": np.array([1, "NaT", 3], "M8[s]"),
        "next": objects([np.float32([1, 2]), None, np.float32([3])]),
        "run": objects([uuid.UUID(int=5)] * 3),
        "seen": np.ma.array([1, 0, 3], mask=[False, True, False]),
    }
    state = {"prompt": ["a", "b", "c", "d"], "h": [np.eye(4, 2, dtype="f2")]}
    return ow.Sequences(steps, state, [2, 0, 1, 0])


def test_a_stored_table_opens():
    found = ow.from_arrow(pq.read_table(DATA / "table-v1.parquet"))
    assert_same(found, stored_value())
    assert found.steps["seen"].tolist() == [1, None, 3]


@pytest.mark.parametrize(
    "column",
    [
        objects([1, None, 2**62 + 1]),
        objects([2**127, None, -1]),
        objects([np.float32(0.5), None, np.float32(1)]),
        objects([None, None, None]),
        objects(["a", "b\0", None]),
        objects([np.ones((2, 3), "u1"), None, np.ones((0, 3), "u1")]),
        objects([np.ones(2, "f4")] * 3),
        objects([None, {"r": 1.0, 3: (np.ones(2, "i2"), np.int8(1))}, None]),
        objects([uuid.UUID(int=1), None] * 3).reshape(3, 2),
        objects([{"r": 1.0}, None] * 3).reshape(3, 2),
    ],
    ids=lambda column: repr(column.flat[0]),
)
def test_an_object_array_comes_back_with_its_entries_dtypes(column):
    assert_comes_back({"x": column})


def test_numbers_are_read_only_views():
    value = {"obs": np.ones((4, 2, 3)), "inner": {"t": np.arange(4)}, "c": np.ones(4, complex)}
    found = ow.from_arrow(ow.to_arrow(value).slice(1, 2))
    for got, sent in (found["obs"], value["obs"]), (found["c"], value["c"]):
        assert np.shares_memory(got, sent) and not got.flags.writeable
    assert np.shares_memory(found["inner"]["t"], value["inner"]["t"])
    assert found["inner"]["t"].tolist() == [1, 2]


def test_several_tables_keep_what_the_schema_of_the_first_would_lose():
    parts = [ow.Sequences(np.int32([7] * n), {"r": [n / 2]}, [n]) for n in (1, 0, 2)]
    assert_same(ow.from_arrow(through_parquet(ow.to_arrow(p)) for p in parts), ow.concat(parts))
    with pytest.raises(ow.ShapeError, match="lives"):
        ow.from_arrow([ow.to_arrow({"t": [0], "info": info}) for info in ({}, {"lives": [3]})])
    with pytest.raises(TypeError, match=r"table\[0\] is .* Parquet files"):
        ow.from_arrow(["a.parquet"])


def test_decimals_that_were_written_as_such_come_back():
    assert_comes_back({"x": objects(decimals("0.1", "0.2"))})


def test_tables_of_sequences_join_and_filter():
    def made(lengths, name):
        names = [f"{name}{index}" for index in range(len(lengths))]
        return ow.Sequences(np.arange(sum(lengths)), {"name": names}, lengths)

    parts = [
        made([0, 0], "a"),
        made([2, 0], "b"),
        made([0, 1], "c"),
        made([1], "d"),
        made([1], "e"),
    ]
    table = pa.concat_tables(map(ow.to_arrow, parts))
    assert_same(ow.from_arrow(table), ow.concat(parts))
    assert_same(ow.from_arrow(ow.to_arrow(parts[1]).slice(0, 1)).seq_lens, np.array([1]))
    table = ow.to_arrow(made([2, 2], "f"))
    assert ow.from_arrow(table.slice(2)).state["name"].tolist() == ["f1"]
    for rows in [1, 2, 3], [0, 2, 1, 3], [0, 3]:
        with pytest.raises(ow.ShapeError, match=r"table\['sequence_step'\] does not count"):
            ow.from_arrow(table.take(rows))


def by_pandas(table):
    pytest.importorskip("pandas")
    return table.to_pandas()


def by_polars(table):
    return pytest.importorskip("polars").DataFrame(table)


def by_duckdb(table):
    return pytest.importorskip("duckdb").connect().from_arrow(table)


@pytest.mark.parametrize("library", [by_pandas, by_polars, by_duckdb])
def test_our_table_has_the_same_values_after_another_library(library):
    steps = {
        "image": np.arange(18, dtype="u1").reshape(3, 2, 3),
        "obs": {"x": np.float32([[np.nan, 1]] * 3), "n": np.int64([2**62 + 1, 0, 1])},
        "reward": np.float32([np.nan, 1, 2]),
        "done": np.array([False, True, True]),
    }
    state = {"prompt": ["a", "bb", "c"], "h": np.eye(3, 2, dtype="f4")}
    found = ow.from_arrow(library(ow.to_arrow(ow.Sequences(steps, state, [2, 0, 1]))))
    assert found.steps["image"].shape in [(3, 2, 3), (3, 6)]
    found.steps["image"] = found.steps["image"].reshape(3, 2, 3)
    assert_same(found.steps, steps)
    assert_same(found.state["h"], state["h"])
    assert (found.seq_lens.tolist(), list(found.state["prompt"])) == ([2, 0, 1], state["prompt"])


ROWS = [[0.0, 1.0], [2.0, 3.0], [4.0, 5.0]]
GRID = np.float32(ROWS)
F32, TEXTS = pa.float32(), objects(["a", "b", "a"])
TENSORS = np.arange(18).reshape(3, 2, 3).transpose(0, 2, 1)


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        *((pa.array(ROWS, kind(F32)), GRID) for kind in (pa.list_, pa.large_list, pa.list_view)),
        (pa.array(ROWS, pa.list_(F32, 2)), GRID),
        (pa.array([ROWS] * 3, pa.list_(pa.list_(F32, 2))), np.stack([GRID] * 3)),
        (pa.array([[1], [2, 3], []]), objects([np.array(x, "i8") for x in ([1], [2, 3], [])])),
        (pa.array([[1], None, [2]]), objects([np.int64([1]), None, np.int64([2])])),
        (pa.array([[1, None]] * 3), np.array([[1, None]] * 3)),
        (pa.array([[{"x": 1}]] * 3), {"x": np.ones((3, 1), "i8")}),
        (pa.array([["a", "bc"]] * 3), np.array([["a", "bc"]] * 3)),
        (pa.array([{"x": 1}, None, {"x": None}]), objects([{"x": 1}, None, {"x": None}])),
        (pa.array([2**62 + 1, None, 0]), objects([2**62 + 1, None, 0])),
        (pa.array([1, None, 0], F32), objects([np.float32(1), None, np.float32(0)])),
        (pa.array([True, False, True]), np.array([True, False, True])),
        (pa.array(["a", "b", "a"]).dictionary_encode(), TEXTS),
        (pa.array([5, 5, 6]).dictionary_encode(), np.int64([5, 5, 6])),
        (pa.RunEndEncodedArray.from_arrays([2, 3], [5, 6]), np.int64([5, 5, 6])),
        (pa.array(["a", None, "a"], pa.string_view()), objects(["a", None, "a"])),
        (
            pa.array([{"x": ["a"]}, None, None], pa.struct({"x": pa.list_(pa.string_view())})),
            objects([{"x": np.array(["a"])}, None, None]),
        ),
        (pa.array([0, 1, 2], pa.timestamp("us", "UTC")), np.array([0, 1, 2], "M8[us]")),
        (pa.array([datetime.time(1)] * 3), objects([datetime.time(1)] * 3)),
        (pa.array(decimals("0.1", "0.3", "1")), np.array([0.1, 0.3, 1])),
        (pa.array(decimals("1", "2", None), pa.decimal128(38)), objects([1, 2, None])),
        (pa.array(TOO_EXACT), objects(TOO_EXACT)),
        (pa.array(decimals("1", "2", 2**70)), objects(decimals("1", "2", 2**70))),
        (pa.array([0, 1, 2], pa.int8()).view(pa.bool8()), np.array([False, True, True])),
        (pa.FixedShapeTensorArray.from_numpy_ndarray(TENSORS), TENSORS),
        (pa.nulls(3), None),
    ],
    ids=lambda part: str(getattr(part, "type", "")),
)
def test_any_column_is_read_whole_sliced_or_in_chunks(column, expected):
    longer = pa.concat_arrays([column] * 4)
    for form in column, longer[9:], pa.chunked_array([column[:1], column[:0], column[1:]]):
        assert_same(ow.from_arrow(pa.table({"a.b": form})), {"a.b": expected})
    (empty,) = ow.from_arrow(pa.table({"x": pa.chunked_array([], column.type)})).values()
    assert empty is None or len(empty["x"] if isinstance(empty, dict) else empty) == 0
    batch = pa.record_batch({"a": longer})
    assert_read_alike(batch[:1], batch, batch[9:], batch[4:5])


def floats(values, **note):
    field = pa.field("x", F32, metadata={"obswire": json.dumps({"version": 1} | note)})
    return pa.record_batch([pa.array(values, F32)], pa.schema([field]))


@pytest.mark.parametrize(
    "columns",
    [
        ([1, 2], [1, None], [3]),
        ([[1, 2], [3, 4]], [[1], [2, 3, 4]], [[1, 2, 3]], [[1, 2], None], [[1, None]], [[], []]),
        ([[[1, 2, 3], [4, 5, 6]]], [[[1, 2], [3, 4], [5, 6]]], [[[1, 2], [3, 4, 5, 6]]]),
        ([{"a": [True]}], [{"a": [False]}, None], [{"a": [False]}, {"a": [True, True]}]),
    ],
)
def test_a_batch_that_is_unlike_the_first_of_its_schema_is_read_as_it_is(columns):
    kind = pa.array(columns[0]).type
    assert_read_alike(*(pa.record_batch({"x": pa.array(each, kind)}) for each in columns))


def test_notes_and_shapes_of_tensors_hold_for_each_batch():
    assert_read_alike(floats([0.1], dtype="<f2"), floats([0.5], dtype="<f2"))
    assert_read_alike(floats([1]), floats([1], masked=True), floats([1], shape=[1]))
    values = ({"a": {"x": np.zeros(shape)}} for shape in [(1, 2, 3), (1, 3, 2)])
    assert_read_alike(*(ow.to_arrow(value).to_batches()[0] for value in values))


def test_a_later_batch_with_too_short_a_buffer_is_refused():
    batch, size = pa.record_batch({"x": np.arange(77)}), np.int64(77 * 8).tobytes()
    data = batch.serialize().to_pybytes()
    head, _, rest = data.rpartition(size)
    damaged = pa.ipc.read_record_batch(head + np.int64(8).tobytes() + rest, batch.schema)
    assert_read_alike(batch)
    with pytest.raises(ow.ShapeError, match=r"table\['x'\]"):
        shortcuts.read_batch(damaged)


def test_a_pandas_frame_keeps_nan_and_a_named_index_and_may_have_images():
    pandas = pytest.importorskip("pandas")
    images = np.arange(12, dtype="u1").reshape(3, 2, 2)
    frame = pandas.DataFrame({"t": [0, 1, 2], "r": [np.nan, 1, 2], "image": list(images)})
    frame["n"], frame["task"] = pandas.array([1, None, 3], "Int64"), ["a", None, "b"]
    expected = {"t": np.int64([0, 1, 2]), "r": frame["r"].to_numpy(), "image": images}
    expected |= {"n": objects([1, None, 3]), "task": objects(["a", None, "b"])}
    assert_same(ow.from_arrow(frame.set_axis([9, 4, 7])), expected)
    assert_same(ow.from_arrow(frame.set_index("t"))["t"], expected["t"])
    written = pa.Table.from_pandas(frame[["t"]].set_axis([9, 4, 7]))
    assert_same(ow.from_arrow(written), {"t": expected["t"]})


def test_a_note_that_no_longer_fits_changes_no_value():
    table = ow.to_arrow((np.ones(2, ml_dtypes.bfloat16), np.array(["a", "b"])))
    changed = pa.table([pa.array([1.001, 2], F32), pa.array(["long", "b"])], schema=table.schema)
    assert_same(ow.from_arrow(changed), (np.float32([1.001, 2]), np.array(["long", "b"])))
    assert list(ow.from_arrow(table.select(["1"]))) == ["1"]


def noted(note):
    return pa.table(
        [[1]], schema=pa.schema([pa.field("x", pa.int64(), metadata={"obswire": note})])
    )


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (noted('{"version": 2}'), r"table\['x'\] .* version 2.* upgrade obswire"),
        (noted("{"), r"table\['x'\] cannot be read"),
        (noted('{"version": 1, "dtype": "nonsense"}'), r"table\['x'\] cannot be read"),
        (pa.table([[1], [2]], names=["x", "x"]), "2 columns that are named 'x'"),
        (
            pa.table({"sequence_id": [0], "sequence_step": [0], "sequence_state": [[1, 2]]}),
            r"table\['sequence_state'\] cannot be read: it needs one entry",
        ),
    ],
)
def test_what_cannot_be_read_is_named(table, message):
    with pytest.raises(ow.ShapeError, match=message):
        ow.from_arrow(table)


def test_only_tables_are_taken():
    with pytest.raises(TypeError, match="table is a dict"):
        ow.from_arrow({"x": [1]})
