"""Values that change while they are being sent."""

import collections
import random
import sys
import threading

import numpy as np
import pytest
from support import run_program

from obswire._memory.native import private_buffer
from obswire._wire import native as wire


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
            got = wire.decode(wire.encode(value))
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
        wire.encode(value)


@pytest.mark.parametrize("cls", [dict, collections.OrderedDict])
def test_a_dict_that_loses_a_key_is_refused(cls):
    value = cls()
    value.update(first=meddling(lambda: value.pop("second")), second=[2])
    with pytest.raises(RuntimeError, match="changed"):
        wire.encode(value)


def test_a_column_that_is_resized_before_its_row_is_copied_is_refused():
    column = np.ones((2, 10))
    draft = wire.Unstacker(column, 2).row(1)
    column.resize((1, 10), refcheck=False)
    with pytest.raises(RuntimeError, match="changed"):
        draft.write(private_buffer(draft.size))


HELPER_PROGRAM = """
import os, time
import numpy as np, psutil
from obswire._wire.native import decode, encode

def copies_well():
    noise = np.random.default_rng(0).integers(256, size=5_000_001, dtype=np.uint8)
    return all((decode(encode(noise[at:])) == noise[at:]).all() for at in range(20))

def threads():
    return {thread.id for thread in psutil.Process().threads()}

encode(np.zeros(600_000, np.uint8))  # Arrow's memory pool may have threads of its own.
before = threads()
assert copies_well()
helpers = threads() - before
assert len(helpers) == (len(psutil.Process().cpu_affinity()) > 1)
if (child := os.fork()) == 0:
    os._exit(0 if copies_well() and len(threads()) > len(helpers) else 1)
assert os.waitpid(child, 0)[1] == 0
while helpers & threads():
    time.sleep(0.1)
"""


ONE_HELPER_PROGRAM = """
import os
import numpy as np, psutil
import obswire as ow
from obswire._memory.machine import usable_cpus
from obswire._wire.native import encode

def threads_after_large_copies():
    large = np.ones((40, 100_000), np.uint8)
    encode(large), ow.stack([large] * 2), replay.extend(large)
    return {thread.id for thread in psutil.Process().threads()}

replay, cpus = ow.ReplayBuffer(steps=80), os.sched_getaffinity(0)
encode(np.zeros(600_000, np.uint8))  # Arrow's memory pool may have threads of its own.
before = {thread.id for thread in psutil.Process().threads()}
os.sched_setaffinity(0, [min(cpus)])
assert threads_after_large_copies() <= before
os.sched_setaffinity(0, cpus)
assert len(threads_after_large_copies() - before) == (usable_cpus() > 1)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it sets the affinity, and counts threads")
def test_a_process_has_one_helper_thread_and_none_while_it_has_one_cpu():
    run_program(ONE_HELPER_PROGRAM, timeout=60)


@pytest.mark.skipif(sys.platform != "linux", reason="it forks, and counts threads")
def test_the_thread_that_helps_with_large_copies_ends_and_a_child_has_its_own():
    run_program(HELPER_PROGRAM, timeout=60)
