"""Values that change while they are being sent."""

import collections
import random
import sys
import threading

import numpy as np
import pytest

from obswire._codec import native as codec


@pytest.fixture
def eager_switching():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


def test_a_freed_address_is_never_taken_for_a_repeat(eager_switching):
    time = np.datetime64(1, "s")
    value = {key: [key, time] for key in range(3000)}
    keys, done = list(value), threading.Event()

    def rebind():
        chance = random.Random(0)
        while not done.is_set():
            chance.shuffle(keys)
            for key in keys:
                value[key] = [key, time]

    thread = threading.Thread(target=rebind)
    thread.start()
    try:
        for _ in range(5):
            got = codec.decode(codec.encode(value))
            assert got == {key: [key, time] for key in range(3000)}
    finally:
        done.set()
        thread.join()


def meddling(change):
    """A value that calls `change` from inside the packer, where another thread could run."""

    class Point(collections.namedtuple("Point", "x")):
        __dict__ = property(lambda _: change() and None)

    return Point(1)


@pytest.mark.parametrize("change", [list.clear, lambda items: items.insert(0, None)])
def test_a_list_that_changes_size_is_refused(change):
    value = []
    value += [meddling(lambda: change(value)), [1], [2]]
    with pytest.raises(RuntimeError, match="changed"):
        codec.encode(value)


@pytest.mark.parametrize("cls", [dict, collections.OrderedDict])
def test_a_dict_that_loses_a_key_is_refused(cls):
    value = cls()
    value.update(first=meddling(lambda: value.pop("second")), second=[2])
    with pytest.raises(RuntimeError, match="changed"):
        codec.encode(value)


def test_a_column_that_is_resized_before_its_row_is_copied_is_refused():
    column = np.ones((2, 10))
    draft = codec.Unstacker(column, 2).row(1)
    column.resize((1, 10), refcheck=False)
    with pytest.raises(RuntimeError, match="changed"):
        draft.write(codec.private_buffer(draft.size))
