"""Measuring the machine and the store, and what that relies on in Ray."""

import logging
import sys

import numpy as np
import pytest
import ray
from support import STORE_SIZE, MiB, eventually

from obswire import _ray
from obswire._memory.facts import StoreFacts, Usage
from obswire._memory.machine import available_memory, cgroup_space, measure_machine
from obswire._memory.store import measure_store

V2 = "30 25 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw"
V1 = "35 25 0:30 /docker/c1 /sys/fs/cgroup rw - cgroup cgroup rw,memory"
V1_CPU = "34 25 0:29 /docker/c1 /sys/fs/cpu rw - cgroup cgroup rw,cpu"

CGROUPS = {
    "none": ("", "", {}, None),
    "v2 without a limit": ("0::/", V2, {"memory.max": "max", "memory.current": 5}, None),
    "v2": ("0::/", V2, {"memory.max": 1000, "memory.current": 300}, Usage(1000, 700)),
    "v2 throttled": ("0::/", V2, {"memory.max": 1000, "memory.high": 800}, Usage(800, 800)),
    "v2 over its limit": ("0::/", V2, {"memory.high": 80, "memory.current": 90}, Usage(80, 0)),
    "v2 with cached files": (
        "0::/",
        V2,
        {
            "memory.max": 1000,
            "memory.current": 900,
            "memory.stat": "shmem 50\ninactive_file 400\nactive_file 100",
        },
        Usage(1000, 600),
    ),
    "v2 with the kernel's own caches": (
        "0::/",
        V2,
        {"memory.max": 8000, "memory.current": 8000, "memory.stat": "slab_reclaimable 7000"},
        Usage(8000, 7000),
    ),
    "v2 of another container": (
        "0::/ours",
        V2.replace(" / ", " /theirs "),
        {"memory.max": 1000, "memory.current": 1000},
        None,
    ),
    "v1 of another container": ("4:memory:/ours", V1, {"memory.limit_in_bytes": 1000}, None),
    "v2 in a pod that siblings fill": (
        "0::/pod/app",
        V2,
        {"pod/app/memory.max": 1000, "pod/memory.max": 2000, "pod/memory.current": 1900},
        Usage(1000, 100),
    ),
    "v1 in a container": (
        "5:cpu:/docker/c1\n4:memory:/docker/c1",
        f"{V1_CPU}\n{V1}",
        {"memory.limit_in_bytes": 1000, "memory.usage_in_bytes": 300},
        Usage(1000, 700),
    ),
    "v1 without a limit": ("4:memory:/docker/c1", V1, {"memory.limit_in_bytes": 2**63}, None),
    "v1 under a hidden parent": (
        "4:memory:/docker/c1",
        V1,
        {"memory.limit_in_bytes": 2**63, "memory.stat": "hierarchical_memory_limit 500"},
        Usage(500, 500),
    ),
}


@pytest.mark.parametrize(("own", "mounts", "files", "space"), CGROUPS.values(), ids=CGROUPS)
def test_cgroup_limits(tmp_path, own, mounts, files, space):
    tree = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": own, "proc/self/mountinfo": mounts, **tree}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert cgroup_space(physical=10_000, root=tmp_path) == space


def test_this_machine_has_the_limits_of_its_platform():
    machine = measure_machine()
    assert (machine.shm is not None) == (sys.platform == "linux")
    assert (machine.commit is not None) == (sys.platform == "win32")
    assert 0 < available_memory() <= machine.memory.total
    if machine.commit:
        assert 0 < machine.commit.free <= machine.commit.total
        assert machine.granularity == 64 * 1024


def store():
    return measure_store(_ray.node_id())


def unreferenced():
    return _ray.unreferenced_store_bytes(_ray.node_id())


def test_a_view_pins_an_object_and_a_ref_does_not(cluster):
    size = 40 * MiB
    ref = ray.put(np.zeros(size, np.uint8))
    eventually(lambda: unreferenced() < STORE_SIZE - size and store().pinned < size)
    assert store().used >= size
    view = ray.get(ref)
    eventually(lambda: store().pinned >= size)
    del ref
    eventually(lambda: unreferenced() > STORE_SIZE - size)
    kept = store()
    assert kept.pinned >= size
    assert kept.pinned_objects >= 1
    del view
    eventually(lambda: store().pinned <= kept.pinned - size)
    assert store().size == STORE_SIZE
    if sys.platform == "linux":
        assert store().folder is not None
        assert size <= store().resident <= STORE_SIZE + MiB


@pytest.mark.parametrize("level", [logging.DEBUG, logging.CRITICAL])
def test_counters_are_read_at_any_log_level_and_log_nothing(cluster, caplog, monkeypatch, level):
    logger = ray._raylet.logger
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    caplog.set_level(level, logger.name)
    assert _ray.store_counters()["capacity"] == STORE_SIZE
    assert "Plasma" not in caplog.text
    assert ray._raylet.logger is logger


def test_a_ray_without_counters_still_gives_the_stores_size(cluster, monkeypatch):
    monkeypatch.setattr(_ray, "store_counters", dict)
    measured = store()
    assert measured == StoreFacts(STORE_SIZE, folder=measured.folder, resident=measured.resident)
