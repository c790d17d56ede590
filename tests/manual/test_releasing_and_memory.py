import numpy as np
import pytest

import obswire as ow
import obswire.queue
from manual.blocks import fill, run, with_block


@with_block("releasing-and-memory", "batch.release()")
def test_each_way_to_release(block, cluster):
    for part in block.split("\n\n"):
        with ow.Channel() as channel:
            fill(channel, [np.ones(2)])
            names = run(part, channel=channel, learn=lambda value: value.sum())
            with pytest.raises(ow.Released):
                names["batch"].copy()
            assert (channel.stats().received, channel.stats().held) == (1, 0)
