# Which step follows which: the one with the same episode and the next time.
#
# A hash table finds a step by its episode and time, which stay in their own columns. Each bucket
# names its newest step, and each step the one before it in its bucket. Steps name each other by
# their distance in the ring, so one that has left is simply out of range: nothing is ever removed.

@cython.final
cdef class Ends:
    """The bytes in `columns` that tell whether a step ends its episode. It lasts one call."""

    def __cinit__(self, tuple columns not None):
        cdef Column column
        cdef Py_ssize_t offset, size, count = 0
        for column in columns:
            count += column.cells.width
        self.memory = new_vector(count * sizeof(EndByte), cnp.NPY_UINT8)
        self.bytes = <EndByte*>cnp.PyArray_DATA(self.memory)
        for column in columns:
            # To numpy, floats such as bfloat16 are user-defined.
            is_float = cnp.PyArray_ISFLOAT(column.like) or cnp.PyArray_ISUSERDEF(column.like)
            size = cnp.PyArray_ITEMSIZE(column.like) if is_float else 0
            for offset in range(column.cells.width):
                self.bytes[self.count] = EndByte(
                    <const uint8_t*>column.cells.base + offset,
                    column.cells.width,
                    # The last byte of a float has its sign, and -0.0 is false.
                    0x7F if size and (offset + 1) % size == 0 else 0xFF,
                )
                self.count += 1

    cdef inline bint stop_at(self, Py_ssize_t position) noexcept:
        cdef Py_ssize_t i
        for i in range(self.count):
            if self.bytes[i].first[position * self.bytes[i].stride] & self.bytes[i].mask:
                return True
        return False


@cython.final
cdef class StepLinks:
    """The links among the steps of `ring`. `columns` are those of the episode, and then the time.

    Of the steps that come in one call, the last `most_checked` are checked for repeats. The others
    leave within that call.
    """

    STEP_BYTES = 12

    def __init__(self, Ring ring not None, columns, Py_ssize_t most_checked):
        self.ring = ring
        self.columns = tuple(columns)
        self.most_checked = most_checked
        self.held = unbound_keys(self.columns)
        self.staged = unbound_keys(self.columns)
        self.rebuild(new_link_memory(ring.capacity))

    cdef void rebuild(self, cnp.ndarray memory) noexcept:
        """Link every step afresh, in `memory` that was made for the ring's capacity."""
        cdef Py_ssize_t i, capacity = self.ring.capacity
        for i in range(len(self.columns)):
            self.held.bases[i] = (<Column>self.columns[i]).cells.base
        self.memory = memory
        memset(cnp.PyArray_DATA(memory), 0, cnp.PyArray_NBYTES(memory))
        self.newest = <uint32_t*>cnp.PyArray_DATA(self.memory)
        self.to_earlier = self.newest + capacity
        self.to_successor = <int32_t*>(self.to_earlier + capacity)
        self.add(0)

    cdef void add(self, Py_ssize_t first) noexcept:
        """Link the steps from index `first` on, which have just been stored."""
        cdef Py_ssize_t index, position, other
        cdef uint64_t time
        cdef uint32_t digest
        cdef uint32_t* bucket
        for index in range(first, self.ring.length):
            position = self.ring.position(index)
            time, digest = self.held.time(position), self.held.episode_hash(position)
            other = self.find(self.held, position, digest, time - 1, index)
            if other >= 0:
                self.to_successor[self.ring.position(other)] = <int32_t>(index - other)
            other = self.find(self.held, position, digest, time + 1, index)
            self.to_successor[position] = <int32_t>(other - index) if other >= 0 else 0
            bucket = &self.newest[bucket_of(digest, time, self.ring.capacity)]
            other = <uint32_t>(bucket[0] - <uint32_t>self.ring.first_id)
            self.to_earlier[position] = <uint32_t>(index - other) if other < index else 0
            bucket[0] = <uint32_t>(self.ring.first_id + index)

    cdef Py_ssize_t find(
        self, Keys keys, Py_ssize_t row, uint32_t digest, uint64_t time, Py_ssize_t linked
    ) noexcept:
        """Among the first `linked` steps, the one at `time` in the episode of `row`; or -1."""
        # A bucket holds the low bits of an id. If it is unused or very old, these can name a step
        # of another bucket, which does no harm, since every step on the way is compared.
        cdef uint32_t newest = self.newest[bucket_of(digest, time, self.ring.capacity)]
        cdef Py_ssize_t position, index = <uint32_t>(newest - <uint32_t>self.ring.first_id)
        while 0 <= index < linked:
            position = self.ring.position(index)
            if self.held.matches(position, keys, row, time):
                return index
            if self.to_earlier[position] == 0:
                break
            index -= self.to_earlier[position]
        return -1

    cdef Keys staged_keys(self, Py_ssize_t count):
        """The keys to check, of the `count` steps that the columns have staged."""
        cdef Py_ssize_t i, skipped = max(0, count - self.most_checked)
        cdef Column column
        self.staged.length = count - skipped
        for i in range(len(self.columns)):
            column = <Column>self.columns[i]
            self.staged.strides[i] = column.stride
            self.staged.bases[i] = column.source + skipped * column.stride
        return self.staged

    cdef bint repeats(self, Keys new) except -1:
        """Whether any of the `new` steps is held already, or occurs twice among them."""
        cdef Py_ssize_t row
        cdef uint32_t digest
        cdef uint64_t time
        if new.length > 1:
            new.clear_table()
        try:
            for row in range(new.length):
                digest, time = new.episode_hash(row), new.time(row)
                if self.find(new, row, digest, time, self.ring.length) >= 0:
                    return True
                if new.length > 1 and not new.insert(row, digest, time):
                    return True
            return False
        finally:
            new.table = None

    cdef inline Py_ssize_t successor(self, Py_ssize_t index, Ends ends) noexcept:
        """The index of the next step; negative if none is held, or if `ends` stops here."""
        cdef Py_ssize_t position = self.ring.position(index)
        cdef int32_t distance = self.to_successor[position]
        return index + distance if distance and not ends.stop_at(position) else -1

    def lengths(self, indices, Py_ssize_t most, tuple columns):
        """For each of `indices`, how many steps in a row begin there, up to `most`.

        Here and below, a row stops after a step in which any of `columns` is true.
        """
        cdef Ends ends = Ends.__new__(Ends, columns)
        cdef cnp.ndarray starts = self.ring.checked(indices)
        cdef cnp.ndarray lengths = np.empty_like(starts)
        cdef Py_ssize_t i, index, length
        for i in range(cnp.PyArray_SIZE(starts)):
            index, length = self.successor(int64s(starts)[i], ends), 1
            while index >= 0 and length < most:
                index, length = self.successor(index, ends), length + 1
            int64s(lengths)[i] = length
        return lengths

    def windows(self, indices, Py_ssize_t length, tuple columns):
        """`indices` with a last axis of `length` steps in a row. A short row repeats its end."""
        cdef Ends ends = Ends.__new__(Ends, columns)
        cdef cnp.ndarray starts = self.ring.checked(indices)
        cdef cnp.ndarray windows = np.empty((*(<object>starts).shape, length), np.int64)
        cdef int64_t* out = int64s(windows)
        cdef Py_ssize_t i, j, index, following
        for i in range(cnp.PyArray_SIZE(starts)):
            index = int64s(starts)[i]
            for j in range(length):
                out[i * length + j] = index
                following = self.successor(index, ends)
                index = following if following >= 0 else index
        return windows

    def padded_windows(self, indices, Py_ssize_t length, tuple columns):
        """`windows` of 1-d `indices`; how many steps of each are real; and the mask of those."""
        cdef cnp.ndarray windows = self.windows(indices, length, columns)
        cdef cnp.ndarray mask = np.zeros((<object>windows).shape, bool)
        cdef Py_ssize_t i, real, count = cnp.PyArray_SIZE(windows) // max(1, length)
        cdef cnp.ndarray lengths = new_vector(count, cnp.NPY_INT64)
        cdef const int64_t* row
        for i in range(count):
            row, real = int64s(windows) + i * length, length
            while real > 1 and row[real - 2] == row[real - 1]:
                real -= 1
            int64s(lengths)[i] = real
            memset(cnp.PyArray_BYTES(mask) + i * length, 1, real)
        return windows, lengths, mask

    def window_starts(self, Py_ssize_t length, tuple columns):
        """The index of each step at which `length` steps in a row begin."""
        cdef Ends ends = Ends.__new__(Ends, columns)
        cdef cnp.ndarray memory = np.zeros(self.ring.length, np.int32)
        cdef int32_t* lengths = <int32_t*>cnp.PyArray_DATA(memory)
        cdef Py_ssize_t start, index, count
        for start in range(self.ring.length - 1, -1, -1):
            # A successor is nearly always newer, so that its own length is known by now.
            index, count = self.successor(start, ends), 1
            while 0 <= index < start and count < length:
                index, count = self.successor(index, ends), count + 1
            lengths[start] = <int32_t>(count + (lengths[index] if index > start else 0))
        return np.flatnonzero(memory >= length)


cdef cnp.ndarray new_link_memory(Py_ssize_t capacity):
    return new_vector(3 * capacity, cnp.NPY_UINT32)


cdef inline Py_ssize_t bucket_of(uint32_t episode, uint64_t time, Py_ssize_t buckets) noexcept:
    """Sixteen times in a row get buckets in a row, so a step's neighbours are in the cache."""
    cdef Py_ssize_t bucket = scaled(mix(mix(episode, time >> 4), 0) >> 32, buckets) + (time & 15)
    return bucket if bucket < buckets else bucket % buckets
