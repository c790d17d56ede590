import numpy as np
import pytest

import obswire as ow
from manual.blocks import run, with_block


@with_block("accelerators", "ow.prefetch")
def test_draws_arrive_as_tensors(block):
    torch, replay, seen = pytest.importorskip("torch"), ow.ReplayBuffer(steps=8), []
    replay.extend(np.ones((8, 2)))
    run(block, replay=replay, device="cpu", learn=lambda value: seen.append(value) or len(seen) > 2)
    assert len(seen) == 3 and seen[2].equal(torch.ones(256, 2, dtype=torch.float64))
