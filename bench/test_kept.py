"""An actor plays an Atari game, and the learner keeps every step, as in `obswire demo --keep`."""

import warnings
from itertools import islice

import pytest
import ray

import obswire as ow
from obswire._cli.demo.game import Learner, Player

CASE, SECONDS = "kept/MsPacman", 0.3
FILLING = 2000  # steps: more than a channel lends, so that those that are timed are copied


@pytest.fixture
def player(cluster):
    pytest.importorskip("ale_py")
    actor = ray.remote(num_cpus=0)(Player).remote("ALE/MsPacman-v5", 0)
    yield actor
    ray.kill(actor)


def test_obswire(harness, player):
    def run(count):
        playing = player.play.remote(count, channel)
        for batch in islice(channel, count):
            learner.take(batch.value)
        ray.get(playing)

    learner = Learner(keep=True, on_step=lambda: None)
    with ow.Channel() as channel, warnings.catch_warnings():
        warnings.simplefilter("ignore", ow.RetentionWarning)
        run(FILLING)
        harness.time(CASE, "obswire", run, seconds=SECONDS)
        assert learner.count_intact() == channel.stats().sent


def test_no_sending(harness, player):
    harness.time(CASE, "no sending", lambda n: ray.get(player.play.remote(n)), seconds=SECONDS)
