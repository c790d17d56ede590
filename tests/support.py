"""Helpers that several test modules share."""

import contextlib
import gc
import itertools
import subprocess
import sys
import textwrap
import time
from importlib.metadata import version

import numpy as np
import pytest
import ray

from obswire._client.keeper_calls import OwnerCalls
from obswire._client.rpc import KeeperClient
from obswire._errors import Broken
from obswire._keepers.pool import keepers, live_channels
from obswire._shm.waiting import Expired, run

MiB = 2**20
STORE_SIZE = 100 * MiB
RAY_VERSION = tuple(map(int, version("ray").split(".")[:2]))
HAS_NUMPY_2 = np.lib.NumpyVersion(np.__version__) >= "2.0.0"
needs_numpy_2 = pytest.mark.skipif(not HAS_NUMPY_2, reason="the sample has a pickle of numpy 2's")


def eventually(condition, within=10.0):
    """Wait until `condition()` is true, and return what it gave."""
    deadline = time.monotonic() + within
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {within} s"
        time.sleep(0.01)
    return result


def start_shared_ray():
    if not ray.is_initialized():
        ray.init("local", num_cpus=4, object_store_memory=STORE_SIZE, include_dashboard=False)


@contextlib.contextmanager
def no_channel_left_alive(has_failed):
    """Fail if a channel, a `Latest` or a service that the block has made outlives it.

    Those are then destroyed, so that the next test has the store to itself. A test that
    `has_failed()` is not failed again, since its traceback keeps its handles.
    """

    def left():
        return set(live_channels() if ray.is_initialized() else ()) - before

    before = set()
    before = left()
    yield
    deadline = time.monotonic() + 20
    while (alive := left()) and not has_failed() and time.monotonic() < deadline:
        gc.collect()  # a traceback that the test looked at may refer to a handle
        time.sleep(0.05)
    for title, keeper in itertools.product(alive, keepers() if alive else ()):
        with contextlib.suppress(Broken, Expired):
            run(KeeperClient(keeper, title.split()[0]).ask(OwnerCalls.destroy).result(20))
    assert has_failed() or not alive, f"the test has left these alive: {alive}"


def run_python(*args, timeout=240):
    """Run a fresh Python that must succeed, and return what it printed."""
    done = subprocess.run(
        [sys.executable, *map(str, args)], capture_output=True, text=True, timeout=timeout
    )
    assert done.returncode == 0, f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done.stdout


def run_program(source, *args, timeout=240):
    """Run `source` in a fresh Python, for tests that need a Ray of their own."""
    return run_python("-c", textwrap.dedent(source), *args, timeout=timeout)
