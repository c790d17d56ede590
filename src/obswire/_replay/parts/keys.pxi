# The keys that `order` names: those of a step's episode, and last its time.

@cython.final
cdef class Keys:
    """The keys of some steps, as an array with a row for every step for each key."""

    MOST = MOST_KEYS

    def __init__(self, arrays):
        cdef cnp.ndarray array
        self.arrays = [np.ascontiguousarray(each) for each in arrays]
        if not 2 <= len(self.arrays) <= MOST_KEYS or len(set(map(len, self.arrays))) != 1:
            raise ValueError("keys need an episode and a time for each step")
        self.last = len(self.arrays) - 1
        self.length = len(self.arrays[0])
        self.is_signed = self.arrays[self.last].dtype.kind == "i"
        for i, array in enumerate(self.arrays):
            self.bases[i] = cnp.PyArray_BYTES(array)
            self.widths[i] = self.strides[i] = array.itemsize

    cdef inline uint32_t episode_hash(self, Py_ssize_t row) noexcept:
        cdef Py_ssize_t i
        cdef uint32_t digest = 0
        for i in range(self.last):
            digest = digest * 31 + digest_of(self.bases[i] + row * self.strides[i], self.widths[i])
        return digest

    cdef inline uint64_t time(self, Py_ssize_t row) noexcept:
        cdef const char* cell = self.bases[self.last] + row * self.strides[self.last]
        cdef Py_ssize_t size = min(8, self.widths[self.last])
        cdef uint64_t time = 0
        if size == 8:
            return word(cell)
        memcpy(&time, cell, size)  # Every platform that Ray runs on is little-endian.
        cdef uint64_t sign = <uint64_t>self.is_signed << (8 * size - 1)
        return (time ^ sign) - sign

    cdef inline bint matches(
        self, Py_ssize_t row, Keys other, Py_ssize_t other_row, uint64_t time
    ) noexcept:
        """Whether `row` is the step at `time` in the episode of a row of `other`."""
        cdef Py_ssize_t i
        if self.time(row) != time:
            return False
        for i in range(self.last):
            if memcmp(
                self.bases[i] + row * self.strides[i],
                other.bases[i] + other_row * other.strides[i],
                self.widths[i],
            ):
                return False
        return True

    cdef clear_table(self):
        self.table = new_vector(2 * self.length + 1, cnp.NPY_UINT32)
        memset(cnp.PyArray_DATA(self.table), 0xFF, cnp.PyArray_NBYTES(self.table))

    cdef inline uint32_t* probe(
        self, Keys other, Py_ssize_t row, uint32_t digest, uint64_t time
    ) noexcept:
        """The entry of the hash table that has a row of `other`, or else the free one for it."""
        cdef uint32_t* entries = <uint32_t*>cnp.PyArray_DATA(self.table)
        cdef Py_ssize_t size = cnp.PyArray_DIM(self.table, 0)
        cdef Py_ssize_t at = scaled(mix(mix(digest, time), 0) >> 32, size)
        while entries[at] != NO_SLOT and not self.matches(entries[at], other, row, time):
            at = at + 1 if at + 1 < size else 0
        return entries + at

    cdef inline bint insert(self, Py_ssize_t row, uint32_t digest, uint64_t time) noexcept:
        """Put a row in the hash table, unless an equal one is there."""
        cdef uint32_t* entry = self.probe(self, row, digest, time)
        if entry[0] != NO_SLOT:
            return False
        entry[0] = <uint32_t>row
        return True

    def first_repeat(self):
        """The first row that equals an earlier one, or -1."""
        cdef Py_ssize_t row
        self.clear_table()
        for row in range(self.length):
            if not self.insert(row, self.episode_hash(row), self.time(row)):
                return row
        return -1

    def first_shared(self, Keys other not None):
        """A row that `other` has too, or -1. Call `first_repeat` first, which builds the table."""
        cdef Py_ssize_t row
        cdef uint32_t found
        if [a.dtype for a in self.arrays] != [a.dtype for a in other.arrays] or self.table is None:
            raise ValueError("these keys cannot be compared")
        for row in range(other.length):
            found = self.probe(other, row, other.episode_hash(row), other.time(row))[0]
            if found != NO_SLOT:
                return found
        return -1


cdef Keys unbound_keys(tuple columns):
    """Keys for the leaves of `columns`, which the caller points at memory that it keeps alive."""
    cdef Keys keys = Keys.__new__(Keys)
    cdef Column column
    if not 2 <= len(columns) <= MOST_KEYS or any([c.pool is not None for c in columns]):
        raise ValueError("episodes and times need plain columns")
    keys.last = len(columns) - 1
    for i, column in enumerate(columns):
        keys.widths[i] = keys.strides[i] = column.leaf_bytes
        keys.is_signed = column.dtype.kind == "i"
    return keys
