import gc
import weakref
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis.extra import numpy as npst
from numpy.testing import assert_array_equal
from support import HAS_NUMPY_2, eventually

import obswire as ow


def rollout(fill=0):
    return {
        "obs": np.arange(24, dtype=np.uint8).reshape(4, 2, 3) + fill,
        "reward": np.arange(4, dtype=np.float32) + fill,
        "done": np.arange(4) == 3,
    }


def rows(value):
    table = ow.to_arrow(value)
    table.validate(full=True)
    return table.to_pylist()


def test_keys_name_the_columns_and_no_numbers_are_copied():
    value = rollout()
    table = ow.to_arrow(value)
    assert table.schema == pa.schema(
        {
            "obs": pa.fixed_shape_tensor(pa.uint8(), [2, 3]),
            "reward": pa.float32(),
            "done": pa.bool_(),
        }
    )
    assert_array_equal(table["obs"].chunk(0).to_numpy_ndarray(), value["obs"], strict=True)
    for key in "obs", "reward":
        assert table[key].chunk(0).buffers()[-1].address == value[key].ctypes.data


def test_a_column_keeps_its_array_alive():
    array = np.ones((2, 3))
    alive, column = weakref.ref(array), ow.to_arrow(array)["value"]
    del array
    assert alive() is not None
    del column
    assert alive() is None


@given(npst.arrays(npst.scalar_dtypes() | npst.array_dtypes(), npst.array_shapes(min_side=0)))
def test_any_array_gives_a_valid_column_of_its_bytes(array):
    array = array.T[::-1]
    table = ow.to_arrow({"x": array})
    table.validate(full=True)
    assert len(table) == len(array)
    if array.dtype == bool:
        assert np.ravel(table["x"].to_pylist()).tolist() == array.ravel().tolist()
    elif array.size:
        found = np.frombuffer(table["x"].chunk(0).buffers()[-1], array.dtype.newbyteorder("="))
        assert found.astype(array.dtype).tobytes() == array.tobytes()


@dataclass
class Sensors:
    speed: np.ndarray


Pair = namedtuple("Pair", "left right")
ONE = np.ones(1, int)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (np.arange(2), [{"value": 0}, {"value": 1}]),
        ({"obs": {"x": ONE}, 7: (ONE,)}, [{"obs": {"x": 1}, "7": {"0": 1}}]),
        (Pair(ONE, Sensors(ONE)), [{"left": 1, "right": {"speed": 1}}]),
        ({"x": ONE, "none": None, "info": {}}, [{"x": 1, "none": None}]),
        ({"x": [1.0, 2.0], "id": np.array(["a", "b"])}, [{"x": 1, "id": "a"}, {"x": 2, "id": "b"}]),
        ({"info": [{"lives": 3}, {}]}, [{"info": {"lives": 3}}, {"info": {"lives": None}}]),
        ({"x": np.array([None, {"obs": ONE}])}, [{"x": None}, {"x": {"obs": [1]}}]),
        ({"agents": ({"x": ONE}, {"x": ONE})}, [{"agents": {"0": {"x": 1}, "1": {"x": 1}}}]),
        ({"time": np.array(["NaT"], "M8[s]")}, [{"time": None}]),
        ({"\ud800": ONE}, [{r"\ud800": 1}]),
        ({}, []),
    ],
)
def test_a_batch_gives_a_row_per_step(value, expected):
    assert rows(value) == expected


def test_a_value_with_a_scalar_is_one_step():
    step = {"obs": np.arange(3), "reward": 0.5, "done": True, "task": "lift", "path": [1, 2]}
    assert rows(step) == [step | {"obs": [0, 1, 2]}]
    assert rows([np.arange(2), 0.5, np.arange(3)]) == [{"0": [0, 1], "1": 0.5, "2": [0, 1, 2]}]


def test_tensors_are_columns_too():
    torch = pytest.importorskip("torch")
    value = {"x": torch.ones(1, 2), "y": torch.ones(1, dtype=torch.bfloat16)}
    assert rows(value) == [{"x": [1, 1], "y": 1}]


def recurrent():
    steps = {"tok": np.arange(3), "done": np.arange(3) != 1, "mask": np.eye(3, 2, dtype=bool)}
    return ow.Sequences(steps, {"reward": np.array([0.5, 1.5]), "h": [np.eye(2)]}, [1, 2])


def test_sequences_keep_their_boundaries_and_state():
    value = recurrent()
    table = ow.to_arrow(value)
    table.validate(full=True)
    assert table.column_names[3:6] == ["sequence_id", "sequence_step", "sequence_state"]
    assert table["sequence_id"].to_pylist() == [0, 1, 1]
    assert table["sequence_step"].to_pylist() == [0, 0, 1]
    first, second = {"reward": 0.5, "h": {"0": [1, 0]}}, {"reward": 1.5, "h": {"0": [0, 1]}}
    assert table["sequence_state"].to_pylist() == [[first], [second], []]
    assert rows({"inner": value, "t": np.arange(3)})[1] == {"inner": rows(value)[1], "t": 1}
    (single,) = rows({"inner": value, "version": 7})
    assert single["inner"]["sequence_state"] == [[first], [second], []]
    assert rows(ow.Sequences([5], None, [1])) == [
        {"value": 5, "sequence_id": 0, "sequence_step": 0, "sequence_empties": []}
    ]
    assert rows(ow.Sequences(np.ones(0), np.ones((0, 2)), [])) == []


def through_parquet(table):
    import pyarrow.parquet as pq

    pq.write_table(table, file := pa.BufferOutputStream())
    found = pq.read_table(pa.BufferReader(file.getvalue()))
    assert found["mask"].type == table["mask"].type
    return found.to_pydict()


def through_pandas(table):
    pytest.importorskip("pandas")
    frame = table.to_pandas()
    assert (~frame.done).tolist() == [False, True, False]
    return frame.to_dict("list")


def through_polars(table):
    polars = pytest.importorskip("polars")
    frame = polars.DataFrame(table)
    assert frame.filter(~polars.col("done"))["tok"].to_list() == [1]
    return frame.to_dict(as_series=False)


def through_duckdb(table):
    relation = pytest.importorskip("duckdb").connect().from_arrow(table)
    return dict(
        zip(relation.columns, map(list, zip(*relation.fetchall(), strict=True)), strict=True)
    )


@pytest.mark.parametrize("read", [through_parquet, through_pandas, through_polars, through_duckdb])
def test_other_libraries_read_bools_boundaries_and_state(read):
    found = read(ow.to_arrow(recurrent()))
    assert list(map(repr, found["done"])) == ["True", "False", "True"]
    assert_array_equal(np.array(found["mask"]), np.eye(3, 2, dtype=bool), strict=True)
    assert (found["sequence_id"], found["sequence_step"]) == ([0, 1, 1], [0, 0, 1])
    states = [state for entries in found["sequence_state"] for state in entries]
    assert [(s["reward"], list(s["h"]["0"])) for s in states] == [(0.5, [1, 0]), (1.5, [0, 1])]


def test_arrow_data_passes_through():
    table = pa.table({"x": [1, 2]})
    assert ow.to_arrow(table) is table
    from_batch = ow.to_arrow(table.to_batches()[0])
    assert from_batch == table
    assert from_batch["x"].chunk(0).buffers()[1].address == table["x"].chunk(0).buffers()[1].address


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (
            {"obs": np.ones(32), "state": [np.ones(4)]},
            r"value\['state'\]\[0\] has 4 rows, but value\['obs'\] has 32",
        ),
        ({"info": {"env": object()}}, r"value\['info'\]\['env'\] is an object, which Arrow cannot"),
        ({"x": [1, "a"]}, r"value\['x'\] is a list of length 2, which Arrow cannot"),
        ({"x": [2**70, 0.5]}, r"value\['x'\] is a list of length 2, which Arrow cannot"),
        *(
            (
                ow.stack([{"tok": [1] * n, "r": 1.0}, {"tok": [], "r": 2.0}], ragged="tok"),
                r"value\['r'\] has a row for each of the sequences in value\['tok'\]",
            )
            for n in (1, 2, 3)
        ),
        ({1: ONE, "1": ONE}, "2 keys that read '1'"),
        (ow.Sequences({"sequence_state": ONE}, None, [1]), r"steps has the keys \['sequence_state"),
        ({"sequence_id": ONE, "sequence_step": ONE}, "value has the keys .* rename them"),
    ],
)
def test_what_makes_no_table_is_named(value, message):
    with pytest.raises(ow.ShapeError, match=message):
        ow.to_arrow(value)


def test_a_step_with_no_axis_to_spare_is_named():
    most = 64 if HAS_NUMPY_2 else 32
    with pytest.raises(ow.ShapeError, match=r"value\['x'\] is .*number of dimensions"):
        ow.to_arrow({"x": np.ones([1] * most), "reward": 1.0})


def with_pyarrow(batch):
    column = pa.table(batch)["reward"]
    return column.to_pylist


def with_polars(batch):
    frame = pytest.importorskip("polars").DataFrame(batch)
    assert frame.columns == ["obs", "reward", "done"]
    return lambda: frame["reward"].to_list()


def with_duckdb(batch):
    relation = pytest.importorskip("duckdb").connect().from_arrow(batch.to_arrow())
    assert relation.filter("done").select("obs[1]").fetchall() == [(18,)]
    return lambda: [reward for (reward,) in relation.select("reward").fetchall()]


def with_a_stream(batch):
    reader = pa.RecordBatchReader.from_stream(batch)
    return lambda: reader.read_all()["reward"].to_pylist()


@pytest.mark.parametrize("read", [with_pyarrow, with_polars, with_duckdb, with_a_stream])
def test_the_lease_lasts_as_long_as_a_readers_object(channel, read):
    channel.send(rollout())
    batch = channel.receive()
    rewards = read(batch)
    assert not batch.release()
    for fill in range(1, 20):
        channel.send(rollout(fill))
        channel.receive().release()
    assert channel.stats().held_bytes > 0
    assert rewards() == [0, 1, 2, 3]
    del rewards
    gc.collect()
    eventually(lambda: channel.stats().held_bytes == 0)


def test_duckdb_queries_a_batch_by_its_name(channel):
    duckdb = pytest.importorskip("duckdb")
    channel.send(rollout())
    with channel.receive() as batch, duckdb.connect() as database:
        assert database.sql("SELECT sum(reward) FROM batch WHERE NOT done").fetchall() == [(3,)]
        assert batch.zero_copy


def test_arrow_data_crosses_the_channel_as_views(channel):
    columns = {"reward": np.arange(4096.0), "task": ["lift"] * 4096}
    for sent in pa.table(columns), pa.record_batch(columns):
        channel.send(sent)
        batch = channel.receive()
        assert type(batch.value) is type(sent)
        assert batch.value == sent
        reward = batch.to_arrow()["reward"].chunk(0).to_numpy()
        assert np.shares_memory(reward, np.frombuffer(batch.buffer, np.uint8))


def test_what_is_masked_is_null():
    masked = np.ma.array([1, 2], mask=[False, True])
    value = {"x": masked, "pair": np.ma.stack([masked] * 2), "text": masked.astype("U1")}
    assert rows(value) == [
        {"x": 1, "pair": [1, None], "text": "1"},
        {"x": None, "pair": [1, None], "text": None},
    ]


def test_damaged_text_is_a_value_error():
    with pytest.raises(ValueError, match="not Unicode"):
        ow.to_arrow(np.array([65, 2**31], np.uint32).view("U1"))
