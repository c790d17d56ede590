"""Calls in one process: joining values beside numpy, and the rest for `--against` to watch."""

import contextlib
import copy
import warnings
from functools import partial
from itertools import islice

import numpy as np
from harness import Case, Entry, on_one_cpu, ours, repeat
from messages import columns, frames, steps, take
from peers.via_obswire import ChannelPipe
from senders import Actors

import obswire as ow

ITEMS = {"steps": (steps, 256), "frames": (frames, 32)}
ROWS = 8  # in each item of `concat`


def stack_in_a_loop(values):
    """It checks nothing."""
    first = {key: np.asarray(leaf) for key, leaf in values[0].items()}
    stacked = {key: np.empty((len(values), *a.shape), a.dtype) for key, a in first.items()}
    for row, value in enumerate(values):
        for key, leaf in value.items():
            stacked[key][row] = leaf
    return stacked


def by_key(join):
    return lambda values: {key: join([value[key] for value in values]) for key in values[0]}


NUMPY = {
    "stack": {"`np.stack`": by_key(np.stack), "`np.array`": columns, "a loop": stack_in_a_loop},
    "concat": {"": by_key(np.concatenate)},
}


@contextlib.contextmanager
def joining(join, call, source, count):
    # Each item has memory of its own, as it would if it had been received.
    values = [{key: copy.copy(leaf) for key, leaf in v.items()} for v in take(source(), count)]
    expected = columns(values)
    if call == "concat":
        values = [columns(values[at : at + ROWS]) for at in range(0, count, ROWS)]
    np.testing.assert_equal(join(values), expected)
    yield repeat(join, [values])


@contextlib.contextmanager
def through_a_channel(make):
    """Build a value, send it and receive it."""
    with ow.Channel() as channel:
        batches = iter(channel)

        def there_and_back(number):
            channel.send(make(number))
            return next(batches).value

        assert repr(there_and_back(0)) == repr(make(0))
        yield repeat(there_and_back, range(2))


def many_leaves(count):
    values = [{f"leaf{i}": np.full(4, i + n, np.float32) for i in range(count)} for n in range(2)]
    return through_a_channel(values.__getitem__)


def sequences():
    rollouts = [columns(take(source, 32)) for source in [steps()] * 2]
    rest = {"state": {k: np.zeros((4, 256), np.float32) for k in "hc"}, "seq_lens": np.full(4, 8)}
    return through_a_channel(lambda number: ow.Sequences(steps=rollouts[number], **rest))


@contextlib.contextmanager
def converting(method):
    with ow.Channel() as channel:
        channel.send(columns(take(steps(), 32)))
        with channel.receive(writable=True) as batch:
            yield repeat(getattr(ow.Batch, method), [batch])


@contextlib.contextmanager
def reserving(nbytes):
    """The sender writes one byte."""
    like = {"obs": np.zeros(nbytes, np.uint8)}
    with ow.Channel() as channel:
        batches = iter(channel)

        def there_and_back(mark):
            with channel.reserve(like) as slot:
                slot["obs"][0] = mark
            assert next(batches)["obs"][0] == mark

        yield repeat(there_and_back, range(256))


def use_a_new_channel(value):
    with ow.Channel() as channel:
        channel.send(value)
        assert channel.receive().value == value


@contextlib.contextmanager
def keeping():
    """The receiver keeps every frame of a round, which is more than a channel lends."""
    with (
        contextlib.closing(ChannelPipe(None, None, 1)) as pipe,
        Actors.open(1, frames, pipe) as senders,
        warnings.catch_warnings(action="ignore", category=ow.RetentionWarning),
    ):

        def run(count):
            with Actors.running(senders, "send", count):
                _kept = [batch.value for batch in islice(pipe.channel, count)]

        yield run


def cases():
    for call, peers in NUMPY.items():
        for name, items in ITEMS.items():
            mine = ours(partial(joining, getattr(ow, call), call, *items), ray=None)
            entries = [mine] + [
                Entry("numpy", partial(joining, join, call, *items), setting, ray=None)
                for setting, join in peers.items()
            ]
            entries += on_one_cpu(mine) * (name == "frames")
            yield Case("joining", f"`{call}` of {items[1]} {name}", entries)
    others = {
        "1,000 leaves": partial(many_leaves, 1000),
        "10,000 leaves": partial(many_leaves, 10_000),
        "`Sequences`": sequences,
        "`to_arrow`": partial(converting, "to_arrow"),
        "`reserve` of 1 kB": partial(reserving, 1000),
        "`reserve` of 10 MB": partial(reserving, 10**7),
        "a new channel": lambda: contextlib.nullcontext(repeat(use_a_new_channel, [1])),
    }
    for name, open in others.items():
        yield Case("calls", name, [ours(open)])
    yield Case("calls", "`to_torch`", [ours(partial(converting, "to_torch"), needs="torch")])
    yield Case("calls", "keeping frames", [ours(keeping)], fewest=3000)
