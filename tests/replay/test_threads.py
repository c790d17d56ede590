"""Threads add, draw and save at once, and every draw and every copy agrees with a plain model."""

import copy
import io
import itertools
import pickle
import random
import sys
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import obswire as ow
from obswire._replay import streams
from replay.model import ENDS, Model, as_stored, assert_is_step, row, transition

FRAMES = np.random.default_rng(0).integers(4, size=(64, 32, 32), dtype=np.uint8)
RUNS = [uuid.UUID(int=2**127 + actor) for actor in range(2)]
EPISODE = 9


def step_at(actor, number):
    """Each actor's steps are fixed in advance. Half-way through an episode's times, it ends."""
    episode, t = divmod(number, EPISODE)
    frames = FRAMES[(np.arange(3) + number + 31 * actor) % len(FRAMES)]
    return {
        "run": RUNS[actor],
        "episode": episode,
        "t": t,
        "obs": frames[:2],
        "next_obs": None if t == 4 else frames[1:].astype("i2" if number == 12 else "u1"),
        "reward": None if number % 7 == 6 else number if number < 30 else number / 4,
        "terminated": t == 4,
        "truncated": t == EPISODE - 1,
        "info": {"episode": {"r": number}} if number % 11 == 10 else {},
    }


def place_of(step):
    return RUNS.index(step["run"]), int(step["episode"]) * EPISODE + int(step["t"])


def priority_at(actor, number):
    return 1 + (actor + number) % 5


def options_for(rng):
    return {
        **rng.choice([{"steps": 40}, {"max_bytes": 500_000}, {"steps": 30, "max_bytes": 400_000}]),
        "alpha": rng.choice([None, 0.5]),
        "order": (["run", "episode"], "t"),
        "next_of": rng.choice([None, {"next_obs": "obs"}]),
        "frames": rng.choice([None, {"obs": 0, "next_obs": 0}]),
        "compress": rng.random() < 0.5,
        "dtypes": rng.choice([None, {"reward": "f4", "next_obs": "u1"}]),
        "fill": rng.choice([None, {"reward": 0, "next_obs": 7}]),
        "optional": "info",
    }


def add(replay, options, rng, actor, is_done):
    for first in itertools.count(1, 4):
        numbers = range(first, first + 4)
        steps = [step_at(actor, number) for number in numbers]
        priorities = [priority_at(actor, n) for n in numbers] if options["alpha"] else None
        replay.extend(rng.choice([list, iter])(steps), priorities=priorities)
        if is_done.wait(0.002):
            return


def draw(replay, options, rng):
    """What is held changes all the time, so each window is checked against its actor's steps."""
    n_step, length = rng.choice([None, ow.NStep(3, 0.5)]), rng.choice([None, 2])
    try:
        drawn = replay.draw(4, n_step=n_step, length=length)
    except ow.Empty:
        return
    priorities = []
    for index in range(4):
        actor, first = place_of(row(drawn.value, (index, 0) if length else index))
        priorities.append(priority_at(actor, first))
        for place in range(length or 1):
            at = (index, place) if length else index
            size = round(-np.log2(drawn.discounts[at])) if n_step else 1
            steps = [as_stored(step_at(actor, first + k), options) for k in range(place + size)]
            assert not any(step[end] for step in steps[:-1] for end in ENDS)
            expected = transition(steps[place:], 0.5) if n_step else steps[place]
            assert_is_step(row(drawn.value, at), expected, bool(n_step))
    if options["alpha"]:
        replay.update_priorities(drawn.ids, priorities)


class SlowFile(io.BytesIO):
    def write(self, data):
        threading.Event().wait(1e-4)  # The other threads run in the middle of the pickle.
        return super().write(data)


def save(replay, options, rng):
    """A copy is the buffer at one instant, so it must equal a model of its steps in every way."""
    if (protocol := rng.choice([None, 4, 5])) is None:
        saved = copy.deepcopy(replay)
    else:
        pickle.dump(replay, file := SlowFile(), protocol)
        saved = pickle.loads(file.getvalue())
    places = [place_of(step) for step in saved]
    for actor in range(2):
        assert set(np.diff([number for each, number in places if each == actor])) <= {1}
    model = Model(options, saved._table.ring.first_id)
    for place in places:
        model.add(step_at(*place), priority_at(*place))
    model.check_steps(saved)
    model.check_draw(saved, 16, rng.choice([None, ow.NStep(3, 0.5)]), rng.choice([None, 2]))


@pytest.fixture
def busy_threads():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.filterwarnings("ignore:The replay buffer is widening")
@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(s, marks=pytest.mark.exhaustive) for s in range(6, 200))]
)
def test_every_draw_and_copy_agrees_with_the_model(seed, busy_threads):
    options, is_done = options_for(random.Random(seed)), threading.Event()
    replay = ow.ReplayBuffer(**options, seed=seed)
    for actor in range(2):
        replay.append(step_at(actor, 0), priority=options["alpha"] and priority_at(actor, 0))

    def repeat(job, times):
        rng = random.Random(seed)
        for _ in range(times):
            job(replay, options, rng)

    with ThreadPoolExecutor(4) as pool:
        writers = [pool.submit(add, replay, options, random.Random(a), a, is_done) for a in (0, 1)]
        try:
            for reader in [pool.submit(repeat, draw, 20), pool.submit(repeat, save, 4)]:
                reader.result()
        finally:
            is_done.set()
        for writer in writers:
            writer.result()
    save(replay, options, random.Random(seed))


def numbered(first, count=64):
    rows = np.repeat(np.arange(first, first + count), 4096).reshape(count, -1)
    return {"a": rows, "b": rows}


def numbers_in(replay):
    assert all(step["a"].min() == step["b"].max() for step in replay)
    return [step["a"][0] for step in replay]


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize("writer", ["waits", "is waited for", "is the same thread"])
def test_a_pickle_is_of_one_instant(protocol, writer, monkeypatch):
    monkeypatch.setattr(streams, "STALL_SECONDS", 0.01 if writer == "is waited for" else 60)
    replay = ow.ReplayBuffer(steps=64)
    replay.extend(numbered(0))
    thread = threading.Thread(target=replay.extend, args=[numbered(64)])

    class File(io.BytesIO):
        def write(self, data):
            if 0 < self.tell() <= 2**20 < self.tell() + len(data):
                if writer == "is the same thread":
                    replay.extend(numbered(64))
                else:
                    thread.start()
                    thread.join(0.02 if writer == "waits" else None)
                    assert thread.is_alive() == (writer == "waits")
            return super().write(data)

    (pickle._Pickler if protocol == 2 else pickle.Pickler)(file := File(), protocol).dump(replay)
    if writer == "waits":
        thread.join()
    assert numbers_in(pickle.loads(file.getvalue())) == list(range(64))
    assert numbers_in(replay) == list(range(64, 128))


def test_a_pickle_that_fails_holds_up_no_writer(monkeypatch):
    monkeypatch.setattr(streams, "STALL_SECONDS", 600)
    replay = ow.ReplayBuffer(steps=64)
    replay.extend(numbered(0))

    class FullDisk:
        def write(self, data):
            raise OSError("no space left")

    with pytest.raises(OSError, match="no space"):
        pickle.dump(replay, FullDisk(), 5)
    thread = threading.Thread(target=replay.extend, args=[numbered(64)], daemon=True)
    thread.start()
    thread.join(30)
    assert not thread.is_alive()
