"""What a learner does with received values, against the numpy or torch code that it replaces."""

import numpy as np
import pytest
from messages import frame, step

import obswire as ow
from obswire._codec import native as codec

ITEMS = {step: 256, frame: 32}


def received(value):
    """A batch of read-only views, as from a channel."""
    return ow.Batch.from_buffer(codec.encode(value))


def repeated(call):
    def run(count):
        for _ in range(count):
            call()

    return run


def stack_with_obswire(items):
    return ow.stack(iter(items))


def stack_with_numpy(items):
    """It checks nothing, and knows the number of items in advance."""
    first = {key: np.asarray(leaf) for key, leaf in items[0].items()}
    columns = {key: np.empty((len(items), *a.shape), a.dtype) for key, a in first.items()}
    for row, item in enumerate(items):
        for key, leaf in item.items():
            columns[key][row] = leaf
    return columns


STACKERS = {"obswire": stack_with_obswire, "numpy loop": stack_with_numpy}


@pytest.mark.parametrize("peer", STACKERS)
@pytest.mark.parametrize("message", ITEMS, ids=lambda message: message.__name__)
def test_stack(harness, message, peer):
    items, stack = [received(message()).value for _ in range(ITEMS[message])], STACKERS[peer]
    expected = {key: np.stack([item[key] for item in items]) for key in items[0]}
    np.testing.assert_equal(stack(items), expected)
    # The harness counts this many operations for each call, so its figures are for one item.
    run = repeated(lambda: stack(items))
    harness.time(f"stack/{message.__name__}", peer, run, senders=len(items))


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
@pytest.mark.parametrize("peer", ["obswire", "torch.from_numpy"])
def test_to_torch(harness, peer):
    from_numpy = pytest.importorskip("torch").from_numpy
    batch = received(step())
    arrays = {key: leaf for key, leaf in batch.value.items() if isinstance(leaf, np.ndarray)}

    def each_leaf():
        return {key: from_numpy(array) for key, array in arrays.items()}

    convert = batch.to_torch if peer == "obswire" else each_leaf
    for key, array in arrays.items():
        assert convert()[key].data_ptr() == array.ctypes.data
    harness.time("to_torch/step", peer, repeated(convert))
