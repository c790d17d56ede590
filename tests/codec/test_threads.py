"""Values that change while they are being sent."""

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
