"""Taking arenas from a real object store."""

import contextlib
import gc
import os
import subprocess
import sys
import uuid

import numpy as np
import pytest
import ray
from support import STORE_SIZE, MiB, eventually

import obswire as ow
from obswire import _ray
from obswire._errors import CapacityError
from obswire._memory import admission
from obswire._memory.admission import add_in_flight, allocate, measure_node, record_mapping
from obswire._memory.sizing import IN_FLIGHT_PART, MIN_CAPACITY, MIN_STORE


@pytest.fixture(scope="module", autouse=True)
def new_cluster():
    """These tests count every byte, and earlier ones may have left a channel in the shared Ray."""
    ray.shutdown()


@pytest.fixture(autouse=True)
def empty_store(cluster, monkeypatch):
    """Begin with nothing pinned, and do not wait long before a refusal."""
    monkeypatch.setattr(admission, "_PATIENCE", 0.1)
    eventually(is_empty)


@pytest.fixture
def name():
    return uuid.uuid4().hex


def is_empty():
    node = measure_node()
    if node.arenas or node.store.pinned:
        gc.collect()
        return False
    return True


@pytest.mark.parametrize("size", [STORE_SIZE // 8, MIN_CAPACITY])
def test_an_arena_is_zeroed_and_counts_while_any_slice_of_it_lives(name, size):
    ref, view = allocate(name, size)
    assert view.nbytes == size
    assert not view.any()
    assert ray.get(ref).ctypes.data == view.ctypes.data
    piece = view[:8]
    del ref, view
    (arena,) = measure_node().arenas
    assert (arena.name, arena.capacity, arena.keeper) == (name, size, os.getpid())
    del piece
    assert measure_node().arenas == ()


def test_the_safe_sizes_are_accepted(name):
    assert MIN_STORE <= ow.safe_store_size() < measure_node().machine.memory.total
    capacity = ow.safe_capacity()
    assert capacity > STORE_SIZE // 2
    _, view = allocate(name, capacity)
    assert view.nbytes == capacity
    assert ow.safe_capacity() == 0


def test_in_flight_is_admitted_once(name):
    _kept = allocate(name, 20 * MiB, in_flight=10 * MiB)
    add_in_flight(name, 30 * MiB)
    add_in_flight(name, 30 * MiB)
    with pytest.raises(CapacityError, match="between nodes"):
        add_in_flight(name, 40 * MiB)
    assert measure_node().arenas[0].in_flight == 30 * MiB
    with pytest.raises(LookupError, match="keeps no arena"):
        add_in_flight("another", MiB)


def test_an_arena_counts_while_a_process_maps_it_after_its_keeper_let_go(name):
    ref, kept = allocate(name, 40 * MiB)
    view = ray.get(ref)
    forget = record_mapping(name, view)
    del kept
    with pytest.raises(CapacityError, match=rf"\[{os.getpid()}\] keep .* destroyed"):
        allocate("another", 40 * MiB)
    forget()
    forget()
    assert measure_node().arenas == ()


def test_objects_that_ray_can_spill_leave_as_much_room():
    _refs = [ray.put(np.zeros(10 * MiB, np.uint8)) for _ in range(3)]
    eventually(lambda: ow.safe_capacity() > 59 * MiB)


def test_pinned_objects_leave_less_room(name):
    ref = ray.put(np.zeros(70 * MiB, np.uint8))
    # Ray reports refs late. Once it has reported this one, no older report can follow.
    eventually(lambda: _ray.unreferenced_store_bytes(_ray.node_id()) < 30 * MiB)
    _pinned = ray.get(ref)
    del ref
    eventually(lambda: _ray.unreferenced_store_bytes(_ray.node_id()) > 30 * MiB)
    eventually(lambda: measure_node().store.pinned > 70 * MiB)
    with pytest.raises(CapacityError, match="views pin"):
        allocate(name, 40 * MiB)
    assert allocate(name, ow.safe_capacity())[1].nbytes > 10 * MiB


def test_an_arena_in_fallback_memory_is_given_back_and_refused(name, monkeypatch):
    views = [ray.get(ray.put(np.zeros(size * MiB, np.uint8))) for size in (24, 1) * 3]
    del views[::2]  # 97 MiB are free, in pieces of 25 MiB at most
    eventually(lambda: 3 * MiB < measure_node().store.pinned < 4 * MiB)

    with pytest.raises(CapacityError, match=r"41,943,040 bytes.*fallback memory") as _refusal:
        allocate(name, 40 * MiB)
    assert measure_node().arenas == ()
    eventually(lambda: measure_node().store.used < 4 * MiB)

    with monkeypatch.context() as patch:  # each fallback brings a Windows raylet nearer its end
        patch.setattr(ray, "put", lambda _: pytest.fail("it was tried again"))
        with pytest.raises(CapacityError, match="fallback memory"):
            allocate(name, 40 * MiB)
    assert allocate(name, ow.safe_capacity())[1].nbytes > 10 * MiB

    views.clear()
    eventually(is_empty)
    assert allocate(name, 40 * MiB)[1].nbytes == 40 * MiB


@pytest.mark.skipif(sys.platform != "win32", reason="only there do fallback mappings grow")
def test_a_fallback_mapping_as_large_as_the_store_is_recognised():
    inside, outside = [ray.get(ray.put(np.zeros(n * MiB, np.uint8))) for n in (20, 90)]
    assert not admission._in_fallback(inside, STORE_SIZE)
    assert admission._in_fallback(outside, STORE_SIZE)


def test_the_channel_too_many_is_refused_and_a_destroyed_one_leaves_its_room():
    with ow.Channel("35MiB") as first:
        with pytest.raises(
            CapacityError, match=r"36,700,160 bytes.* 26,\d{3},\d{3} bytes.*destroy"
        ):
            ow.Channel("35MiB")
        first.send("unharmed")
        assert first.receive().copy() == "unharmed"
    capacity = eventually(lambda: (safe := ow.safe_capacity()) > 59 * MiB and safe)
    with ow.Channel(capacity) as largest:
        assert largest.max_message_size <= capacity // IN_FLIGHT_PART
        assert ow.safe_capacity() == 0


JOB = """
import os, sys, ray
from obswire._memory import admission
from obswire._errors import CapacityError

admission._PATIENCE = 0
ray.init(sys.argv[1], log_to_driver=False)
print("ready", flush=True)
input()
try:
    kept = admission.allocate(f"job-{os.getpid()}", 25 * 2**20)
    print("admitted", flush=True)
except CapacityError:
    print("refused", flush=True)
input()
"""


def test_jobs_that_ask_at_once_share_one_limit_and_a_killed_job_gives_its_part_back():
    command = [sys.executable, "-c", JOB, ray.get_runtime_context().gcs_address]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with contextlib.ExitStack() as stack:
        jobs = [stack.enter_context(subprocess.Popen(command, **pipes)) for _ in range(3)]
        for job in jobs:
            stack.callback(job.kill)
        for job in jobs:
            assert "ready\n" in job.stdout
        for job in jobs:
            print(file=job.stdin, flush=True)
        answers = sorted(job.stdout.readline().strip() for job in jobs)
        assert answers == ["admitted", "admitted", "refused"]
        assert ow.safe_capacity() < 10 * MiB
    eventually(lambda: ow.safe_capacity() > 50 * MiB)
