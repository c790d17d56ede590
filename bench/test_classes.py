"""A control step in the classes that users send, through a channel in one process."""

import collections
import dataclasses
import enum

import numpy as np
import pytest
from messages import step

import obswire as ow


def as_in_a_script(cls):
    """Classes of a script or a notebook travel whole in each message, which is the dearer case."""
    cls.__module__ = "__main__"
    return cls


def a_namedtuple(value):
    return as_in_a_script(collections.namedtuple("Transition", value))(**value)


def a_dataclass(value):
    return as_in_a_script(dataclasses.make_dataclass("Transition", value))(**value)


def with_an_enum(value):
    return value | {"phase": as_in_a_script(enum.Enum("Phase", "EXPLORE EXPLOIT")).EXPLORE}


def with_a_tensor(value):
    return value | {"obs": pytest.importorskip("torch").from_numpy(value["obs"])}


FORMS = {
    "dict": dict,
    "namedtuple": a_namedtuple,
    "dataclass": a_dataclass,
    "OrderedDict": collections.OrderedDict,
    "with an enum": with_an_enum,
    "with a tensor": with_a_tensor,
    "with a set": lambda value: value | {"legal": {1, 2, 3}},
    "with a pickled leaf": lambda value: value | {"window": range(3)},
}


@pytest.mark.parametrize("form", FORMS)
def test_classes(harness, cluster, form):
    value = FORMS[form](step())
    with ow.Channel() as channel:
        send, batches = channel.send, iter(channel)

        def run(count):
            for _ in range(count):
                send(value)
                received = next(batches).value
            return received

        assert repr(run(1)) == repr(value)
        harness.time(f"classes/{form}", "obswire", run)


@pytest.mark.parametrize("peer", ["Sequences", "dict"])
def test_sequences(harness, cluster, peer):
    """A recurrent rollout is built, sent and read."""
    steps, state = ow.stack([step()] * 32), {key: np.zeros((4, 256), np.float32) for key in "hc"}
    make, lengths = ow.Sequences if peer == "Sequences" else dict, np.full(4, 8)
    with ow.Channel() as channel:
        send, batches = channel.send, iter(channel)

        def run(count):
            for _ in range(count):
                send(make(steps=steps, state=state, seq_lens=lengths))
                received = next(batches).value
            return received

        assert type(run(1)) is make
        harness.time("sequences/rollout", peer, run)
