"""Messages that are alike share a cached schema, and `batch[key]` reads one leaf alone.

Neither may show: each message has the bytes that it would have alone, and nothing kept changes.
"""

import copy
import dataclasses
import random
import uuid
import warnings
import weakref
from collections import OrderedDict, namedtuple
from concurrent.futures import ThreadPoolExecutor
from itertools import islice, permutations

import numpy as np
import pytest

import obswire as ow
from obswire._wire.native import encode

ALIKE = 8


def step(n):
    return {
        "obs": np.full((2, 3), n, np.float32),
        "next_obs": np.full((2, 3), n + 1, np.float32),
        "action": np.int64(n),
        "reward": n / 2,
        "done": n % 2 == 0,
        "state": (np.array(n), None, np.float32(n)),
        "info": {"lives": n, "mask": np.full(4, n % 2, bool), "none": np.zeros((0, 2))},
    }


def assert_alike(actual, expected):
    """Types, keys and their order, dtypes, shapes and values."""
    assert bytes(encode(actual)) == bytes(encode(expected))


def without_sender(message):
    return bytes(message)[:20] + bytes(message)[52:]


def with_item(key, make):
    return lambda value: value | {key: make(value)}


# Each differs from `step` in one way that a cache must notice.
NEAR_MISSES = {
    "dtype": with_item("obs", lambda v: v["obs"].astype(np.int32)),
    "byte order": with_item("obs", lambda v: v["obs"].astype(">f4")),
    "dtype's metadata": with_item("obs", lambda v: v["obs"].view(np.dtype("f4", metadata={1: 2}))),
    "rows": with_item("obs", lambda v: v["obs"][:1]),
    "shape": with_item("obs", lambda v: v["obs"].reshape(3, 2)),
    "axes": with_item("obs", lambda v: v["obs"].reshape(2, 3, 1)),
    "strides": with_item("obs", lambda v: np.arange(6, dtype=np.float32).reshape(3, 2).T),
    "subclass": with_item("obs", lambda v: v["obs"].view(np.recarray)),
    "one array twice": with_item("next_obs", lambda v: v["obs"]),
    "a cycle": lambda v: v.update(info=v) or v,
    "int for float": with_item("reward", lambda v: 1),
    "numpy's float": with_item("reward", lambda v: np.float64(1)),
    "int for bool": with_item("done", lambda v: 1),
    "None for bool": with_item("done", lambda v: None),
    "scalar's dtype": with_item("action", lambda v: np.int32(1)),
    "large int": with_item("info", lambda v: v["info"] | {"lives": 2**63}),
    "list for tuple": with_item("state", lambda v: list(v["state"])),
    "longer tuple": with_item("state", lambda v: (*v["state"], 1)),
    "data for None": with_item("state", lambda v: (v["state"][0], 0, v["state"][2])),
    "another key": lambda v: {key.replace("done", "dune"): item for key, item in v.items()},
    "bytes for a key": lambda v: {b"done" if k == "done" else k: item for k, item in v.items()},
    "keys swapped": lambda v: {"next_obs": None} | v,
    "a key more": with_item("extra", lambda v: 1),
    "OrderedDict": OrderedDict,
}


@pytest.mark.parametrize("change", NEAR_MISSES.values(), ids=NEAR_MISSES)
def test_one_that_differs_arrives_as_it_would_alone(channel, change):
    values = [change(step(n)) if n == ALIKE else step(n) for n in range(2 * ALIKE)]
    for value in values:
        channel.send(value)
    for value, batch in zip(values, channel, strict=False):
        assert without_sender(batch.buffer) == without_sender(encode(value))
        assert_alike(batch.value, ow.Batch.from_buffer(encode(value)).value)


@dataclasses.dataclass
class Record:
    obs: object
    info: object
    id: object
    text: object
    reward: object


Point = namedtuple("Point", [field.name for field in dataclasses.fields(Record)])


@pytest.mark.parametrize("cls", [dict, OrderedDict, Record, Point])
def test_parts_are_the_same_objects_in_whatever_order_they_are_read(cls):
    parts = {"obs": np.arange(3.0), "info": {(1, "a"): step(1)["info"] | {"ids": [1] * 9}}}
    parts |= {"id": uuid.UUID(int=3), "text": "caf\u00e9", "reward": 0.5}
    message = encode(cls(**parts))
    for keys in permutations(parts, 3):
        batch = ow.Batch.from_buffer(message)
        read = {key: batch[key] for key in keys}
        assert all(batch[key] is part for key, part in read.items())
        whole = batch.value if isinstance(batch.value, dict) else {k: batch[k] for k in parts}
        assert all(whole[key] is part for key, part in read.items())
        assert_alike(batch.value, cls(**parts))
        assert not np.shares_memory(batch.copy()["obs"] if cls is dict else 0, batch["obs"])


def test_a_part_that_was_changed_before_the_value_was_read_is_stacked_as_changed():
    batch = ow.Batch.from_buffer(encode({"obs": np.zeros(6), "reward": 1.0}))
    reshape_in_place(batch["obs"])
    assert ow.stack([batch])["obs"].shape == (1, 3, 2)


def reshape_in_place(array):
    with warnings.catch_warnings(action="ignore"):
        array.shape = (3, 2)


def retype_in_place(array):
    with warnings.catch_warnings(action="ignore"):
        array.dtype = np.int32


# What a receiver may do with a value. All that these return is kept.
HABITS = [
    lambda value: None,
    lambda value: value,
    lambda value: value["obs"],
    lambda value: value["obs"][1],
    lambda value: value["info"],
    lambda value: value["state"],
    lambda value: value["state"][0],
    lambda value: value.values(),
    lambda value: memoryview(value["obs"]),
    lambda value: value.pop("obs"),
    lambda value: value.clear(),
    lambda value: value.update(obs=value.pop("obs")),
    lambda value: value.update(obs=value["next_obs"]),
    lambda value: value.update(obs=value["obs"].copy(), state=[1], info=value["state"]),
    lambda value: value.update(obs=value["obs"][::-1], reward={}),
    lambda value: value.update(extra=value),
    lambda value: value["info"].update(mask=value["info"]["mask"].view(np.uint8)),
    lambda value: reshape_in_place(value["obs"]),
    lambda value: retype_in_place(value["obs"]),
    lambda value: value["obs"].setflags(align=False),
]


def snapshot(kept):
    plain = type(kept) in (dict, tuple, np.ndarray, type(None))
    return copy.deepcopy(kept if plain else kept.tolist() if type(kept) is memoryview else [*kept])


@pytest.mark.parametrize("seed", range(3))
def test_whatever_a_receiver_keeps_or_changes_the_next_value_is_right(channel, seed):
    chance, kept = random.Random(seed), []
    for first in range(0, 600, 50):
        for n in range(first, first + 50):
            channel.send(step(n))
        for n, batch in enumerate(islice(channel, 50), first):
            assert_alike(batch.value, step(n))
            assert batch["obs"].flags.aligned
            assert not batch["obs"].flags.writeable
            if chance.random() < 0.6:
                kept.append(chance.choice(HABITS)(batch.value))
                kept[-1] = kept[-1], snapshot(kept[-1])
    for part, as_it_was in kept:
        np.testing.assert_equal(snapshot(part), as_it_was)


def test_a_weak_reference_dies_with_its_message(channel):
    for n in range(2 * ALIKE):
        channel.send(step(n))
    earlier = []
    for batch in islice(channel, 2 * ALIKE):
        assert not any(reference() is not None for reference in earlier)
        earlier.append(weakref.ref(batch["obs"]))


def test_a_batch_that_was_kept_stays_released_and_knows_of_its_views(channel):
    for n in range(2 * ALIKE):
        channel.send(step(n))
    batches, views = [], []
    for n, batch in enumerate(islice(channel, 2 * ALIKE)):
        batches.append(batch)
        views.append(batch["obs"] if n % 2 else batch["reward"])
    for n, batch in enumerate(batches[:-1]):
        with pytest.raises(ow.Released):
            _ = batch.value
        assert batch.release() == (n % 2 == 0)


def test_threads_that_wait_for_room_do_not_overwrite_each_other(cluster):
    def send(first):
        for n in range(first, first + 500):
            channel.send(step(n))

    with ow.Channel(maxsize=2) as channel, ThreadPoolExecutor(4) as threads:
        sending = threads.map(send, range(0, 2000, 500))
        numbers = []
        for batch in islice(channel, 2000):
            numbers.append(int(batch["action"]))
            assert_alike(batch.value, step(numbers[-1]))
        list(sending)
    assert sorted(numbers) == list(range(2000))


@pytest.mark.parametrize("change", ["dtype", "rows", "int for float", "a key more"])
def test_a_call_that_differs_is_not_taken_for_the_others(cluster, change):
    def plain(n):
        return {"obs": step(n)["obs"], "reward": n / 2}

    values = [NEAR_MISSES[change](plain(n)) if n == ALIKE else plain(n) for n in range(2 * ALIKE)]
    with ow.Service() as service:
        pending = [service.submit(value) for value in values]
        for value, requests in zip(values, service.requests(1), strict=False):
            assert_alike(requests.value, ow.stack([value]))
            requests.reply(requests.value["reward"])
        assert [call.result() for call in pending] == [value["reward"] for value in values]
