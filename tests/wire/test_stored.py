"""Messages that were saved in each format keep opening. The samples in tests/data never change."""

import pickle
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from samples import COMPILED, PICKLED, assert_same
from support import needs_numpy_2

import obswire as ow
from obswire._wire import native as wire

DATA = Path(__file__).parents[1] / "data"
SINCE_FORMAT_2 = ["namedtuples", "dataclasses", "enums", "ordered dict", "sets", "many texts"]


def stored(name):
    data = (DATA / f"{name}.arrows").read_bytes()
    assert pa.ipc.open_stream(data).schema.metadata[b"obswire.format"] == name[-1].encode()
    return ow.Batch.from_buffer(data).value


def plain_value():
    # Long doubles are left out, since their size depends on the platform.
    left_out = ["dtypes", "numpy scalars", "uuids", *SINCE_FORMAT_2]
    plain = {name: value for name, value in COMPILED.items() if name not in left_out}
    plain["dtypes"] = [np.ones(2, "u1").astype(d) for d in ["?", "f2", "c8", "M8[ns]", ">i4", "U2"]]
    plain["repeats"] = [np.float32(1.5), plain["bare array"], plain["shapes"]]
    return plain


@pytest.mark.parametrize("version", [1, 2, 3])
def test_plain_values(version):
    assert_same(stored(f"plain-v{version}"), plain_value())


def test_classes_in_format_2():
    assert_same(stored("classes-v2"), [COMPILED[name] for name in SINCE_FORMAT_2])


def test_uuids_in_format_3():
    assert_same(stored("uuids-v3"), COMPILED["uuids"])
    assert pa.ipc.open_stream((DATA / "uuids-v3.arrows").read_bytes()).schema.types[0] == pa.uuid()


def test_sequences_in_format_2():
    expected = ow.Sequences({"obs": np.arange(3.0), "infos": [{}, {}, {}]}, (np.ones(2),), [2, 1])
    assert_same(stored("sequences-v2"), expected)


def test_pickled_sequences_open_even_if_a_list_in_them_has_two_readings():
    assert_same(stored("two-readings-v2").steps, [np.ones(2), np.zeros(2)])


def test_a_pickle_in_format_1():
    value, table, sequences = stored("pickled-v1")
    assert_same(value, [np.arange(6.0).reshape(2, 3).T, {1, 2}])
    assert table.to_pydict() == {"a": [1, None]}
    assert sequences.seq_lens.tolist() == [1, 2]


@needs_numpy_2
@pytest.mark.parametrize("version", [1, 2])
def test_the_classes_of_obswire_among_other_values(version):
    value = stored(f"mixed-v{version}")
    assert_same(value["obs"], np.arange(3.0))
    assert (value["sender"].node_id, value["sender"].pid) == ("ab" * 28, 7)
    assert type(value["sender"]) is type(ow.Batch.from_buffer(wire.encode(1)).sender)
    assert type(value["sequences"]) is ow.Sequences
    assert_same(value["sequences"].steps, {"reward": np.arange(3.0)})
    assert value["table"].to_pydict() == value["record batch"].to_pydict() == {"a": ["x", None]}
    assert value["records"].b.tolist() == [2.0] and value["masked"].tolist() == [1, None]


def test_tensors():
    torch = pytest.importorskip("torch")
    narrow = torch.arange(3, dtype=torch.bfloat16)
    assert_same(stored("tensor-v1"), narrow)
    assert_same(stored("tensor-v2"), [narrow, torch.ones(2, requires_grad=True)])


@needs_numpy_2
def test_what_is_saved_today_names_only_paths_that_are_kept():
    value = stored("mixed-v2")
    saved = bytes(wire.encode([value, PICKLED])) + pickle.dumps(value["sender"])
    paths = set(re.findall(rb"obswire\._[a-z_.]+", saved))
    assert paths == {b"obswire._batch", b"obswire._pickling"}
