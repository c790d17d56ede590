"""A batch whose memory other readers have too: nothing may write to it."""

import numpy as np
import pytest
from samples import Holder

import obswire as ow
from obswire._tree.tree import leaves
from obswire._wire import native as wire


def shared(value):
    return wire.batch_of(wire.encode(value), None, False, 7, True)


def test_only_a_batch_with_a_version_has_one():
    assert shared(1).version == 7
    assert ow.Batch.from_buffer(wire.encode(1)).version is None
    with pytest.raises(ValueError, match="cannot be writable"):
        wire.batch_of(wire.encode(1), None, True, 7, True)


def test_arrays_are_views_that_cannot_be_made_writable():
    batch = shared({"plain": np.ones(999), "pickled": Holder(array=np.ones(999))})
    for array in batch["plain"], batch["pickled"].array:
        assert np.shares_memory(array, np.frombuffer(batch.buffer, np.uint8))
        with pytest.raises(ValueError, match="WRITEABLE"):
            array.flags.writeable = True
    assert not shared(np.ones(3)).to_arrow()["value"].chunk(0).buffers()[1].is_mutable
    assert batch.copy()["plain"].flags.writeable


@pytest.mark.parametrize("device", [None, "cpu"])
def test_no_tensor_reaches_the_message(device):
    torch = pytest.importorskip("torch")
    value = {
        "array": np.ones(3),
        "state_dict": torch.nn.Linear(2, 2).state_dict(),
        "tensors": [torch.ones(3), torch.ones(3, dtype=torch.bfloat16)],
        "sequences": ow.Sequences(np.ones(3), torch.ones(1), [3]),
    }
    batch = shared(value)
    before = bytes(batch.buffer)
    converted = [batch.to_torch(device), ow.to_torch(batch, device), ow.to_torch(batch.value)]
    for _, tensor in leaves(converted):
        tensor.add_(1)
    assert bytes(batch.buffer) == before
