"""Measuring this machine's memory: what is free, and what the system lets a process take."""

import ctypes
import math
import mmap
import os
import re
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

from obswire._memory.facts import Machine, Usage


def measure_machine() -> Machine:
    """This machine, now. Needs no Ray."""
    memory = psutil.virtual_memory()
    linux = sys.platform == "linux"
    return Machine(
        platform=sys.platform,
        memory=Usage(memory.total, memory.available),
        shm=_shm() if linux else None,
        cgroup=cgroup_space(memory.total) if linux else None,
        commit=_commit(),
        granularity=mmap.ALLOCATIONGRANULARITY,
    )


def available_memory() -> int:
    """The bytes that this process may still take, within its cgroups and the commit limit."""
    return measure_machine().available


def usable_cpus(root: Path = Path("/")) -> int:
    """How many CPUs this process may keep busy, by its affinity and its quota.

    Ray's count ignores the affinity, and any quota but a container's own.
    """
    affinity = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return int(min(affinity, cpu_quota(root)))


def cpu_quota(root: Path = Path("/")) -> float:
    """The fewest whole CPUs that one of this process's cgroups allows it, which is at least 1."""
    limits = [math.inf]
    for group in cgroups("cpu", root):
        files = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")  # v2's has both numbers
        quota_and_period = " ".join(read_if_there(group / name) for name in files).split()
        if len(quota_and_period) == 2 and quota_and_period[0].isdigit():
            limits.append(int(quota_and_period[0]) // int(quota_and_period[1]))
    return max(min(limits), 1)


def _shm() -> Usage:
    try:
        usage = shutil.disk_usage("/dev/shm")
    except OSError:
        return Usage(0, 0)
    return Usage(usage.total, usage.free)


class _MemoryStatus(ctypes.Structure):
    """Windows' MEMORYSTATUSEX."""

    _fields_ = (
        ("length", ctypes.c_uint32),
        ("load", ctypes.c_uint32),
        ("physical", ctypes.c_uint64 * 2),
        ("commit", ctypes.c_uint64 * 2),  # ullTotalPageFile, ullAvailPageFile
        ("virtual", ctypes.c_uint64 * 3),
    )


def _commit() -> Usage | None:
    if sys.platform == "win32":
        status = _MemoryStatus(length=ctypes.sizeof(_MemoryStatus))
        if not ctypes.windll.kernel32.GlobalMemoryStatusEx(ctypes.byref(status)):
            raise ctypes.WinError()
        return Usage(*status.commit)
    return None


def cgroup_space(physical: int, root: Path = Path("/")) -> Usage | None:
    """The least limit and the least room among this process's cgroups, v1 or v2.

    The two may come from different levels: siblings can fill a parent whose limit is larger.
    A limit of `physical` bytes or more is no limit.
    """
    levels = [
        level for group in cgroups("memory", root) if (level := _cgroup_level(group, physical))
    ]
    if not levels:
        return None
    return Usage(min(level.total for level in levels), min(level.free for level in levels))


def cgroups(controller: str, root: Path) -> Iterator[Path]:
    """The folders of this process's cgroup for a controller, and of each ancestor that it sees."""
    own = {}
    for line in read_if_there(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in read_if_there(root / "proc/self/mountinfo").splitlines():
        mount, _, source = line.partition(" - ")
        kind, *_, options = source.split(" ")
        if kind not in own or (kind == "cgroup" and controller not in options.split(",")):
            continue
        subtree, mount_point = map(_unescape, mount.split(" ")[3:5])
        # A mount shows one subtree, which may be another container's.
        if not own[kind].is_relative_to(subtree) or ".." in own[kind].parts:
            continue
        group = own[kind].relative_to(subtree)
        yield from (root / mount_point.lstrip("/") / level for level in (group, *group.parents))


def _cgroup_level(group: Path, physical: int) -> Usage | None:
    stat = dict(re.findall(r"(\w+) (\d+)", read_if_there(group / "memory.stat")))
    # Past memory.high a group is throttled to a crawl. The statistic covers hidden v1 ancestors.
    files = ("memory.max", "memory.high", "memory.limit_in_bytes")
    limits = [
        *(read_if_there(group / name) for name in files),
        stat.get("hierarchical_memory_limit", ""),
    ]
    limit = min((int(text) for text in limits if text.isdigit()), default=physical)
    if limit >= physical:
        return None
    usage = int(
        read_if_there(group / "memory.current")
        or read_if_there(group / "memory.usage_in_bytes")
        or 0
    )
    # The kernel drops its caches before it kills anything. In v1, "total_" adds the children.
    caches = ("inactive_file", "active_file", "slab_reclaimable")
    cache = sum(int(stat.get(f"total_{key}", stat.get(key, 0))) for key in caches)
    return Usage(limit, max(0, limit - max(0, usage - cache)))


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), field)


def read_if_there(path: Path) -> str:
    """The text of one of the kernel's files, or "" if this process cannot read it."""
    try:
        return path.read_text(errors="surrogateescape").strip()
    except OSError:
        return ""
