# The data of the steps: columns that wrap around together, and the pools that some of them use.

@cython.final
cdef class Storage:
    """One column for each leaf of `nest`. The oldest step leaves when any part has no room."""

    def __init__(self, Ring ring not None, Nest nest not None, columns, pools):
        cdef Column column
        self.ring = ring
        self.nest = nest
        self.columns = tuple(columns)
        self.pools = tuple(pools)
        self.plain = tuple([column for column in self.columns if column.pool is None])
        self.pooled = tuple([column for column in self.columns if column.pool is not None])
        if any([len(column.cells.array) != ring.capacity for column in self.columns]):
            raise ValueError(f"each column needs {ring.capacity} rows")
        for pool in self.pools:
            (<Pool?>pool).step_slots = 0
        for column in self.pooled:
            column.pool.step_slots += column.frames * column.pool.most_slots(column.frame_bytes)
        self.check_limits([pool.slab.limit for pool in self.pools])

    cdef adopt(self):
        """Count the uses of the frames, none of which has been counted yet."""
        cdef Column column
        cdef Py_ssize_t index, i
        for column in self.pooled:
            for index in range(self.ring.length):
                for i in range(column.frames):
                    column.pool.adopt(column.slots(self.ring.position(index))[i])
        for pool in self.pools:
            (<Pool>pool).slab.link_free_slots()

    cdef check_limits(self, limits):
        if any([limit < (<Pool>pool).step_slots for pool, limit in zip(self.pools, limits)]):
            raise ValueError("the steps are damaged: a pool has too few slots for one of them")

    # Adding steps.

    cdef list stage(self, value, bint batched):
        """Point each column at its leaf, and return what keeps those alive; or return None."""
        cdef list leaves = []
        if value is None or not self.nest.flatten(value, leaves):
            return None
        return leaves if self.stage_leaves(leaves, batched) else None

    cdef bint stage_leaves(self, list leaves, bint batched) except -1:
        """Replace each leaf by what its column points at. One that is None is staged as zeros."""
        cdef Column column
        cdef cnp.ndarray array
        cdef Py_ssize_t i, count = -1 if batched else 1
        cdef bint has_none = False
        if len(leaves) != len(self.columns):
            return False
        for i in range(len(self.columns)):
            column = <Column>self.columns[i]
            leaf = leaves[i]
            has_none |= leaf is None
            if leaf is None or (not batched and column.stage_scalar(leaf)):
                continue
            leaves[i] = array = column.stage_array(leaf, batched)
            if array is None:
                return False
            if batched:
                if count >= 0 and cnp.PyArray_DIM(array, 0) != count:
                    return False
                count = cnp.PyArray_DIM(array, 0)
        if count < 0:
            return False
        self.staged = count
        return not has_none or self.stage_zeros(leaves)

    cdef bint stage_zeros(self, list leaves) except -1:
        cdef Column column
        for i, column in enumerate(self.columns):
            if leaves[i] is None:
                if column.is_required:
                    return False
                leaves[i] = zeros = np.zeros(self.staged * column.leaf_bytes, np.uint8)
                column.source = cnp.PyArray_BYTES(zeros)
        return True

    cdef int reserve(self, Py_ssize_t count) except -1:
        """Make sure that the pools have the memory for `count` more steps that share nothing."""
        cdef Pool pool
        for pool in self.pools:
            pool.slab.allocate(pool.slab.live + count * pool.step_slots)
        return 0

    cdef void write(self, Py_ssize_t first, Py_ssize_t count) noexcept:
        """Store `count` of the staged steps, from number `first` on. They must be reserved."""
        cdef Ring ring = self.ring
        cdef Py_ssize_t skipped = max(0, count - ring.capacity)
        self.evict(max(0, ring.length + count - skipped - ring.capacity))
        ring.first_id += skipped
        first += skipped
        count -= skipped
        cdef Py_ssize_t i, end = ring.position(ring.length)
        cdef Py_ssize_t before_wrap = min(count, ring.capacity - end)
        cdef const char* source
        cdef Column column
        for column in self.plain:
            source = column.source + first * column.leaf_bytes
            column.cells.write(end, source, before_wrap)
            if before_wrap < count:
                column.cells.write(0, source + before_wrap * column.leaf_bytes, count - before_wrap)
        if not self.pooled:
            ring.length += count
            return
        for i in range(first, first + count):
            end = ring.position(ring.length)
            for column in self.pooled:
                self.write_frames(column, column.staged_frames(i), column.slots(end))
            ring.length += 1

    cdef inline void write_frames(self, Column column, const char* frame, uint32_t* slots) noexcept:
        """Give each frame of one leaf a slot, which is that of an equal frame if there is one."""
        cdef Pool pool = column.pool
        cdef Py_ssize_t i, needed, size = column.frame_bytes
        cdef uint32_t digest = 0
        for i in range(column.frames):
            slots[i] = pool.share(frame, size, &digest)
            if slots[i] == NO_SLOT:
                needed = pool.prepare(frame, size)
                while pool.slab.live + needed > pool.slab.limit:
                    self.evict(1)
                slots[i] = pool.add(frame, size)
                pool.remember(Hint(digest, slots[i]))
            frame += size

    cdef void evict(self, Py_ssize_t count) noexcept:
        cdef Column column
        cdef Py_ssize_t index, i
        cdef const uint32_t* slots
        cdef uint8_t* uses
        for column in self.pooled:
            uses = column.pool.slab.uses
            for index in range(count):
                slots = column.slots(self.ring.position(index))
                for i in range(column.frames):
                    uses[slots[i]] -= 1
                    if uses[slots[i]] == 0:
                        column.pool.remove(slots[i])
        self.ring.drop(count)

    # Reading steps.

    def take(self, indices):
        """A new value, nested like a step, with a leaf in the place of each of `indices`."""
        positions = [self.ring.positions(indices)] * len(self.columns)
        return self.nest.build(iter(self.gather(self.columns, positions)))

    def read(self, columns, indices):
        """New arrays: for each of `columns`, its leaves at that column's item of `indices`."""
        return self.gather(tuple(columns), [self.ring.positions(each) for each in indices])

    cdef list gather(self, tuple columns, list positions):
        cdef list arrays = [], pooled = []
        cdef Column column
        cdef cnp.ndarray at, leaves, cells
        cdef Py_ssize_t i, count = 0
        for i in range(len(columns)):
            column, at = <Column?>columns[i], positions[i]
            if i > 0 and cnp.PyArray_SIZE(at) != count:
                raise ValueError("each column must be read at the same number of steps")
            count = cnp.PyArray_SIZE(at)
            cells = leaves = column.new_leaves(at)
            arrays.append(leaves)
            if column.pool is not None:
                cells = new_vector(count * column.frames, cnp.NPY_UINT32)
                pooled.append((column, leaves, cells))
            column.cells.gather(cnp.PyArray_BYTES(cells), int64s(at), count)
        if pooled:
            assemble_together(pooled, count)
            for i in range(len(columns)):
                if (<Column>columns[i]).is_widened:
                    arrays[i] = arrays[i].astype((<Column>columns[i]).dtype)
        return arrays

    # Changing the room.

    cdef evict_to_fit(self, Py_ssize_t capacity, limits):
        """Keep the newest steps that fit in `capacity` rows, and in `limits` slots of each pool."""
        cdef Pool pool
        self.check_limits(limits)
        self.evict(max(0, self.ring.length - capacity))
        for pool, limit in zip(self.pools, limits):
            while pool.slab.live > limit:
                self.evict(1)

    cdef limit_pool(self, Pool pool, Py_ssize_t limit):
        """Change the limit of a pool whose frames fit in it."""
        cdef Column column
        cdef Py_ssize_t index, i
        cdef uint32_t* slots
        pool.vacate(limit)
        for column in self.pooled:
            if column.pool is pool:
                for index in range(self.ring.length):
                    slots = column.slots(self.ring.position(index))
                    for i in range(column.frames):
                        slots[i] = pool.slab.forward(slots[i], limit)
        pool.slab.set_limit(limit)

    cdef resize(self, Py_ssize_t capacity):
        """Make the ring wrap at `capacity`, in which its steps fit. Rows move in their arrays."""
        cdef Ring ring = self.ring
        cdef Py_ssize_t older = ring.before_wrap()
        cdef Py_ssize_t start = 0 if older == ring.length else capacity - older
        cdef Rows cells
        cdef Column column
        for column in self.columns:
            column.cells.resize(max(capacity, ring.capacity))
        for column in self.columns:
            cells = column.cells
            memmove(cells.row(start), cells.row(ring.start), older * cells.width)
        ring.start = start
        ring.capacity = capacity
        for column in self.columns:
            column.cells.resize(capacity)
