"""Arrow readers that share no code with pyarrow see the same table in a message as it does."""

import io

import pyarrow as pa
import pytest
from samples import COMPILED, PICKLED

from obswire._wire import native as wire


def with_nanoarrow(message):
    return pytest.importorskip("nanoarrow").ArrayStream.from_readable(message)


def with_arrow_rs(message):
    return pytest.importorskip("arro3.io").read_ipc_stream(io.BytesIO(message))


def as_bytes(column):
    """The column in a form in which NaN equals itself."""
    return pa.record_batch({"column": column.combine_chunks()}).serialize().to_pybytes()


@pytest.mark.parametrize("read", [with_nanoarrow, with_arrow_rs])
@pytest.mark.parametrize("name", COMPILED | PICKLED)
def test_a_message_opens(name, read):
    message = bytes(wire.encode((COMPILED | PICKLED)[name]))
    expected = pa.ipc.open_stream(message).read_all()
    table = pa.table(read(message))
    assert table.schema == expected.schema
    assert table.schema.metadata[b"obswire.format"] == b"3"
    assert table.num_rows == expected.num_rows
    assert list(map(as_bytes, table.columns)) == list(map(as_bytes, expected.columns))
