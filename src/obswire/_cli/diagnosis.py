"""What is amiss with a machine, a node or a channel, and how to fix it: pure functions."""

from collections.abc import Iterator
from dataclasses import dataclass

from obswire._memory import sizing
from obswire._memory.facts import Machine, NodeFacts
from obswire._stats import verdict
from obswire._stats.stats import Stats
from obswire._units import format_size


@dataclass(frozen=True)
class Finding:
    """A problem and its fix, in plain words."""

    problem: str
    fix: str


def of_machine(machine: Machine) -> Iterator[Finding]:
    """What keeps a new object store smaller than the machine's memory would allow."""
    limit = sizing.memory_limit(machine)
    if limit.nbytes < sizing.LEAST_MEMORY:
        yield Finding(f"Only {limit.cause}, which is too little to start Ray", limit.remedy)
    elif limit.nbytes < machine.memory.free:
        yield Finding(
            f"Only {limit.cause}, so sizes follow that and not the "
            f"{format_size(machine.memory.free)} of free memory",
            limit.remedy,
        )
    if machine.shm:
        room = sizing.store_in_shm(machine.shm)
        has = f"/dev/shm has {format_size(machine.shm.free)} free"
        if room < sizing.MIN_STORE:
            yield Finding(
                f"{has}, too little for Ray's smallest store of {format_size(sizing.MIN_STORE)}, "
                "which would be kept on disk",
                sizing.SHM_FIX,
            )
        elif room < sizing.store_in_memory(machine):
            yield Finding(f"{has}, which holds a new store to {format_size(room)}", sizing.SHM_FIX)


def of_node(node: NodeFacts) -> Iterator[Finding]:
    """What endangers or wastes a running node's object store."""
    yield from _backing(node)
    yield from _pinning(node)
    for arena in node.arenas:
        if arena.keeper is None:
            yield Finding(
                f"Channel {arena.name} is gone, but processes {list(arena.holders)} still hold "
                f"its {format_size(arena.capacity)}",
                "drop the batches and arrays that they kept from it, or keep `batch.copy()`",
            )


def of_trial(node: NodeFacts, capacity: int) -> Iterator[Finding]:
    """Why a node has no room for even one channel of this capacity, if it has none."""
    in_flight = sizing.expected_in_flight(node, capacity)
    limit = sizing.tightest_limit(node, capacity, in_flight)
    if capacity + in_flight > limit.nbytes:
        more = f", with {format_size(in_flight)} for messages between nodes," if in_flight else ""
        yield Finding(
            f"A trial of {format_size(capacity)}{more} does not fit in the "
            f"{format_size(max(0, limit.nbytes))} available: {limit.cause}",
            limit.remedy,
        )


def of_channel(name: str, stats: Stats) -> Iterator[Finding]:
    """The side that holds up a channel or a service, if one does."""
    if found := verdict.of(stats):
        yield Finding(f"{name}: {found.symptom}", found.remedy)


def _backing(node: NodeFacts) -> Iterator[Finding]:
    """Linux gives a store its memory page by page, so a store can outgrow what is there."""
    machine, store = node.machine, node.store
    if store.folder is None:
        return
    if store.folder != "/dev/shm":
        yield Finding(
            f"The object store is a file in {store.folder} and not in /dev/shm, which may be slow",
            f"{sizing.SHM_FIX}, or start Ray with a smaller `object_store_memory`",
        )
        return
    unwritten = store.size - store.resident
    limit = sizing.memory_limit(machine)
    if machine.shm:
        limit = min(limit, sizing.shm_limit(machine.shm))
    if unwritten > limit.nbytes:
        yield Finding(
            f"The object store may grow by {format_size(unwritten)}, but only {limit.cause}, "
            "so filling it would kill a process",
            f"start Ray with `object_store_memory=obswire.safe_store_size()`, or {limit.remedy}",
        )


def _pinning(node: NodeFacts) -> Iterator[Finding]:
    store = node.store
    if store.used > store.size:
        problem = f"At least {format_size(store.used - store.size)} is in Ray's fallback memory"
    elif store.pinned * 100 > store.size * sizing.CROWDED_PERCENT:
        problem = (
            f"Views pin {format_size(store.pinned)} of the object store's "
            f"{format_size(store.size)}, so Ray is close to using fallback memory"
        )
    else:
        return
    if node.machine.platform == "win32":
        problem += ", which on Windows ends with the raylet dying of error 1450 or 1455"
    yield Finding(problem, sizing.PINNED_FIX)
