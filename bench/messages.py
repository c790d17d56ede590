"""What the benchmarks send, and what their receivers do with it.

A source is a function that returns an endless iterator of messages, each unlike the one before.
"""

import functools
import itertools

import numpy as np

GROUP = 256


def _source(variants):
    """Make a source of a function that makes one message from a random generator."""

    def decorate(make):
        @functools.cache
        def made():
            rng = np.random.default_rng(0)
            return [make(rng) for _ in range(variants)]

        @functools.wraps(make)
        def source():
            return itertools.cycle(made())

        return source

    return decorate


def _noise(rng, *shape):
    """No transport gains from pages of zeros."""
    return rng.integers(256, size=shape, dtype=np.uint8)


def _rollout(rng, length):
    return {
        "obs": _noise(rng, length, 84, 84, 4),
        "action": rng.integers(6, size=length),
        "reward": rng.random(length, np.float32),
        "done": rng.random(length) < 0.03,
    }


@_source(1024)
def steps(rng):
    """Steps of a control task."""
    return {
        "obs": rng.standard_normal(17, np.float32),
        "next_obs": rng.standard_normal(17, np.float32),
        "action": rng.standard_normal(6, np.float32),
        "reward": rng.random(),
        "done": rng.random() < 0.03,
    }


@_source(2)  # few, since a sender's message is in the cache when it has just been made
def frames(rng):
    """Steps of an Atari game."""
    obs = _noise(rng, 210, 160, 3)
    return {"obs": obs, "next_obs": ~obs, "reward": rng.random(), "done": False}


@_source(2)
def rollouts(rng):
    """Stacked Atari frames, by column."""
    return _rollout(rng, 128)


@_source(2)
def batches(rng):
    """Whole training batches."""
    return _rollout(rng, 2048)


def grouped_steps():
    """Steps that the sender has joined into columns, as one does to spare a dear transport."""
    source = steps()
    while True:
        yield columns(take(source, GROUP))


def columns(values):
    return {key: np.array([value[key] for value in values]) for key in values[0]}


def take(messages, count):
    return list(itertools.islice(messages, count))


def payload_size(value):
    """The bytes of data in a message."""
    return sum(np.asarray(leaf).nbytes for leaf in value.values())


def one_byte(_like):
    """A reader that looks at the first element of the observation, and returns that array."""

    def read(message):
        obs = message["obs"]
        obs.item(0)
        return obs

    return read


def every_byte(like):
    """A reader of all the arrays of messages such as `like`, as fast as numpy can."""
    sizes = {key: leaf.nbytes for key, leaf in like.items() if isinstance(leaf, np.ndarray)}
    # A reduction takes microseconds to start, which would hide the transport of a small message.
    small = [key for key, size in sizes.items() if size <= 2**15]
    large = [key for key in sizes if key not in small]

    def read(message):
        for key in small:
            message[key].tobytes()
        for key in large:
            message[key].max()
        return message["obs"]

    return read
