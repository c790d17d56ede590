"""A control step from an actor to the driver, in each form and by each way to receive.

The first entry is a dict in a `for` loop, so the others are reported as multiples of its cost.
"""

import asyncio
import collections
import contextlib
import dataclasses
import enum
import itertools
import uuid
from functools import partial

import numpy as np
from harness import Case, ours
from messages import steps, take
from peers.via_obswire import ChannelPipe
from senders import Actors

COUNT = 1024  # of different steps
KEYS = list(next(steps()))


def as_in_a_script(cls):
    """Classes of a script or a notebook cannot be imported, which is the dearer case."""
    cls.__module__ = "__main__"
    return cls


def _instances(cls):
    as_in_a_script(cls)
    return [cls(**step) for step in take(steps(), COUNT)]


def _with(key, make):
    """Steps with one more field, `make(rng, step)`."""
    rng = np.random.default_rng(0)
    return [step | {key: make(rng, step)} for step in take(steps(), COUNT)]


def _info(rng, _step):
    """Most are empty. Some have a count of lives, and some an episode's statistics."""
    info = {"lives": int(rng.integers(5))} if rng.random() < 0.25 else {}
    if rng.random() < 0.1:
        info["episode"] = {"r": rng.random(), "l": int(rng.integers(1000))}
    return info


def _with_an_enum():
    phases = list(as_in_a_script(enum.Enum("Phase", "EXPLORE EXPLOIT")))
    return _with("phase", lambda rng, _: phases[rng.integers(2)])


def _with_a_tensor():
    import torch

    return _with("obs", lambda _, step: torch.from_numpy(step["obs"]))


FORMS = {
    "a dict": lambda: take(steps(), COUNT),
    "a namedtuple": lambda: _instances(collections.namedtuple("Transition", KEYS)),
    "a dataclass": lambda: _instances(dataclasses.make_dataclass("Transition", KEYS)),
    "with a UUID": lambda: _with("id", lambda rng, _: uuid.UUID(bytes=rng.bytes(16))),
    "with a text id": lambda: _with("id", lambda rng, _: f"episode-{rng.integers(10**6)}"),
    "with an info whose keys come and go": lambda: _with("info", _info),
    "with a tensor": _with_a_tensor,
    "with a pickled leaf": lambda: _with("window", lambda rng, _: range(rng.integers(9))),
}
RARER_FORMS = {
    "a dict": FORMS["a dict"],
    "an OrderedDict": lambda: [collections.OrderedDict(step) for step in take(steps(), COUNT)],
    "with an enum": _with_an_enum,
    "with a list": lambda: _with("rewards", lambda rng, _: rng.random(3).tolist()),
    "with a set": lambda: _with("legal", lambda rng, _: {0, int(rng.integers(1, 6))}),
}


def _source(form):
    return itertools.cycle((FORMS | RARER_FORMS)[form]())


# Each receiver binds the step and its observation, as a program would, and returns the last step.
def in_a_loop(channel, count):
    for batch in itertools.islice(channel, count):
        step, _obs = batch.value, batch["obs"]
    return step


def by_receive(channel, count):
    for _ in range(count):
        with channel.receive(timeout=60) as batch:
            step, _obs = batch.value, batch["obs"]
    return step


def by_receive_async(channel, count):
    async def receive():
        for _ in range(count):
            with await channel.receive_async() as batch:
                step, _obs = batch.value, batch["obs"]
        return step

    return asyncio.run(receive())


@contextlib.contextmanager
def stream(form, receive=in_a_loop):
    with (
        contextlib.closing(ChannelPipe(None, None, 1)) as pipe,
        Actors.open(1, partial(_source, form), pipe) as senders,
    ):

        def run(count):
            with Actors.running(senders, "send", count):
                return receive(pipe.channel, count)

        for expected in take(_source(form), 8):
            assert repr(run(1)) == repr(expected)
        yield run


def _entries(forms):
    return [
        ours(partial(stream, form), form, needs="torch" if "tensor" in form else "")
        for form in forms
    ]


def cases():
    ways = {"`receive(timeout=...)`": by_receive, "`receive_async`": by_receive_async}
    entries = [ours(partial(stream, "a dict", ways[way]), f"a dict, by {way}") for way in ways]
    yield Case("forms", "a step", [*_entries(FORMS), *entries])
    yield Case("rarer_forms", "a step", _entries(RARER_FORMS))
