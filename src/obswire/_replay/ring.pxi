# The steps, oldest first, in columns that wrap around together.

@cython.final
cdef class Ring:
    """One column for each leaf of `nest`, whose first `length` rows are filled.

    `convert(leaf, dtype, stored)` is given each leaf that cannot be copied as it is. It returns
    a C-contiguous array of dtype `stored`, or None if a column of `dtype` cannot hold the leaf.
    """

    cdef readonly Nest nest
    cdef readonly tuple columns
    cdef readonly tuple pools
    cdef readonly Py_ssize_t capacity
    cdef readonly Py_ssize_t length
    cdef Py_ssize_t start  # the position of the oldest step
    cdef Py_ssize_t staged  # how many steps `stage` last accepted
    cdef tuple plain  # the columns without a pool
    cdef tuple pooled  # and those with one
    cdef object convert

    def __cinit__(self, Nest nest not None, columns, pools, convert, Py_ssize_t length):
        cdef Column column
        cdef Py_ssize_t position
        self.nest = nest
        self.columns = tuple(columns)
        self.pools = tuple(pools)
        self.plain = tuple([column for column in self.columns if column.pool is None])
        self.pooled = tuple([column for column in self.columns if column.pool is not None])
        self.convert = convert
        self.capacity = min([len(column.array) for column in self.columns])
        if not 0 <= length <= self.capacity:
            raise ValueError(f"{length} steps do not fit in {self.capacity} rows")
        self.length = length
        for column in self.pooled:
            for position in range(length):
                column.pool.adopt(column.slots()[position])
        for pool in self.pools:
            (<Pool?>pool).link_free_slots()

    def fits(self, step):
        """Whether `put` would take this one step."""
        return self.stage(step, False) is not None

    def put(self, value, bint batched):
        """Store one step, or one for each row of the leaves. If any does not fit, store none."""
        sources = self.stage(value, batched)
        if sources is None:
            return False
        cdef Py_ssize_t skipped = max(0, self.staged - self.capacity)
        cdef Py_ssize_t count = self.staged - skipped
        cdef Py_ssize_t i, end = self.position(self.length)
        cdef Py_ssize_t first = min(count, self.capacity - end)
        cdef const char* source
        cdef Column column
        for column in self.plain:
            source = column.source + skipped * column.width
            column.write(end, source, first)
            column.write(0, source + first * column.width, count - first)
        if self.pooled:
            for i in range(skipped, self.staged):
                self.push_pooled(i)
        else:
            self.evict(max(0, self.length + count - self.capacity))
            self.length += count
        return True

    def take(self, indices):
        """A new value whose leaves have a row for each index. Index 0 is the oldest step."""
        positions = self.positions(indices)
        return self.nest.build(iter([(<Column>column).take(positions) for column in self.columns]))

    def read(self, Column column not None):
        """A copy of all that `column` holds, oldest first."""
        return column.take(self.positions(np.arange(self.length)))

    def runs(self, Column column not None):
        """Two views of the column's array that together have all its rows, oldest first."""
        cdef Py_ssize_t older = self.before_wrap()
        return [column.array[self.start : self.start + older], column.array[: self.length - older]]

    def shrink(self, Py_ssize_t capacity, limits):
        """Keep the newest steps that fit in fewer rows, and in `limits` slots for each pool.

        Rows move within their arrays, so that this needs no memory.
        """
        cdef Column column
        cdef Pool pool
        cdef Py_ssize_t i, position
        self.evict(max(0, self.length - capacity))
        for pool, limit in zip(self.pools, limits):
            while pool.live > limit:
                self.evict(1)
        for pool, limit in zip(self.pools, limits):
            pool.vacate(limit)
        for column in self.pooled:
            for i in range(self.length):
                position = self.position(i)
                if column.slots()[position] >= column.pool.limit:
                    column.slots()[position] = column.pool.link(column.slots()[position])
        if capacity < self.capacity:
            self.close_gap(capacity)
        for column in self.columns:
            column.shorten(capacity)
        for pool in self.pools:
            pool.shorten(pool.limit)
            pool.uses = pool.uses[: pool.limit].copy()

    cdef void close_gap(self, Py_ssize_t capacity) noexcept:
        """Move the older run of steps, so that the ring wraps at `capacity`."""
        cdef Py_ssize_t older = self.before_wrap()
        cdef Py_ssize_t start = 0 if older == self.length else capacity - older
        cdef Column column
        for column in self.columns:
            memmove(column.row(start), column.row(self.start), older * column.width)
        self.start = start
        self.capacity = capacity

    cdef list stage(self, value, bint batched):
        """Point each column at its leaf, and return what keeps those alive; or return None."""
        cdef list leaves = []
        cdef Column column
        cdef cnp.ndarray array
        cdef Py_ssize_t i
        if not self.nest.flatten(value, leaves) or len(leaves) != len(self.columns):
            return None
        self.staged = 1
        for i in range(len(leaves)):
            column = <Column>self.columns[i]
            if not batched and column.stage_scalar(leaves[i]):
                continue
            leaves[i] = array = column.stage_array(leaves[i], batched, self.convert)
            if array is None:
                return None
            if batched:
                if i > 0 and cnp.PyArray_DIM(array, 0) != self.staged:
                    return None
                self.staged = cnp.PyArray_DIM(array, 0)
        return leaves

    cdef void push_pooled(self, Py_ssize_t index) noexcept:
        """Make one staged step the newest, with a slot for each of its pooled leaves."""
        cdef Py_ssize_t position = self.position(self.length)
        cdef const char* row
        cdef uint32_t slot, digest = 0
        cdef Column column
        if self.length == self.capacity:
            self.evict(1)
        for column in self.pooled:
            row = column.source + index * column.pool.width
            slot = column.pool.share(row, &digest)
            if slot == NO_SLOT:
                while column.pool.live == column.pool.limit:
                    self.evict(1)
                slot = column.pool.add(row, digest)
            column.slots()[position] = slot
        self.length += 1

    cdef void evict(self, Py_ssize_t count) noexcept:
        cdef Column column
        cdef Py_ssize_t i
        for column in self.pooled:
            for i in range(count):
                column.pool.release(column.slots()[self.position(i)])
        self.start = self.position(count)
        self.length -= count

    cdef cnp.ndarray positions(self, indices):
        cdef cnp.ndarray positions = np.array(indices, np.int64, order="C")
        cdef int64_t* at = <int64_t*>cnp.PyArray_DATA(positions)
        cdef Py_ssize_t i
        for i in range(cnp.PyArray_SIZE(positions)):
            if not 0 <= at[i] < self.length:
                raise IndexError(f"there is no step {at[i]} among {self.length}")
            at[i] = self.position(<Py_ssize_t>at[i])
        return positions

    cdef inline Py_ssize_t position(self, Py_ssize_t index) noexcept:
        index += self.start
        return index if index < self.capacity else index - self.capacity

    cdef inline Py_ssize_t before_wrap(self) noexcept:
        return min(self.length, self.capacity - self.start)
