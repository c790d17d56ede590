"""Encoding a message into new memory and decoding it again, in one process."""

import itertools
import pickle

import numpy as np
import pyarrow as pa
import pytest
import ray
from messages import MESSAGES, bulk, rollout

from obswire._codec import native as codec


def with_obswire(_like):
    encode, decode = codec.encode, codec.decode
    return lambda value: decode(encode(value))


def with_pickle_in_band(_like):
    return lambda value: pickle.loads(pickle.dumps(value, 5))


def with_pickle_out_of_band(_like):
    def there_and_back(value):
        buffers = []
        header = pickle.dumps(value, 5, buffer_callback=buffers.append)
        # Without this copy the result would be the sender's own memory, and nothing was encoded.
        return pickle.loads(header, buffers=[bytes(buffer) for buffer in buffers])

    return there_and_back


def with_arrow(like):
    """A record batch of one row. The schema is agreed in advance, and is not sent."""
    arrays = {k: (v.shape, v.dtype) for k, v in like.items() if isinstance(v, np.ndarray)}
    types = {
        key: pa.binary(leaf.nbytes) if key in arrays else pa.scalar(leaf).type
        for key, leaf in like.items()
    }
    schema = pa.schema(types)

    def there_and_back(value):
        columns = [
            pa.Array.from_buffers(kind, 1, [None, pa.py_buffer(value[key])])
            if key in arrays
            else pa.array([value[key]], kind)
            for key, kind in types.items()
        ]
        encoded = pa.RecordBatch.from_arrays(columns, schema=schema).serialize()
        columns = pa.ipc.read_record_batch(encoded, schema).columns
        return {
            key: np.ndarray(*arrays[key], column.buffers()[1])
            if key in arrays
            else column[0].as_py()
            for key, column in zip(types, columns, strict=True)
        }

    return there_and_back


def with_ray(_like):
    return lambda value: ray.get(ray.put(value))


CODECS = {
    "obswire": with_obswire,
    "pickle 5, out of band": with_pickle_out_of_band,
    "pickle 5, in band": with_pickle_in_band,
    "pyarrow IPC": with_arrow,
    "ray.put/get": with_ray,
}


def repeat(there_and_back, value):
    """Check a codec on `value`, and return a function that runs it so many times."""
    np.testing.assert_equal(there_and_back(value), value)

    def run(count):
        for _ in range(count):
            there_and_back(value)

    return run


@pytest.mark.parametrize("peer", CODECS)
@pytest.mark.parametrize("make", MESSAGES)
def test_codec(harness, cluster, make, peer):
    value = make()
    harness.time(f"codec/{make.__name__}", peer, repeat(CODECS[peer](value), value))


def into_with_obswire(value):
    room = codec.private_buffer(codec.pack(value).size)
    return lambda: codec.pack(value).write(room), lambda: codec.decode(room)


def into_with_arrow(value):
    """The record batch is made off the clock, so only the IPC writer is timed."""
    batch = pa.record_batch({key: [leaf.tobytes()] for key, leaf in value.items()})
    room = pa.allocate_buffer(batch.nbytes + 4096)

    def write():
        with pa.ipc.new_stream(pa.FixedSizeBufferWriter(room), batch.schema) as writer:
            writer.write_batch(batch)

    def read():
        (row,) = pa.ipc.open_stream(room).read_next_batch().to_pylist()
        return {key: np.ndarray(leaf.shape, leaf.dtype, row[key]) for key, leaf in value.items()}

    return write, read


WRITERS = {"obswire": into_with_obswire, "pyarrow IPC": into_with_arrow}


@pytest.mark.parametrize("peer", WRITERS)
@pytest.mark.parametrize("make", [rollout, bulk])
def test_encode(harness, make, peer):
    """Encoding alone, into memory that was written before, as a channel's has been."""
    value = make()
    write, read = WRITERS[peer](value)
    write()
    np.testing.assert_equal(read(), value)
    harness.time(f"encode/{make.__name__}", peer, lambda count: [write() for _ in range(count)])


_serial = itertools.count()


def unseen_leaves(number):
    """Small arrays under keys that no earlier message had."""
    prefix = next(_serial)
    return {f"{prefix}.{i}": np.full(4, i, np.float32) for i in range(number)}


@pytest.mark.parametrize("peer", ["obswire", "pickle 5, in band"])
@pytest.mark.parametrize("leaves", [1_000, 10_000])
class TestManyLeaves:
    def test_first_time(self, harness, peer, leaves):
        case = f"leaves/{leaves:,}, first time"
        harness.time_once_each(case, peer, CODECS[peer](None), lambda: unseen_leaves(leaves))

    def test_cached(self, harness, peer, leaves):
        run = repeat(CODECS[peer](None), unseen_leaves(leaves))
        harness.time(f"leaves/{leaves:,}, cached", peer, run)
