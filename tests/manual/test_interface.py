import numpy as np

import obswire as ow
import obswire.queue
from manual.blocks import fill, run, with_block


@with_block("interface", "channel.stacked")
def test_stacked(block, channel):
    fill(channel, [{"t": t} for t in range(300)])
    assert len(run(block, channel=channel, replay=ow.ReplayBuffer(steps=999))["replay"]) == 300


@with_block("interface", "ow.wait")
def test_waiting_for_several(block, channel):
    with ow.Channel() as idle:
        channel.send("score")
        run(block, rollouts=idle, evaluations=channel, learn=(learned := []).append)
    assert learned == ["score"]


@with_block("interface", "channel.reserve")
def test_reserving(block, channel):
    run(block, channel=channel, example=np.zeros(3), reward=2, render=lambda out: out.fill(7))
    np.testing.assert_equal(channel.receive().value, {"obs": [7, 7, 7], "reward": 2.0})
