"""Finding the mapping around an address."""

import mmap

import numpy as np
import pytest
import ray
from support import STORE_SIZE, MiB

from obswire._memory.mapping import Mapping, mapping_of
from obswire._memory.sizing import ARENA_OVERHEAD


def test_every_address_in_a_mapped_file_gives_the_whole_of_it(tmp_path):
    file = np.memmap(tmp_path / "file", np.uint8, "w+", shape=4 * MiB)
    if hasattr(mmap, "MADV_DONTDUMP"):  # the kernel now lists it as three pieces
        file.base.madvise(mmap.MADV_DONTDUMP, MiB, MiB)
    start = file.ctypes.data
    for offset in (0, MiB + 1, 4 * MiB - 1):
        assert mapping_of(start + offset) == Mapping(start, 4 * MiB)


def test_private_and_unmapped_memory_is_in_no_mapped_file():
    private = np.ones(MiB)
    assert mapping_of(private.ctypes.data) is None
    assert mapping_of(0) is None


@pytest.mark.parametrize("size", [64, 10 * MiB])
def test_ray_puts_arrays_aligned_in_one_mapping_of_the_whole_store(cluster, size):
    ref = ray.put(np.zeros(size, np.uint8))
    view = ray.get(ref)
    stored = ray.experimental.get_local_object_locations([ref])[ref]["object_size"]
    assert size < stored < size + ARENA_OVERHEAD
    assert view.ctypes.data % 64 == 0
    assert mapping_of(view.ctypes.data).size == pytest.approx(STORE_SIZE, abs=MiB)
