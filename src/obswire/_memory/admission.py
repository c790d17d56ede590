"""Taking an arena from a node's object store: only what `sizing` allows, one job at a time."""

import contextlib
import dataclasses
import enum
import os
import sys
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import ray
from numpy.typing import NDArray

from obswire import _ray
from obswire._errors import CapacityError
from obswire._memory import sizing
from obswire._memory.facts import ArenaEntry, NodeFacts
from obswire._memory.ledger import Entry, Ledger, Role, remove
from obswire._memory.machine import measure_machine
from obswire._memory.mapping import mapping_of
from obswire._memory.store import measure_store, store_size
from obswire._units import exact_size

# Seconds to wait for memory that may be on its way back: a destroyed channel's processes take a
# moment to let go, and an object is pinned while Ray spills it.
_PATIENCE = 3.0
_SETTLING = 1.0
_POLL = 0.05
_LETTING_GO = 1.0  # for processes to leave an arena that has moved or ended, unless they keep views
_REPORTING = 0.25  # for Ray to report new and dropped refs; what is pinned is unsure until then

# This process's entries for in-flight bytes, with the bytes of each, by channel.
_in_flight: defaultdict[str, dict[Path, int]] = defaultdict(dict)
# When this process first saw each of the arenas that have no keeper now.
_keeperless_since: dict[tuple[str, int | None], float] = {}


class Urgency(enum.Enum):
    """How much a channel needs an arena."""

    NEEDED = enum.auto()  # it cannot work without, so admission waits a little for room
    FOR_MESSAGE = enum.auto()  # the same, but it does not wait for views: see `Pinned`
    OPTIONAL = enum.auto()  # it would only queue more, so it must leave room for new channels


class Pinned(CapacityError):
    """An arena would fit, but for views that are kept or the gaps that they have left."""


class KeptMark:
    """Tells the node whether a keeper has an arena only for the sake of kept views."""

    def __init__(self, name: str, view: NDArray[np.uint8]) -> None:
        self._entry = Entry(Role.KEPT, name, view.nbytes, _offset(view))
        self._file: Path | None = None
        self._lock = threading.Lock()

    def set(self, is_kept: bool) -> None:
        with self._lock:
            if is_kept and self._file is None:
                self._file = _ledger().add(self._entry)
            elif not is_kept and self._file is not None:
                remove(self._file)
                self._file = None


def safe_store_size() -> int:
    """Bytes that are safe for `ray.init(object_store_memory=...)` on this machine, now.

    The size is one that Ray accepts, and follows the container's memory limit, `/dev/shm`, the
    Windows commit limit and the macOS cap. This needs no running Ray, and starts none.

    Example:
        >>> ray.init(object_store_memory=ow.safe_store_size())

    Raises:
        CapacityError: There is too little memory for even Ray's smallest store.
    """
    return sizing.store_size(measure_machine())


def safe_capacity() -> int:
    """Bytes that are safe for one more channel on this node, now; 0 if none would fit.

    It counts the channels of all jobs, and reserves nothing. With several nodes it leaves room
    for messages between them. Like `ray.put`, it starts Ray if need be. On Ray Client it answers
    for a node that Ray picks.

    Example:
        >>> channel = ow.Channel(min(ow.safe_capacity(), 2**30))
    """
    _ray.ensure_started()
    if _ray.is_client():
        node = ray.get(ray.remote(num_cpus=0)(_settled_node).remote())
        return sizing.safe_capacity(dataclasses.replace(node, alone=False))
    return sizing.safe_capacity(_settled_node())


def _settled_node() -> NodeFacts:
    """This node, once what has just been destroyed or put is accounted for."""
    deadline = time.monotonic() + _SETTLING
    while any(a.keeper is None for a in _ledger().arenas()) and time.monotonic() < deadline:
        time.sleep(_POLL)
    node = measure_node()
    if node.store.pinned_objects > len(node.arenas):
        time.sleep(_REPORTING)
        node = measure_node()
    return node


def measure_node() -> NodeFacts:
    """The node that this process is on, now."""
    ledger = _ledger()
    if ledger.has_fallbacks():  # a figure that is low for a moment would make the notes lapse
        time.sleep(_REPORTING)
    store = measure_store(str(_ray.node_id()))
    alone = sum(node["Alive"] for node in ray.nodes()) == 1
    return NodeFacts(
        measure_machine(), store, ledger.arenas(), ledger.fell_back(store.pinned), alone
    )


def default_capacity() -> int:
    """How far a backlog grows a channel that names no capacity, on this node."""
    return sizing.default_capacity(store_size(str(_ray.node_id())))


def channels_share() -> int:
    """The bytes that all the channels on this node may take between them."""
    return sizing.channels_share(store_size(str(_ray.node_id())))


def is_room_wanted() -> bool:
    """Whether a channel on this node, of any job, has just been refused room that it needs."""
    return _ledger().is_room_wanted()


def allocate(
    name: str,
    capacity: int,
    *,
    in_flight: int = 0,
    urgency: Urgency = Urgency.NEEDED,
    replacing: int = 0,
    patience: float | None = None,
) -> tuple[ray.ObjectRef, NDArray[np.uint8]]:
    """Put a zeroed arena in this node's store, and return it with the view that pins it.

    The calling process is its keeper for as long as it lives and holds that view. `in_flight` is as
    in `add_in_flight`, and `replacing` is the capacity of an arena that this one will replace.
    `patience` is the seconds to wait for room, if not the usual ones.

    Raises:
        CapacityError: It does not fit, or Ray put it in fallback memory. Nothing is kept.
    """
    ledger = _ledger()
    with _admitted(ledger, capacity, in_flight, urgency, patience) as node:
        if urgency is Urgency.OPTIONAL:
            sizing.admit_backlog(node, capacity, replacing)
        ref, view = _put_zeros(capacity)
        if _in_fallback(view, node.store.size):
            del ref, view  # or the traceback would keep them
            time.sleep(_REPORTING)
            node = measure_node()
            if node.store.pinned_objects > len(node.arenas):
                # Trying again would end the same way, and on Windows that wears the raylet down.
                ledger.note_fallback(capacity, node.store.pinned)
            raise sizing.fallback_refusal(node, capacity, in_flight)
        _tie(ledger.add(Entry(Role.KEEPER, name, capacity, _offset(view))), view)
        if in_flight:
            _in_flight[name][ledger.add(Entry(Role.IN_FLIGHT, name, in_flight))] = in_flight
    return ref, view


def check_room_in_place_of(name: str, present: int, capacity: int) -> None:
    """Raise `CapacityError` unless `capacity` would fit if the arena of `present` were gone."""

    def measure() -> NodeFacts:
        node = measure_node()
        own = [arena for arena in node.arenas if arena.name == name]
        return sizing.without(node, [arena for arena in own if arena.capacity == present])

    with _admitted(_ledger(), capacity, 0, Urgency.FOR_MESSAGE, measure=measure):
        pass


def add_in_flight(name: str, nbytes: int) -> None:
    """See that the arena which this process keeps has `nbytes` for messages between nodes.

    Bytes that it already has for them count, so asking twice takes no more than asking once.

    Raises:
        CapacityError: They do not fit. The arena is as it was.
    """
    ledger = _ledger()
    own = [a for a in ledger.arenas() if a.name == name and a.keeper == os.getpid()]
    if not own:
        raise LookupError(f"this process keeps no arena named {name!r}")
    if nbytes > (admitted := sum(arena.in_flight for arena in own)):
        with _admitted(ledger, 0, nbytes - admitted, Urgency.NEEDED):
            _in_flight[name][ledger.add(Entry(Role.IN_FLIGHT, name, nbytes))] = nbytes


def in_flight_of(name: str) -> int:
    """The bytes that this process has set aside for that channel's messages."""
    return max(list(_in_flight.get(name, {}).values()), default=0)


def drop_in_flight(name: str) -> None:
    """Give back the bytes that this process set aside for that channel's messages."""
    for entry in _in_flight.pop(name, ()):
        remove(entry)


def record_mapping(name: str, view: NDArray[np.uint8]) -> Callable[[], None]:
    """Count an arena toward its node's total while this process has `view`, or a slice of it.

    Returns a function that ends the record sooner, and does nothing when called again or in a
    forked child. Neither raises: a process that cannot write the ledger goes unrecorded.
    """
    try:
        return _tie(_ledger().add(Entry(Role.VIEW, name, view.nbytes, _offset(view))), view)
    except Exception:  # no write access, or Ray was shut down by another thread
        return lambda: None


def _ledger() -> Ledger:
    # Nodes on one machine share the session folder. The id is cut short for Windows' path limit.
    return Ledger(_ray.session_dir() / "obswire" / str(_ray.node_id())[:16])


@contextlib.contextmanager
def _admitted(
    ledger: Ledger,
    capacity: int,
    in_flight: int,
    urgency: Urgency,
    patience: float | None = None,
    measure: Callable[[], NodeFacts] = lambda: measure_node(),
) -> Iterator[NodeFacts]:
    """Hold the node's lock with room for the request. Waiting for room is done unlocked."""
    started, patience = None, _PATIENCE if patience is None else patience
    while True:
        with ledger.locked():
            node = measure()
            try:
                sizing.admit(node, capacity, in_flight)
            except CapacityError as refusal:
                hopeless = capacity + in_flight >= sizing.channels_share(node.store.size)
                if hopeless or urgency is Urgency.OPTIONAL:
                    raise
                ledger.ask_for_room()
                started = started or time.monotonic()
                waited = time.monotonic() - started
                if urgency is Urgency.FOR_MESSAGE:
                    kept = _kept_arenas(node)
                    is_settled = bool(kept) or waited >= _LETTING_GO
                    if is_settled and sizing.would_fit_without(node, kept, capacity):
                        raise Pinned(*refusal.args) from None
                if waited >= patience:
                    raise
            else:
                yield node
                return
        time.sleep(_POLL)


def _kept_arenas(node: NodeFacts) -> list[ArenaEntry]:
    """Those that their keepers have marked, and those that have outlasted their keepers."""
    global _keeperless_since
    now, seen = time.monotonic(), _keeperless_since
    keeperless = [(arena.name, arena.offset) for arena in node.arenas if arena.keeper is None]
    seen = _keeperless_since = {key: seen.get(key, now) for key in keeperless}
    return [
        arena
        for arena in node.arenas
        if arena.is_kept or now - seen.get((arena.name, arena.offset), now) >= _LETTING_GO
    ]


def _put_zeros(nbytes: int) -> tuple[ray.ObjectRef, NDArray[np.uint8]]:
    try:
        ref = ray.put(np.zeros(nbytes, np.uint8))
    except (
        MemoryError,
        ray.exceptions.ObjectStoreFullError,
        ray.exceptions.OutOfDiskError,
    ) as error:
        raise CapacityError(
            f"obswire asked for {exact_size(nbytes)} on this node, but they were no longer "
            f"available: {error}\nTo fix this, pass a smaller `capacity`, or {sizing.STORE_FIX}."
        ) from None
    return ref, ref.future().result()  # `ray.get` logs a warning in any thread of an async actor


def _in_fallback(view: NDArray[np.uint8], store_bytes: int) -> bool:
    """Whether an arena lies outside the store. False where the system will not say."""
    mapping = mapping_of(view.ctypes.data)
    if mapping is None:
        return False
    # A fallback mapping holds one object, and an arena is well short of the whole store.
    if mapping.size < store_bytes * 3 // 4:
        return True
    # But on Windows each is twice the last, so it may be any size. It still holds one object,
    # at its start, whereas the store would take a second.
    if sys.platform == "win32" and view.ctypes.data - mapping.start < sizing.ARENA_OVERHEAD:
        _, neighbour = _put_zeros(64)
        return mapping_of(neighbour.ctypes.data) != mapping
    return False


def _offset(view: NDArray[np.uint8]) -> int | None:
    mapping = mapping_of(view.ctypes.data)
    return None if mapping is None else view.ctypes.data - mapping.start


def _tie(entry: Path, view: NDArray[np.uint8]) -> Callable[[], None]:
    """Remove `entry` when the memory of `view` is let go, or when the result is called."""
    while isinstance(view.base, np.ndarray):  # slices refer to this array, not to `view`
        view = view.base
    pid = os.getpid()

    def forget() -> None:
        if os.getpid() == pid:
            remove(entry)

    weakref.finalize(view, forget).atexit = False
    return forget
