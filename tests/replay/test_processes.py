"""A buffer in a forked or spawned worker is whole, and draws its own steps."""

import multiprocessing
import os
import pickle
import threading

import numpy as np
import pytest

import obswire as ow
from obswire._replay import processes

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")
needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")


def filled(seed):
    replay = ow.ReplayBuffer(steps=1000, seed=seed)
    replay.extend({"x": np.arange(1000)})
    return replay


def in_a_fork(job):
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    child = context.Process(target=lambda: theirs.send(job()), daemon=True)
    child.start()
    try:
        assert ours.poll(30)
        return ours.recv()
    finally:
        child.kill()
        child.join()


@needs_fork
@pytest.mark.parametrize("seed", [None, 0])
def test_each_worker_of_a_data_loader_draws_its_own_steps(seed):
    data = pytest.importorskip("torch.utils.data")

    class Draws(data.IterableDataset):
        def __init__(self):
            self.replay = filled(seed)

        def __iter__(self):
            yield self.replay.sample(16)["x"]

    def run():
        loader = data.DataLoader(Draws(), None, num_workers=2, multiprocessing_context="fork")
        return [tuple(batch.tolist()) for _ in range(2) for batch in loader]

    first, second = run(), run()
    assert len(set(first)) == 4
    assert (first == second) == (seed is not None)


@needs_fork
def test_a_fork_does_not_change_the_draws_of_its_parent():
    replay, twin = filled(0), filled(0)
    theirs = in_a_fork(lambda: replay.draw(16).ids.tolist())
    assert theirs != replay.draw(16).ids.tolist() == twin.draw(16).ids.tolist()


@needs_fork
def test_a_fork_waits_for_a_thread_that_is_adding():
    replay, is_adding = filled(0), threading.Event()

    class Slow:
        def __array__(self, dtype=None, copy=None):
            is_adding.set()
            threading.Event().wait(0.05)
            return np.array(1000)

    thread = threading.Thread(target=replay.append, args=[{"x": Slow()}])
    thread.start()
    is_adding.wait()

    def add_and_list():
        replay.append({"x": 1001})
        return [int(step["x"]) for step in replay]

    assert in_a_fork(add_and_list) == list(range(2, 1002))
    thread.join()


def test_each_copy_for_a_spawned_worker_draws_its_own_steps(monkeypatch):
    monkeypatch.setattr(processes, "get_spawning_popen", object)

    def run():
        replay = filled(0)
        return [tuple(pickle.loads(pickle.dumps(replay)).draw(16).ids) for _ in range(4)]

    assert len(set(run())) == 4
    assert run() == run()


@needs_fork
@pytest.mark.parametrize("seed", [None, 0])
def test_in_other_processes_only_a_seeded_pickle_repeats_its_draws(seed):
    saved = pickle.dumps(filled(seed))
    one, other = (in_a_fork(lambda: pickle.loads(saved).draw(16).ids.tolist()) for _ in range(2))
    assert (one == other) == (seed is not None)
