"""`receive_stacked` on a channel that was filled beforehand, in one process."""

import numpy as np
import pytest
from messages import frame, step

import obswire as ow

GROUP = 256
GROUPS = {step: 64, frame: 2}  # These make a round long enough to time.
CAPACITY = 256 * 2**20


def columns_like(value):
    leaves = {key: np.asarray(leaf) for key, leaf in value.items()}
    return {key: np.empty((GROUP, *leaf.shape), leaf.dtype) for key, leaf in leaves.items()}


def with_obswire(channel, value, groups):
    def fill():
        for _ in range(groups * GROUP):
            channel.send(value, timeout=10)

    return fill, lambda: channel.receive_stacked(GROUP)


def with_a_numpy_loop(channel, value, groups):
    """What a user would write without `receive_stacked`."""
    fill, _ = with_obswire(channel, value, groups)

    def take():
        columns = columns_like(value)
        for row, batch in zip(range(GROUP), channel, strict=False):
            for key, leaf in batch.value.items():
                columns[key][row] = leaf
        return columns

    return fill, take


def with_bare_copies(_channel, value, groups):
    """The copies alone, from as much memory as the messages take."""
    rows = [{key: np.array(leaf) for key, leaf in value.items()} for _ in range(groups * GROUP)]
    left = []

    def take():
        columns = columns_like(value)
        for row in range(GROUP):
            for key, leaf in left.pop().items():
                columns[key][row] = leaf
        return columns

    return lambda: left.extend(rows), take


PEERS = {"obswire": with_obswire, "numpy loop": with_a_numpy_loop, "bare copies": with_bare_copies}


@pytest.mark.parametrize("peer", PEERS)
@pytest.mark.parametrize("make", GROUPS)
def test_stacked(harness, cluster, make, peer):
    value, groups = make(), GROUPS[make]
    with ow.Channel(CAPACITY) as channel:
        fill, take = PEERS[peer](channel, value, groups)

        def drain(_filled):
            for _ in range(groups):
                columns = take()
            return columns

        np.testing.assert_equal(drain(fill()), ow.stack([value] * GROUP))
        harness.time_once_each(f"stacked/{make.__name__}", peer, drain, fill)
        harness.record(operations=groups * GROUP)


@pytest.mark.parametrize("peer", ["optional", "even steps"])
def test_optional(harness, cluster, peer):
    """With `optional`, every hundredth step ends an episode, and its info has statistics."""
    usual = step() | {"info": {}}
    last = usual | {"info": {"episode": {"r": 9.0, "l": 100, "t": 0.5}}}
    count = GROUPS[step] * GROUP
    with ow.Channel(CAPACITY) as channel:

        def fill():
            for number in range(1, count + 1):
                channel.send(last if peer == "optional" and number % 100 == 0 else usual)

        def drain(_filled):
            for _ in range(GROUPS[step]):
                columns = channel.receive_stacked(GROUP, optional="info")
            return columns

        assert ("episode" in drain(fill())["info"]) == (peer == "optional")
        harness.time_once_each("optional/step", peer, drain, fill)
        harness.record(operations=count)
