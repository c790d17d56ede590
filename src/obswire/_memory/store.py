"""Measuring the object store of the node that this process is on."""

import contextlib
import functools
import re
import sys
from pathlib import Path

import psutil
import ray

from obswire import _ray
from obswire._memory.facts import StoreFacts
from obswire._memory.machine import read_if_there


@functools.cache
def store_size(node_id: str) -> int:
    """The capacity of the store of the node that this process is on."""
    return measure_store(node_id).size


@functools.cache
def _declared_size(node_id: str) -> int:
    (node,) = (node for node in ray.nodes() if node["NodeID"] == node_id)
    return int(node["Resources"]["object_store_memory"])


def measure_store(node_id: str) -> StoreFacts:
    """The store of the node that this process is on, now."""
    count = _ray.store_counters()
    declared = _declared_size(node_id)
    in_use, spillable = count.get("bytes in use", 0), count.get("bytes spillable", 0)
    # The store calls "spillable" whatever has one holder, and takes that to be the raylet. But an
    # object that has lost its last ref is held by a view instead, as a learner's kept frames are.
    referenced = declared - _ray.unreferenced_store_bytes(node_id)
    kept = min(spillable, max(0, in_use - referenced))
    spillable_objects = 0 if kept else count.get("objects spillable", 0)
    folder, resident = _store_file(node_id) if sys.platform == "linux" else (None, 0)
    return StoreFacts(
        size=count.get("capacity", declared),  # it may have shrunk to fit /dev/shm
        used=in_use + count.get("bytes evictable", 0),
        pinned=in_use - spillable + kept,
        pinned_objects=count.get("objects in use", 0) - spillable_objects,
        folder=folder,
        resident=resident,
    )


def _store_file(node_id: str) -> tuple[str | None, int]:
    """The folder and the written bytes of the unlinked file that the raylet keeps the store in."""
    if (descriptor := _store_descriptor(node_id)) is not None:
        with contextlib.suppress(OSError):
            return str(descriptor.readlink().parent), descriptor.stat().st_blocks * 512
    return None, 0


@functools.cache
def _store_descriptor(node_id: str) -> Path | None:
    files = []
    for process in (Path("/proc", str(pid)) for pid in psutil.pids()):
        is_raylet = read_if_there(process / "comm") == "raylet"
        if is_raylet and node_id in read_if_there(process / "cmdline"):
            with contextlib.suppress(OSError):
                files += sorted((process / "fd").iterdir(), key=lambda fd: int(fd.name))
    for fd in files:  # fallback files are named alike, but were opened later
        with contextlib.suppress(OSError):
            if re.fullmatch(r"plasma\w{6} \(deleted\)", fd.readlink().name):
                return fd
    return None
