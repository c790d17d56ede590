"""The buffers that tests/data holds as pickles. Those name the classes here, so keep their paths.

The samples of format 1 were written by release 0.1.0 at commit 2e2ed0b.
"""

import collections
import dataclasses
import uuid

import numpy as np

import obswire as ow
from obswire._replay import saving

Transition = collections.namedtuple("Transition", "obs action next_obs")


@dataclasses.dataclass(frozen=True)
class Record:
    obs: object
    label: str
    next_obs: object
    state: None = None


def frame(i, dtype=np.uint8):
    return np.full((4, 8), i, dtype)


def odd_leaves(i):
    return collections.defaultdict(
        list,
        {
            "id": i,
            (1, "b"): collections.OrderedDict(day=np.datetime64(18262 + i, "D"), none=None),
            "pair": [np.array((i, i / 2), "i1,f8"), np.arange(2, dtype=">i4") + np.int32(i)],
        },
    )


FORMAT_1 = {
    # For each sample: its options, how step `i` is made, how many were added and how many are held.
    "dataclass": (
        {"steps": 8, "next_of": {"next_obs": "obs"}},
        lambda i: Record(frame(i), "x" * i, frame(i + 1)),
        11,
        8,
    ),
    "namedtuple": (
        {"max_bytes": 1600, "next_of": {2: 0}},
        lambda i: Transition(frame(i + i // 5), i, frame(i + i // 5 + 1)),
        40,
        10,
    ),
    "tuple": (
        {"max_bytes": 1800, "next_of": {2: 0}},
        lambda i: (frame(i), i if i < 20 else i / 2, frame(i + 1, "u1" if i < 25 else "i2")),
        31,
        7,
    ),
    "leaves": ({"steps": 8}, odd_leaves, 5, 5),
    "empty": ({"max_bytes": "1MiB"}, odd_leaves, 0, 0),
}


def format_1(name):
    options, step, added, _ = FORMAT_1[name]
    replay = ow.ReplayBuffer(seed=0, **options)
    replay.extend(map(step, range(added)))
    return replay


def stacked_step(i):
    """Two actors take turns, in episodes of four steps."""
    frames = (np.arange(1024).reshape(32, 32, 1) // 64 * (i + np.arange(0, 6, 2))).astype("u1")
    return {
        "episode": f"actor {i % 2}, episode {i // 8}",
        "t": i // 2 % 4,
        "obs": {"image": frames[..., :2], "joints": np.full(4, i, np.float32)},
        "reward": i / 3,
        "next_obs": {"image": frames[..., 1:], "joints": np.full(4, i + 2, np.float32)},
        "terminated": i % 8 >= 6,
    }


def format_2():
    """A buffer that has every option, and has wrapped around."""
    replay = ow.ReplayBuffer(
        steps=12,
        max_bytes="32KiB",
        alpha=0.5,
        order=("episode", "t"),
        next_of={"next_obs": "obs"},
        frames={("obs", "image"): -1},
        compress=True,
        dtypes={"reward": np.float32},
        seed=0,
    )
    replay.extend(map(stacked_step, range(17)), priorities=range(17))
    return replay


def uneven_step(i):
    step = stacked_step(i) | {"run": uuid.UUID(int=2**127), "actor": 2**100 + i % 2}
    step["next_obs"] = None if step["terminated"] else step["next_obs"]
    step["reward"] = step["reward"] if i % 5 else None
    return step | {"info": {"episode": {"r": i}} if step["terminated"] else {}}


def format_3():
    """The same with None, fills, optional keys and large ids."""
    replay = ow.ReplayBuffer(
        steps=12,
        max_bytes="32KiB",
        alpha=0.5,
        order=(["run", "actor", "episode"], "t"),
        next_of={"next_obs": "obs"},
        frames={("obs", "image"): -1},
        compress=True,
        dtypes={"reward": np.float32},
        fill={"reward": -1},
        optional="info",
        seed=0,
    )
    replay.extend(map(uneven_step, range(17)), priorities=range(17))
    return replay


def saved(replay):
    """The header and the bytes of a pickle."""
    stream = replay._save()
    return stream._header, stream._source.read(2**30)


def loaded(header, data):
    loader, replay = saving.Loader(header), ow.ReplayBuffer.__new__(ow.ReplayBuffer)
    loader.write(data)
    replay.__setstate__(loader)
    return replay
