import numpy as np
from shared_replay.checkpoints import steps_in

from manual.blocks import run, with_block


@with_block("shared-replay", "ow.SharedReplay")
def test_writers_and_a_learner(block, cluster, tmp_path):
    def play():
        return ({"t": t} for t in range(300))

    def learn(value, weights):
        learned.append(len(weights))
        return np.ones(len(weights))

    learned = []
    run(block, play=play, learn=learn, path=tmp_path / "replay")
    assert len(steps_in(tmp_path / "replay")) == 600
    assert 8 * 500 <= sum(learned) <= 8 * 500 + 64 * 8 + 256
