"""A replay filled from Arrow beside one filled from arrays; padded draws beside whole ones."""

import contextlib
import itertools
from functools import partial

import numpy as np
from harness import Case, ours, repeat

import obswire as ow
from cases.replay import BATCH, KINDS, check, rollouts, single_steps

SIZES = {"control steps": (BATCH, 512 * BATCH), "Atari steps": (BATCH, 8 * BATCH)}
LENGTH = 16


@contextlib.contextmanager
def extending(kind, rows, convert):
    batches = rollouts(kind)
    steps = convert(ow.concat(itertools.islice(itertools.cycle(batches), rows // BATCH)))
    replay, capacity = ow.ReplayBuffer(steps=KINDS[kind][-1]), KINDS[kind][-1]
    repeat(replay.extend, [steps])(capacity // rows + 1)
    yield repeat(replay.extend, [steps])
    check(replay.sample(32), single_steps(batches))


@contextlib.contextmanager
def drawing(kind, episode_steps, pad):
    capacity = KINDS[kind][-1]
    replay = ow.ReplayBuffer(steps=capacity, order=("episode", "t"))
    for start, batch in zip(range(0, capacity, BATCH), itertools.cycle(rollouts(kind))):
        episode, t = np.divmod(np.arange(start, start + BATCH), episode_steps)
        replay.extend(batch | {"episode": episode, "t": t})
    draw = partial(replay.draw, length=LENGTH, pad=pad)
    yield repeat(draw, [32])
    t = (drawn := draw(32)).value["t"]
    times = t[:, :1] + np.arange(LENGTH)
    np.testing.assert_array_equal(t, times * drawn.mask if pad else times)


def cases():
    for kind, sizes in SIZES.items():
        for rows in sizes:
            forms = {
                "arrays": dict,
                "a table": lambda steps: ow.to_arrow(steps),
            }  # an older checkout lacks it
            entries = [
                ours(partial(extending, kind, rows, convert), name, ray=None)
                for name, convert in forms.items()
            ]
            yield Case("replay_tables", f"{kind}, add {rows:,}", entries)
        for steps in 20, 200:
            entries = [
                ours(partial(drawing, kind, steps, pad), name, ray=None)
                for name, pad in {"whole windows": False, "`pad=True`": True}.items()
            ]
            yield Case("replay_padding", f"{kind}, episodes of {steps}", entries)
