"""What this machine and this node's object store measure. `_sizing` draws the conclusions."""

import contextlib
import ctypes
import mmap
import re
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import psutil
import ray

from obswire import _ray


@dataclass(frozen=True)
class Space:
    """The bytes of something that can run out."""

    total: int
    free: int


@dataclass(frozen=True)
class Machine:
    """The limits on this process's memory. One that does not apply here is None.

    Attributes:
        platform: As `sys.platform`.
        memory: Physical memory.
        shm: `/dev/shm`, where Ray puts its store on Linux.
        cgroup: The tightest limits of this process's control group and those above it.
        commit: The Windows commit limit: memory plus page files.
        granularity: The unit in which the system maps memory.
    """

    platform: str
    memory: Space
    shm: Space | None = None
    cgroup: Space | None = None
    commit: Space | None = None
    granularity: int = 4096

    @property
    def available(self) -> int:
        """The bytes that every limit still allows."""
        return min(space.free for space in (self.memory, self.cgroup, self.commit) if space)


@dataclass(frozen=True)
class Store:
    """One node's object store.

    Attributes:
        size: Its capacity.
        used: The bytes of all its objects, those in fallback memory too.
        pinned: The part of `used` that Ray cannot spill or evict, since a process has a view.
            A new object counts too, until Ray has reported its ref.
        pinned_objects: How many objects that is, at most.
        folder: Where its file is. Known only on Linux, to the user that runs the node.
        resident: How much of that file has been written to, and so already has its memory.
    """

    size: int
    used: int = 0
    pinned: int = 0
    pinned_objects: int = 0
    folder: str | None = None
    resident: int = 0


@dataclass(frozen=True)
class Arena:
    """The memory of one channel on one node.

    Attributes:
        name: The channel's name.
        capacity: Its size.
        transit: Further bytes set aside for its messages to or from other nodes.
        offset: Where in the store it begins, if that is known.
        keeper: The pid of its keeper; None once only kept views hold it.
        holders: The pids of all processes that map it.
    """

    name: str
    capacity: int
    transit: int = 0
    offset: int | None = None
    keeper: int | None = None
    holders: tuple[int, ...] = ()


@dataclass(frozen=True)
class Node:
    """All that decides whether a node has room for an arena.

    Attributes:
        fell_back: The least capacity that went to fallback memory with no more pinned than now.
        alone: Whether all its channels' users are on it, so that they need no transit bytes.
    """

    machine: Machine
    store: Store
    arenas: tuple[Arena, ...] = ()
    fell_back: int | None = None
    alone: bool = True


def measure_machine() -> Machine:
    """This machine, now. Needs no Ray."""
    memory = psutil.virtual_memory()
    linux = sys.platform == "linux"
    return Machine(
        platform=sys.platform,
        memory=Space(memory.total, memory.available),
        shm=_shm() if linux else None,
        cgroup=cgroup_space(memory.total) if linux else None,
        commit=_commit(),
        granularity=mmap.ALLOCATIONGRANULARITY,
    )


def available_memory() -> int:
    """The bytes that this process may still take, within its cgroups and the commit limit."""
    return measure_machine().available


def measure_store(node_id: str) -> Store:
    """The store of the node that this process is on, now."""
    count = _ray.store_counters()
    declared = next(
        int(node["Resources"]["object_store_memory"])
        for node in ray.nodes()
        if node["NodeID"] == node_id
    )
    in_use, spillable = count.get("bytes in use", 0), count.get("bytes spillable", 0)
    # The store calls "spillable" whatever has one holder, and takes that to be the raylet. But an
    # object that has lost its last ref is held by a view instead, as a learner's kept frames are.
    referenced = declared - _ray.unreferenced_store_bytes(node_id)
    kept = min(spillable, max(0, in_use - referenced))
    spillable_objects = 0 if kept else count.get("objects spillable", 0)
    folder, resident = _store_file(node_id) if sys.platform == "linux" else (None, 0)
    return Store(
        size=count.get("capacity", declared),  # it shrinks to fit /dev/shm, and tells nobody
        used=in_use + count.get("bytes evictable", 0),
        pinned=in_use - spillable + kept,
        pinned_objects=count.get("objects in use", 0) - spillable_objects,
        folder=folder,
        resident=resident,
    )


def _store_file(node_id: str) -> tuple[str | None, int]:
    """The folder and the written bytes of the unlinked file that the raylet keeps the store in."""
    files = []
    for pid in psutil.pids():
        process = Path("/proc", str(pid))
        if _read(process / "comm") == "raylet" and node_id in _read(process / "cmdline"):
            with contextlib.suppress(OSError):
                files += sorted((process / "fd").iterdir(), key=lambda fd: int(fd.name))
    for fd in files:  # fallback files are named alike, but were opened later
        with contextlib.suppress(OSError):
            target = fd.readlink()
            if re.fullmatch(r"plasma\w{6} \(deleted\)", target.name):
                return str(target.parent), fd.stat().st_blocks * 512
    return None, 0


def _shm() -> Space:
    try:
        usage = shutil.disk_usage("/dev/shm")
    except OSError:
        return Space(0, 0)
    return Space(usage.total, usage.free)


class _MemoryStatus(ctypes.Structure):
    """Windows' MEMORYSTATUSEX."""

    _fields_ = (
        ("length", ctypes.c_uint32),
        ("load", ctypes.c_uint32),
        ("physical", ctypes.c_uint64 * 2),
        ("commit", ctypes.c_uint64 * 2),  # ullTotalPageFile, ullAvailPageFile
        ("virtual", ctypes.c_uint64 * 3),
    )


def _commit() -> Space | None:
    if sys.platform == "win32":
        status = _MemoryStatus(length=ctypes.sizeof(_MemoryStatus))
        if not ctypes.windll.kernel32.GlobalMemoryStatusEx(ctypes.byref(status)):
            raise ctypes.WinError()
        return Space(*status.commit)
    return None


def cgroup_space(physical: int, root: Path = Path("/")) -> Space | None:
    """The least limit and the least room among this process's cgroups, v1 or v2.

    The two may come from different levels: siblings can fill a parent whose limit is larger.
    A limit of `physical` bytes or more is no limit.
    """
    levels = [level for group in _cgroups(root) if (level := _cgroup_level(group, physical))]
    if not levels:
        return None
    return Space(min(level.total for level in levels), min(level.free for level in levels))


def _cgroups(root: Path) -> Iterator[Path]:
    """The folders of this process's memory cgroup and of every ancestor that it can see."""
    own = {}
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _read(root / "proc/self/mountinfo").splitlines():
        mount, _, source = line.partition(" - ")
        kind, *_, options = source.split(" ")
        if kind not in own or (kind == "cgroup" and "memory" not in options.split(",")):
            continue
        subtree, mount_point = map(_unescape, mount.split(" ")[3:5])
        # A container is shown only its own subtree, under a name that may not match.
        inside = own[kind].is_relative_to(subtree) and ".." not in own[kind].parts
        group = own[kind].relative_to(subtree) if inside else PurePosixPath()
        yield from (root / mount_point.lstrip("/") / level for level in (group, *group.parents))


def _cgroup_level(group: Path, physical: int) -> Space | None:
    stat = dict(re.findall(r"(\w+) (\d+)", _read(group / "memory.stat")))
    # Past memory.high a group is throttled to a crawl. The statistic covers hidden v1 ancestors.
    files = ("memory.max", "memory.high", "memory.limit_in_bytes")
    limits = [*(_read(group / name) for name in files), stat.get("hierarchical_memory_limit", "")]
    limit = min((int(text) for text in limits if text.isdigit()), default=physical)
    if limit >= physical:
        return None
    usage = int(_read(group / "memory.current") or _read(group / "memory.usage_in_bytes") or 0)
    # The kernel drops cached files before it kills anything. In v1, "total_" adds the children.
    cache = sum(
        int(stat.get(f"total_{key}", stat.get(key, 0))) for key in ("inactive_file", "active_file")
    )
    return Space(limit, max(0, limit - max(0, usage - cache)))


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), field)


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape").strip()
    except OSError:
        return ""
