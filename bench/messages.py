"""What the benchmarks send, and what their receivers do with it."""

import numpy as np


def _random(shape, dtype):
    """Noise, so that no transport gains from pages of zeros."""
    return np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8).astype(dtype)


def step():
    """One step of a control task."""
    return {
        "obs": _random(17, np.float32),
        "next_obs": _random(17, np.float32) + 1,
        "action": _random(6, np.float32),
        "reward": 0.5,
        "done": False,
    }


def frame():
    """One step of an Atari game."""
    obs = _random((210, 160, 3), np.uint8)
    return {"obs": obs, "next_obs": ~obs, "reward": 0.5, "done": False}


def rollout(steps=128):
    """Stacked Atari frames, by column."""
    return {
        "obs": _random((steps, 84, 84, 4), np.uint8),
        "action": _random(steps, np.int64),
        "reward": _random(steps, np.float32),
        "done": _random(steps, np.uint8) < 8,
    }


def bulk():
    """A whole training batch."""
    return rollout(2048)


def blob(nbytes):
    """One array of the given size."""
    return {"obs": _random(nbytes, np.uint8)}


def weights(nbytes, layers=20):
    """The parameters of a model."""
    return {f"layer{i}": _random(nbytes // layers // 4, np.float32) for i in range(layers)}


MESSAGES = (step, frame, rollout, bulk)


def payload_size(value):
    """The bytes of data in a message."""
    return sum(np.asarray(leaf).nbytes for leaf in value.values())


def one_byte(_like=None):
    """A receiver that looks at the first element of the observation."""
    return lambda value: value["obs"].item(0)


def every_byte(like):
    """A receiver that reads all the arrays of messages such as `like`, as fast as numpy can."""
    sizes = {key: leaf.nbytes for key, leaf in like.items() if isinstance(leaf, np.ndarray)}
    # A reduction takes microseconds to start, which would hide the transport of a small message.
    small = [key for key, size in sizes.items() if size <= 2**15]
    large = [key for key in sizes if key not in small]

    def read(value):
        for key in small:
            value[key].tobytes()
        for key in large:
            value[key].max()

    return read
