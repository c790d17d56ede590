import copy

import numpy as np
import ray

import obswire.queue
from manual.blocks import run, with_block


class Sampler:
    def sample(self):
        return {"obs": np.ones(3)}


@with_block("porting", "ray.wait")
def test_before_porting(block, cluster):
    actors = [ray.remote(Sampler).remote()]
    assert len(run(block, actors=actors, copy=copy, replay=[], steps=5)["replay"]) == 5


@with_block("porting", "class Actor")
def test_after_porting(block, cluster):
    assert len(run(block, replay=[])["replay"]) == 2000


@with_block("porting", "obswire.queue")
def test_the_queue(block):
    assert run(block)["Queue"] is obswire.queue.Queue
