"""What a learner does with received values, against the numpy or torch code that it replaces."""

from itertools import repeat

import numpy as np
import pytest
from messages import frame, step

import obswire as ow
from obswire._codec import native as codec

ITEMS = {step: 256, frame: 32}
ROWS = 8  # in each item of `concat`


def received(value):
    """A batch of read-only views, as from a channel."""
    return ow.Batch.from_buffer(codec.encode(value))


def repeated(call):
    def run(count):
        for _ in range(count):
            call()

    return run


def values_of(items):
    return [item.value if type(item) is ow.Batch else item for item in items]


def stack_in_a_loop(items, count):
    """It checks nothing, and knows the number of items in advance."""
    columns = None
    for row, item in enumerate(items):
        value = item.value if type(item) is ow.Batch else item
        if columns is None:
            first = {key: np.asarray(leaf) for key, leaf in value.items()}
            columns = {key: np.empty((count, *a.shape), a.dtype) for key, a in first.items()}
        for key, leaf in value.items():
            columns[key][row] = leaf
    return columns


def by_key(join):
    """It keeps every item to the end, which a channel's iterator would not allow."""

    def run(items, _count):
        values = values_of(items)
        return {key: join([value[key] for value in values]) for key in values[0]}

    return run


JOINERS = {
    "stack": {
        "obswire": lambda items, _count: ow.stack(items),
        "numpy loop": stack_in_a_loop,
        "np.array": by_key(np.array),
    },
    "concat": {
        "obswire": lambda items, _count: ow.concat(items),
        "np.concatenate": by_key(np.concatenate),
    },
}
FORMS = ["list of values", "iterator of values", "list of batches", "iterator of batches"]


def source(call, message, form):
    """A function that gives the items anew, and how many there are. Batches come unread."""
    count = ITEMS[message]
    values = [message() for _ in range(count)]
    if call == "concat":
        values = [ow.stack(values[at : at + ROWS]) for at in range(0, count, ROWS)]
    buffers = [codec.encode(value) for value in values]
    values = [codec.decode(buffer) for buffer in buffers]

    def items():
        if form.endswith("values"):
            return (value for value in values)
        return map(codec.batch_of, buffers, repeat(None), repeat(False))

    return (lambda: list(items())) if form.startswith("list") else items, len(values)


@pytest.mark.parametrize(("call", "peer"), [(c, peer) for c in JOINERS for peer in JOINERS[c]])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("message", ITEMS, ids=lambda message: message.__name__)
def test_join(harness, message, form, call, peer):
    (items, count), join = source(call, message, form), JOINERS[call][peer]
    expected = by_key(np.stack if call == "stack" else np.concatenate)(items(), count)
    np.testing.assert_equal(join(items(), count), expected)
    # The harness counts this many operations for each call, so its figures are for one item.
    run = repeated(lambda: join(items(), count))
    harness.time(f"{call}/{message.__name__}, {form}", peer, run, senders=count)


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
