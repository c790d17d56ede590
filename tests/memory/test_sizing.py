"""The sizing policy, as tables of facts and answers."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from machines import LINUX, MACOS, WINDOWS, free
from ray._private import ray_constants

from obswire._errors import CapacityError
from obswire._memory import sizing
from obswire._memory.facts import ArenaEntry, NodeFacts, StoreFacts
from obswire._memory.sizing import ARENA_OVERHEAD, MIN_CAPACITY, GiB, KiB, MiB

STORE = StoreFacts(100 * MiB)
IN_SHM = StoreFacts(1000 * MiB, folder="/dev/shm")


def arena(capacity, offset=None, in_flight=0, keeper=1):
    return ArenaEntry("a", capacity, in_flight, offset, keeper, holders=(1, 2))


def test_the_bounds_on_a_store_are_rays():
    assert ray_constants.OBJECT_STORE_MINIMUM_MEMORY_BYTES == sizing.MIN_STORE
    assert ray_constants.MAC_DEGRADED_PERF_MMAP_SIZE_LIMIT == sizing.MAX_STORE_ON_MACOS


@pytest.mark.parametrize(
    ("machine", "size"),
    [
        pytest.param(LINUX, 3 * GiB, id="linux"),
        pytest.param(replace(LINUX, shm=free(1000 * MiB)), 900 * MiB, id="small shm"),
        pytest.param(replace(LINUX, shm=free(64 * MiB)), 75 * MiB, id="docker's shm"),
        pytest.param(replace(LINUX, shm=free(0)), 75 * MiB, id="no shm"),
        pytest.param(replace(LINUX, cgroup=free(1000 * MiB)), 300 * MiB, id="container"),
        pytest.param(replace(LINUX, cgroup=free(12 * GiB)), 3 * GiB, id="roomy container"),
        pytest.param(replace(LINUX, cgroup=free(210 * MiB)), 75 * MiB, id="tiny container"),
        pytest.param(WINDOWS, 3 * GiB, id="windows"),
        pytest.param(replace(WINDOWS, commit=free(1000 * MiB)), 300 * MiB, id="small page file"),
        pytest.param(replace(WINDOWS, commit=free(GiB)), 4915 * 64 * KiB, id="granularity"),
        pytest.param(MACOS, 2 * GiB, id="macos cap"),
        pytest.param(replace(MACOS, memory=free(5 * GiB)), 1536 * MiB, id="small mac"),
    ],
)
def test_store_size(machine, size):
    assert sizing.store_size(machine) == size


@pytest.mark.parametrize(
    ("machine", "remedy"),
    [
        (replace(LINUX, cgroup=free(100 * MiB)), "docker run --memory"),
        (replace(WINDOWS, commit=free(100 * MiB)), "page file"),
        (replace(MACOS, memory=free(100 * MiB)), "add memory"),
    ],
)
def test_too_little_memory_for_any_store(machine, remedy):
    with pytest.raises(CapacityError, match=f"212,860,928 bytes.*104,857,600 bytes.*{remedy}"):
        sizing.store_size(machine)


@pytest.mark.parametrize(("store", "capacity"), [(80 * MiB, 10 * MiB), (64 * GiB, 256 * MiB)])
def test_default_capacity(store, capacity):
    assert sizing.default_capacity(store) == capacity


LIMITS = {
    "linux": (NodeFacts(LINUX, STORE), 60 * MiB - 4 * KiB, "60%.*object_store_memory"),
    "windows": (NodeFacts(WINDOWS, STORE), 60 * MiB - 4 * KiB, "60%.*object_store_memory"),
    "macos": (NodeFacts(MACOS, STORE), 60 * MiB - 4 * KiB, "60%.*object_store_memory"),
    "other channels and their in_flight": (
        NodeFacts(LINUX, STORE, (arena(20 * MiB, in_flight=10 * MiB),)),
        30 * MiB - 8 * KiB,
        "already takes 31,461,376 bytes.*destroy one",
    ),
    "a destroyed channel's kept views": (
        NodeFacts(LINUX, STORE, (arena(50 * MiB, keeper=None),)),
        10 * MiB - 8 * KiB,
        r"drop the batches.*\[1, 2\]",
    ),
    "objects that can be spilled": (
        NodeFacts(WINDOWS, replace(STORE, used=95 * MiB)),
        60 * MiB - 4 * KiB,
        "60%",
    ),
    "pinned objects": (
        NodeFacts(WINDOWS, replace(STORE, used=80 * MiB, pinned=80 * MiB, pinned_objects=1)),
        20 * MiB - 4 * KiB,
        "views pin 83,886,080 bytes.*kept from `ray.get`",
    ),
    "a channel in the middle": (
        NodeFacts(LINUX, STORE, (arena(2 * MiB, offset=50 * MiB),)),
        50 * MiB - 4 * KiB,
        "no larger piece",
    ),
    "an earlier fallback": (NodeFacts(WINDOWS, STORE, fell_back=40 * MiB), 20 * MiB, "fallback"),
    "the commit limit": (
        NodeFacts(replace(WINDOWS, commit=free(50 * MiB)), STORE),
        45 * MiB,
        "commit limit.*page file",
    ),
    "a container": (
        NodeFacts(replace(LINUX, cgroup=free(100 * MiB)), IN_SHM),
        90 * MiB,
        "container.*--memory",
    ),
    "a container, with store pages that have memory already": (
        NodeFacts(replace(LINUX, cgroup=free(100 * MiB)), replace(IN_SHM, resident=200 * MiB)),
        290 * MiB,
        "container",
    ),
    "shm that others filled": (
        NodeFacts(replace(LINUX, shm=free(64 * MiB)), IN_SHM),
        64 * MiB - 4 * KiB,
        "/dev/shm.*--shm-size",
    ),
    "small shm, but the store is on disk": (
        NodeFacts(replace(LINUX, shm=free(MiB)), replace(STORE, folder="/tmp")),
        60 * MiB - 4 * KiB,
        "60%",
    ),
}


@pytest.mark.parametrize(("node", "most", "words"), LIMITS.values(), ids=LIMITS)
def test_a_refusal_gives_the_bytes_asked_for_those_available_and_the_remedy(node, most, words):
    sizing.admit(node, most)
    with pytest.raises(CapacityError, match=f"{most + 1:,} bytes.* {most:,} bytes.*{words}"):
        sizing.admit(node, most + 1)


def test_in_flight_bytes_count_toward_the_share_but_need_no_piece():
    node = NodeFacts(LINUX, STORE, fell_back=40 * MiB)
    sizing.admit(node, 20 * MiB, in_flight=30 * MiB)
    sizing.admit(node, 0, in_flight=60 * MiB)
    with pytest.raises(CapacityError, match=r"41,943,040 bytes .* of them for messages between"):
        sizing.admit(node, 20 * MiB, in_flight=40 * MiB)


def test_a_full_node_does_not_advise_a_smaller_capacity():
    node = NodeFacts(LINUX, STORE, (arena(60 * MiB),))
    assert sizing.safe_capacity(node) == 0
    with pytest.raises(CapacityError, match=" 0 bytes are available") as refusal:
        sizing.admit(node, MIN_CAPACITY)
    assert "smaller" not in str(refusal.value)


@pytest.mark.parametrize(
    ("node", "capacity"),
    [
        (NodeFacts(LINUX, STORE), 60 * MiB - 4 * KiB),
        (NodeFacts(WINDOWS, STORE), 60 * MiB - 64 * KiB),
        (NodeFacts(MACOS, STORE), 60 * MiB - 16 * KiB),
        (NodeFacts(LINUX, STORE, alone=False), 45 * MiB - 4 * KiB),
        (NodeFacts(replace(LINUX, cgroup=free(328 * MiB)), IN_SHM), 100 * MiB),
        (NodeFacts(replace(WINDOWS, commit=free(168 * MiB)), STORE), 20 * MiB),
        (NodeFacts(LINUX, replace(STORE, pinned=20 * MiB, pinned_objects=3)), 20 * MiB - 4 * KiB),
    ],
)
def test_safe_capacity(node, capacity):
    assert sizing.safe_capacity(node) == capacity


@st.composite
def nodes(draw):
    spaces = st.integers(0, 4 * GiB).map(free)
    machine = draw(
        st.builds(replace, st.just(LINUX), shm=spaces, cgroup=st.none() | spaces)
        | st.builds(replace, st.just(WINDOWS), commit=spaces)
        | st.just(MACOS)
    )
    size = draw(st.integers(75 * MiB, 4 * GiB))
    part = st.integers(MIN_CAPACITY, size // 8)
    arenas = tuple(arena(draw(part), n * size // 4) for n in draw(st.sets(st.integers(0, 3))))
    others = draw(st.integers(0, 4))
    pinned = sum(a.capacity for a in arenas) + others * draw(part)
    store = StoreFacts(size, pinned, pinned, len(arenas) + others, "/dev/shm", pinned)
    return NodeFacts(machine, store, arenas, draw(st.none() | part), alone=draw(st.booleans()))


@given(nodes())
def test_a_safe_capacity_is_admitted_and_leaves_two_fifths_of_the_store(node):
    if capacity := sizing.safe_capacity(node):
        sizing.admit(node, capacity, in_flight=0 if node.alone else capacity // 3)
        assert capacity % node.machine.granularity == 0
        assert sizing.taken(node) + capacity <= node.store.size * 0.6


@pytest.mark.parametrize("machine", [LINUX, WINDOWS, MACOS])
@pytest.mark.parametrize("capacity", [MiB, 10 * MiB, 25 * MiB, 60 * MiB])
@pytest.mark.parametrize("alone", [True, False])
def test_as_many_channels_fit_as_would_be_admitted(machine, capacity, alone):
    node = NodeFacts(machine, STORE, alone=alone)
    in_flight = 0 if alone else capacity // 3
    for index in range(sizing.channels_that_fit(node, capacity)):
        sizing.admit(node, capacity, in_flight)
        added = arena(capacity, index * (capacity + ARENA_OVERHEAD), in_flight)
        node = replace(node, arenas=(*node.arenas, added))
    with pytest.raises(CapacityError):
        sizing.admit(node, capacity, in_flight)
