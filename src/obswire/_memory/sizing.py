"""How much memory is safe to take: a pure policy over the facts in `facts`."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import NamedTuple

from obswire._errors import CapacityError
from obswire._memory.facts import ArenaEntry, Machine, NodeFacts, Usage
from obswire._units import exact_size, format_size

KiB, MiB, GiB = 2**10, 2**20, 2**30

MIN_CAPACITY = 64 * KiB
MAX_DEFAULT_CAPACITY = 256 * MiB
CHANNELS_PERCENT = 60  # of the store, for all the channels on a node
BACKLOG_PERCENT = 52  # of the store: backlogs stop here, and leave the rest to new channels
CROWDED_PERCENT = 80  # of the store: Ray starts to spill here, and cannot spill what is pinned
IN_FLIGHT_PART = 3  # a channel's in-flight bytes are its largest message: a third of it, at most
ARENA_OVERHEAD = 4 * KiB  # at most, for Ray's headers around an arena
PROCESS_MEMORY = 128 * MiB  # about what one more Ray process, such as a keeper, takes

# Ray refuses to start with a store outside these bounds.
MIN_STORE = 75 * MiB
MAX_STORE_ON_MACOS = 2 * GiB
LEAST_MEMORY = MIN_STORE + PROCESS_MEMORY
STORE_PERCENT = 30  # of the available memory, as is Ray's default
SHM_PERCENT = 90  # of the free /dev/shm: a store that asks for more shrinks itself to this

SHM_FIX = (
    "give /dev/shm more room: `docker run --shm-size=2g`, an emptyDir with `medium: Memory` on "
    "Kubernetes, or `mount -o remount,size=2G /dev/shm`"
)
CGROUP_FIX = "raise the container's memory limit (`docker run --memory`, or `limits.memory`)"
COMMIT_FIX = (
    "enlarge the page file (System Properties > Advanced > Performance > Virtual memory), "
    "or close other programs"
)
MEMORY_FIX = "close other programs, or add memory"
STORE_FIX = "start Ray with a larger `object_store_memory` (see `obswire.safe_store_size()`)"
PINNED_FIX = f"copy or drop arrays kept from `ray.get`, or {STORE_FIX}"


class Limit(NamedTuple):
    """A bound on a size, why it holds, and how to lift it."""

    nbytes: int
    cause: str
    remedy: str


def memory_limit(machine: Machine) -> Limit:
    """The tightest of the machine's limits on new memory."""
    kinds = (
        (machine.memory, "this machine's memory", MEMORY_FIX),
        (machine.cgroup, "the container's memory limit", CGROUP_FIX),
        (machine.commit, "the Windows commit limit", COMMIT_FIX),
    )
    return min(
        Limit(space.free, f"{format_size(space.free)} of {what} is free", fix)
        for space, what, fix in kinds
        if space
    )


def shm_limit(shm: Usage) -> Limit:
    """The limit on the growth of a store that is in /dev/shm."""
    return Limit(shm.free, f"{format_size(shm.free)} of /dev/shm is free", SHM_FIX)


def store_in_memory(machine: Machine) -> int:
    """The part of the machine's available memory that a store should take."""
    return machine.available * STORE_PERCENT // 100


def store_in_shm(shm: Usage) -> int:
    """The largest store that /dev/shm holds."""
    return shm.free * SHM_PERCENT // 100


def store_size(machine: Machine) -> int:
    """A size for the object store that Ray accepts and this machine can back.

    Where /dev/shm cannot hold even Ray's least store, that least size is the answer: Ray then
    keeps the store in its temp folder.
    """
    memory = memory_limit(machine)
    if memory.nbytes < LEAST_MEMORY:
        raise CapacityError(
            f"Ray's smallest object store and one process need "
            f"{exact_size(LEAST_MEMORY)}, but only {exact_size(memory.nbytes)} "
            f"are available: {memory.cause}. To fix this, {memory.remedy}."
        )
    size = store_in_memory(machine)
    if machine.shm:
        size = min(size, store_in_shm(machine.shm))
    if machine.platform == "darwin":
        size = min(size, MAX_STORE_ON_MACOS)
    return max(MIN_STORE, _round_down(size, machine))


def default_capacity(store: int) -> int:
    """How far a backlog grows a channel that names no capacity, in a store of this size."""
    return min(store // 8, MAX_DEFAULT_CAPACITY)


def channels_share(store: int) -> int:
    """The bytes of a store of this size that channels may take between them."""
    return store * CHANNELS_PERCENT // 100


def taken(node: NodeFacts) -> int:
    """The part of that share that the node's arenas have."""
    return sum(arena.capacity + ARENA_OVERHEAD + arena.in_flight for arena in node.arenas)


def admit(node: NodeFacts, capacity: int, in_flight: int = 0) -> None:
    """Raise `CapacityError` unless the node has room for a new arena and its in-flight bytes.

    A `capacity` of 0 asks for in-flight bytes alone, for an arena that the node already has.
    """
    limit = tightest_limit(node, capacity, in_flight)
    if capacity + in_flight > limit.nbytes:
        raise _refusal(capacity, in_flight, limit)


def without(node: NodeFacts, gone: Collection[ArenaEntry]) -> NodeFacts:
    """The node as it will be once these arenas have been given back."""
    store = replace(
        node.store,
        pinned=max(node.store.pinned - sum(arena.capacity for arena in gone), 0),
        pinned_objects=max(node.store.pinned_objects - len(gone), 0),
    )
    return replace(node, store=store, arenas=tuple(a for a in node.arenas if a not in gone))


def would_fit_without(node: NodeFacts, gone: Collection[ArenaEntry], capacity: int) -> bool:
    """Whether the node would have the bytes for an arena, in any pieces, if these were gone."""
    limits = _total_limits(without(node, gone), ARENA_OVERHEAD)
    return capacity <= min(node.machine.available, *(limit.nbytes for limit in limits))


def admit_backlog(node: NodeFacts, capacity: int, replacing: int) -> None:
    """Raise `CapacityError` if growing an arena to `capacity` would leave new channels no room."""
    room = node.store.size * BACKLOG_PERCENT // 100 - taken(node) + replacing
    if capacity > room:
        cause = f"backlogs may take {BACKLOG_PERCENT}% of the object store"
        raise _refusal(capacity, 0, Limit(room, cause, STORE_FIX))


def tightest_limit(node: NodeFacts, capacity: int, in_flight: int = 0) -> Limit:
    """The bound that such a request's bytes, with those in flight, must keep to."""
    limits = list(_total_limits(node, ARENA_OVERHEAD if capacity else 0))
    if capacity:
        limits += [x._replace(nbytes=x.nbytes + in_flight) for x in _piece_limits(node)]
    return min(limits)


def fallback_refusal(node: NodeFacts, capacity: int, in_flight: int) -> CapacityError:
    """The error for an arena that was admitted, but that Ray put in fallback memory."""
    piece = min(capacity // 2, _likely_piece(node))
    return _refusal(capacity, in_flight, _fragmented(piece + in_flight))


def _refusal(capacity: int, in_flight: int, limit: Limit) -> CapacityError:
    """The error for a request that is over `limit`."""
    purpose = f", {exact_size(in_flight)} of them for messages between nodes" if in_flight else ""
    smaller = "pass a smaller `capacity` (see `obswire.safe_capacity()`), or "
    return CapacityError(
        f"obswire asked for {exact_size(capacity + in_flight)} on this node{purpose}, but "
        f"{exact_size(max(0, limit.nbytes))} are available: {limit.cause}. "
        f"To fix this, {smaller if limit.nbytes >= MIN_CAPACITY else ''}{limit.remedy}."
    )


def _fragmented(largest: int) -> Limit:
    """The limit of a store that has enough bytes free, but not in one piece."""
    return Limit(
        largest,
        "pinned objects have cut the object store's free room into pieces, and obswire never "
        "uses Ray's fallback memory",
        f"create it before keeping results of `ray.get`, or {STORE_FIX}",
    )


def safe_capacity(node: NodeFacts) -> int:
    """The largest capacity that `admit` will still allow a moment from now; 0 if there is none.

    It keeps clear of what cannot be measured ahead: the memory that the keeper will take,
    where in the store the objects lie that other code has pinned, and use from other nodes.
    """
    size = min(limit.nbytes for limit in _total_limits(node, ARENA_OVERHEAD, cautious=True))
    if not node.alone:
        size = size * IN_FLIGHT_PART // (IN_FLIGHT_PART + 1)
    size = min(size, _likely_piece(node), *(limit.nbytes for limit in _piece_limits(node)))
    size = _round_down(size, node.machine)
    return size if size >= MIN_CAPACITY else 0


def expected_in_flight(node: NodeFacts, capacity: int) -> int:
    """The in-flight bytes that a channel of this capacity may come to ask for."""
    return 0 if node.alone else capacity // IN_FLIGHT_PART


def channels_that_fit(node: NodeFacts, capacity: int) -> int:
    """How many more arenas of this capacity the node has room for."""
    each = capacity + ARENA_OVERHEAD
    in_flight = expected_in_flight(node, capacity)
    room = min(limit.nbytes for limit in _total_limits(node, 0))
    if any(capacity > limit.nbytes for limit in _piece_limits(node)):
        return 0
    return max(0, min(room // (each + in_flight), sum(gap // each for gap in _gaps(node))))


def _total_limits(node: NodeFacts, overhead: int, cautious: bool = False) -> Iterator[Limit]:
    """The bounds on a request's bytes in all."""
    machine, store = node.machine, node.store
    cause = f"obswire may take {CHANNELS_PERCENT}% of the object store's {exact_size(store.size)}"
    if node.arenas:
        cause += f", and already takes {exact_size(taken(node))}"
    yield Limit(channels_share(store.size) - taken(node) - overhead, cause, _share_remedy(node))
    yield Limit(
        store.size - store.pinned - sum(arena.in_flight for arena in node.arenas) - overhead,
        f"views pin {exact_size(store.pinned)} of the object store's {exact_size(store.size)}, "
        "so Ray cannot spill them to make room",
        PINNED_FIX,
    )

    def spendable(free: int) -> int:
        return max(0, free - PROCESS_MEMORY) // 2 if cautious else free * 9 // 10

    if machine.commit:
        # Windows commits the whole store at the start, but the zeros to put are committed too.
        cause = f"{format_size(machine.commit.free)} of the Windows commit limit is free"
        yield Limit(spendable(machine.commit.free), cause, COMMIT_FIX)
    elif machine.platform == "linux":
        # Linux finds memory for a page of the store at its first write, and kills if it cannot.
        backed = max(0, store.resident - store.pinned)
        memory = memory_limit(machine)
        yield memory._replace(nbytes=backed + spendable(memory.nbytes))
        if machine.shm and store.folder == "/dev/shm":
            yield shm_limit(machine.shm)._replace(nbytes=backed + machine.shm.free - overhead)


def _share_remedy(node: NodeFacts) -> str:
    remedies = []
    if pids := sorted({pid for a in node.arenas if a.keeper is None for pid in a.holders}):
        remedies.append(f"drop the batches that processes {pids} keep of those that were destroyed")
    if any(arena.keeper is not None for arena in node.arenas):
        remedies.append("destroy one that you no longer need (`obswire doctor` lists them)")
    return ", or ".join([*remedies, STORE_FIX])


def _piece_limits(node: NodeFacts) -> Iterator[Limit]:
    """The bounds on the one piece of the store that an arena needs."""
    if any(arena.offset is not None for arena in node.arenas):
        yield Limit(
            max(_gaps(node)) - ARENA_OVERHEAD,
            "obswire's other uses leave no larger piece of the object store free",
            _share_remedy(node),
        )
    if node.fell_back is not None:
        yield _fragmented(node.fell_back // 2)


def _gaps(node: NodeFacts) -> list[int]:
    """The stretches of the store before, between and after its arenas, which never move."""
    spans = sorted((a.offset, a.offset + a.capacity) for a in node.arenas if a.offset is not None)
    ends = [0, *(end for _, end in spans)]
    starts = [*(start for start, _ in spans), node.store.size]
    return [start - end for end, start in zip(ends, starts, strict=True)]


def _likely_piece(node: NodeFacts) -> int:
    """A piece that is free wherever up to seven other pinned objects lie.

    More than that could leave only crumbs, but Ray packs them together, so they count as seven.
    """
    placed = [arena for arena in node.arenas if arena.offset is not None]
    cuts = min(7, max(0, node.store.pinned_objects - len(placed)))
    pinned = max(0, node.store.pinned - sum(arena.capacity for arena in placed)) if cuts else 0
    gaps = _gaps(node)
    piece = max((max(gaps) - pinned) // (cuts + 1), (sum(gaps) - pinned) // (cuts + len(gaps)))
    return piece - ARENA_OVERHEAD


def _round_down(size: int, machine: Machine) -> int:
    return size - size % machine.granularity
