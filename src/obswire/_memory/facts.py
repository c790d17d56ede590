"""What is known of a machine and of a node. `sizing` draws the conclusions."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Usage:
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
    memory: Usage
    shm: Usage | None = None
    cgroup: Usage | None = None
    commit: Usage | None = None
    granularity: int = 4096

    @property
    def available(self) -> int:
        """The bytes that every limit still allows."""
        return min(space.free for space in (self.memory, self.cgroup, self.commit) if space)


@dataclass(frozen=True)
class StoreFacts:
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
class ArenaEntry:
    """The memory of one channel on one node.

    Attributes:
        name: The channel's name.
        capacity: Its size.
        in_flight: Further bytes set aside for its messages to or from other nodes.
        offset: Where in the store it begins, if that is known.
        keeper: The pid of its keeper; None once only kept views hold it.
        holders: The pids of all processes that map it.
        is_kept: Whether its keeper would give it back, but for views that are kept.
    """

    name: str
    capacity: int
    in_flight: int = 0
    offset: int | None = None
    keeper: int | None = None
    holders: tuple[int, ...] = ()
    is_kept: bool = False


@dataclass(frozen=True)
class NodeFacts:
    """All that decides whether a node has room for an arena.

    Attributes:
        fell_back: The least capacity that went to fallback memory with no more pinned than now.
        alone: Whether all its channels' users are on it, so that they need no in-flight bytes.
    """

    machine: Machine
    store: StoreFacts
    arenas: tuple[ArenaEntry, ...] = ()
    fell_back: int | None = None
    alone: bool = True
