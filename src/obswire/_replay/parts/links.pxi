# Which step follows which: the one with the same episode and the next time.
#
# A hash table finds a step by its episode and time, which stay in their own columns. Each bucket
# names its newest step, and each step the one before it in its bucket. Steps name each other by
# their distance in the ring, so one that has left is simply out of range: nothing is ever removed.

@cython.final
cdef class Links:
    """The links among the steps of `ring`, whose `times` column has integers."""

    STEP_BYTES = 12

    def __init__(self, Ring ring not None, Column episodes not None, Column times not None):
        if times.pool is not None or episodes.pool is not None or times.dtype.kind not in "iu":
            raise ValueError("episodes and times need plain columns, and times are integers")
        self.ring = ring
        self.episodes = episodes
        self.times = times
        self.is_signed = times.dtype.kind == "i"
        episodes.is_required = times.is_required = True
        self.rebuild(new_link_memory(ring.capacity))

    cdef void rebuild(self, cnp.ndarray memory) noexcept:
        """Link every step afresh, in `memory` that was made for the ring's capacity."""
        cdef Py_ssize_t capacity = self.ring.capacity
        self.memory = memory
        memset(cnp.PyArray_DATA(memory), 0, cnp.PyArray_NBYTES(memory))
        self.newest = <uint32_t*>cnp.PyArray_DATA(self.memory)
        self.to_earlier = self.newest + capacity
        self.to_successor = <int32_t*>(self.to_earlier + capacity)
        self.add(0)

    cdef void add(self, Py_ssize_t first) noexcept:
        """Link the steps from index `first` on, which have just been stored."""
        cdef Py_ssize_t index, position, other
        cdef const char* episode
        cdef uint64_t time
        cdef uint32_t digest
        cdef uint32_t* bucket
        for index in range(first, self.ring.length):
            position = self.ring.position(index)
            episode = self.episodes.cells.row(position)
            time = self.read_time(self.times.cells.row(position))
            digest = digest_of(episode, self.episodes.leaf_bytes)
            other = self.find(episode, digest, time - 1, index)
            if other >= 0:
                self.to_successor[self.ring.position(other)] = <int32_t>(index - other)
            other = self.find(episode, digest, time + 1, index)
            self.to_successor[position] = <int32_t>(other - index) if other >= 0 else 0
            bucket = &self.newest[bucket_of(digest, time, self.ring.capacity)]
            other = <uint32_t>(bucket[0] - <uint32_t>self.ring.first_id)
            self.to_earlier[position] = <uint32_t>(index - other) if other < index else 0
            bucket[0] = <uint32_t>(self.ring.first_id + index)

    cdef Py_ssize_t find(
        self, const char* episode, uint32_t digest, uint64_t time, Py_ssize_t linked
    ) noexcept:
        """The index of that step among the first `linked`, or -1."""
        # A bucket holds the low bits of an id. If it is unused or very old, these can name a step
        # of another bucket, which does no harm, since every step on the way is compared.
        cdef uint32_t newest = self.newest[bucket_of(digest, time, self.ring.capacity)]
        cdef Py_ssize_t position, index = <uint32_t>(newest - <uint32_t>self.ring.first_id)
        while 0 <= index < linked:
            position = self.ring.position(index)
            if self.is_step(
                self.episodes.cells.base, self.times.cells.base, position, episode, time
            ):
                return index
            if self.to_earlier[position] == 0:
                break
            index -= self.to_earlier[position]
        return -1

    cdef bint repeats(self, const char* episodes, const char* times, Py_ssize_t count) except -1:
        """Whether any of `count` new steps is held already, or occurs twice among them."""
        cdef Py_ssize_t i, probe, size = 2 * count
        cdef cnp.ndarray memory = new_vector(size, cnp.NPY_INT64)
        cdef int64_t* seen = int64s(memory)  # A hash table of the new steps, with linear probing.
        cdef const char* episode
        cdef uint64_t time
        cdef uint32_t digest
        memset(seen, 0xFF, size * sizeof(int64_t))
        for i in range(count):
            episode = episodes + i * self.episodes.leaf_bytes
            time = self.read_time(times + i * self.times.leaf_bytes)
            digest = digest_of(episode, self.episodes.leaf_bytes)
            if self.find(episode, digest, time, self.ring.length) >= 0:
                return True
            probe = scaled(mix(mix(digest, time), 0) >> 32, size)
            while seen[probe] >= 0:
                if self.is_step(episodes, times, <Py_ssize_t>seen[probe], episode, time):
                    return True
                probe = probe + 1 if probe + 1 < size else 0
            seen[probe] = i
        return False

    cdef inline bint is_step(
        self, const char* episodes, const char* times, Py_ssize_t row, const char* episode,
        uint64_t time,
    ) noexcept:
        cdef Py_ssize_t size = self.episodes.leaf_bytes
        return (
            self.read_time(times + row * self.times.leaf_bytes) == time
            and memcmp(episodes + row * size, episode, size) == 0
        )

    cdef inline uint64_t read_time(self, const char* cell) noexcept:
        cdef Py_ssize_t size = self.times.leaf_bytes
        cdef uint64_t time = 0
        if size == 8:
            return word(cell)
        memcpy(&time, cell, size)  # Every platform that Ray runs on is little-endian.
        cdef uint64_t sign = <uint64_t>self.is_signed << (8 * size - 1)
        return (time ^ sign) - sign

    cdef inline Py_ssize_t successor(self, Py_ssize_t index) noexcept:
        """The index of the step that follows, or a negative number if it is not held."""
        cdef int32_t distance = self.to_successor[self.ring.position(index)]
        return index + distance if distance else -1

    def lengths(self, indices, Py_ssize_t most):
        """For each of `indices`, how many steps in a row begin there, up to `most`."""
        cdef cnp.ndarray starts = self.ring.checked(indices)
        cdef cnp.ndarray lengths = np.empty_like(starts)
        cdef Py_ssize_t i, index, length
        for i in range(cnp.PyArray_SIZE(starts)):
            index, length = self.successor(int64s(starts)[i]), 1
            while index >= 0 and length < most:
                index, length = self.successor(index), length + 1
            int64s(lengths)[i] = length
        return lengths

    def windows(self, indices, Py_ssize_t length):
        """`indices` with a last axis of `length` steps in a row. A short row repeats its end."""
        cdef cnp.ndarray starts = self.ring.checked(indices)
        cdef cnp.ndarray windows = np.empty((*(<object>starts).shape, length), np.int64)
        cdef int64_t* out = int64s(windows)
        cdef Py_ssize_t i, j, index, following
        for i in range(cnp.PyArray_SIZE(starts)):
            index = int64s(starts)[i]
            for j in range(length):
                out[i * length + j] = index
                following = self.successor(index)
                index = following if following >= 0 else index
        return windows

    def window_starts(self, Py_ssize_t length):
        """The index of each step at which `length` steps in a row begin."""
        cdef cnp.ndarray memory = np.zeros(self.ring.length, np.int32)
        cdef int32_t* lengths = <int32_t*>cnp.PyArray_DATA(memory)
        cdef Py_ssize_t start, index, count
        for start in range(self.ring.length - 1, -1, -1):
            # A successor is nearly always newer, so that its own length is known by now.
            index, count = self.successor(start), 1
            while 0 <= index < start and count < length:
                index, count = self.successor(index), count + 1
            lengths[start] = <int32_t>(count + (lengths[index] if index > start else 0))
        return np.flatnonzero(memory >= length)


cdef cnp.ndarray new_link_memory(Py_ssize_t capacity):
    return new_vector(3 * capacity, cnp.NPY_UINT32)


cdef inline Py_ssize_t bucket_of(uint32_t episode, uint64_t time, Py_ssize_t buckets) noexcept:
    """Sixteen times in a row get buckets in a row, so a step's neighbours are in the cache."""
    cdef Py_ssize_t bucket = scaled(mix(mix(episode, time >> 4), 0) >> 32, buckets) + (time & 15)
    return bucket if bucket < buckets else bucket % buckets
