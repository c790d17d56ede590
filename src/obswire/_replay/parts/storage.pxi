# The data of the steps: columns that wrap around together, and the pools that some of them use.

cdef enum:
    MOST_RESERVED = 64  # Steps, where a pool takes no more memory than it is about to use.


@cython.final
cdef class Storage:
    """One column for each leaf of `structure`. The oldest step leaves when any part has no room.

    Args:
        most_rows: The longest object array that is converted at once.
        may_evict: Whether old steps leave when the machine has no more memory for a pool.
    """

    def __init__(
        self, Ring ring not None, Structure structure not None, columns, pools,
        Py_ssize_t most_rows, bint may_evict,
    ):
        cdef Column column
        self.most_rows = most_rows
        self.may_evict = may_evict
        self.ring = ring
        self.structure = structure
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
        cdef Py_ssize_t most_rows = batched * self.most_rows
        if value is None or not self.structure.flatten_step(value, leaves, most_rows):
            return None
        return leaves if self.stage_leaves(leaves, batched) else None

    cdef bint stage_leaves(self, list leaves, bint batched) except -1:
        """Replace each leaf by what its column points at."""
        cdef Py_ssize_t i, count = -1 if batched else 1
        if len(leaves) != len(self.columns):
            return False
        for i in range(len(self.columns)):
            leaf = leaves[i]
            owner = (<Column>self.columns[i]).stage(leaf, batched)
            if owner is None:
                return False
            if owner is not leaf:
                leaves[i] = owner
            if batched and cnp.PyArray_Check(owner):
                if count >= 0 and cnp.PyArray_DIM(<cnp.ndarray>owner, 0) != count:
                    return False
                count = cnp.PyArray_DIM(<cnp.ndarray>owner, 0)
        self.staged = count
        return count >= 0

    cpdef Py_ssize_t reserve(self, Py_ssize_t count) except -1:
        """Get the pools memory for steps that share nothing. Return how many may now be written."""
        cdef Pool pool
        for pool in self.pools:
            if self.may_evict and pool.slab.allocated < pool.slab.limit:
                count = min(count, MOST_RESERVED)
            try:
                pool.slab.allocate(pool.slab.live + count * pool.step_slots)
            except CapacityError:
                if not self.may_evict or pool.slab.allocated < pool.step_slots:
                    raise
        return count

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
        cdef Column column
        for column in self.plain:
            column.write(end, first, before_wrap)
            if before_wrap < count:
                column.write(0, first + before_wrap, count - before_wrap)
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
                while pool.slab.live + needed > pool.slab.allocated:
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

    def take(self, indices, lengths=None):
        """A new value, nested like a step, with a leaf in the place of each of `indices`.

        With `lengths`, only so many of each row of `indices` count, and the rest give zeros.
        """
        arrays = self.gather(self.columns, [self.ring.positions(indices)] * len(self.columns), True)
        if lengths is not None:
            clear_padding(arrays, lengths)
        return self.structure.assemble(iter(arrays))

    def read(self, columns, indices, bint is_draw=False):
        """New arrays: for each of `columns`, its leaves at that column's item of `indices`."""
        return self.gather(tuple(columns), [self.ring.positions(each) for each in indices], is_draw)

    cdef list gather(self, tuple columns, list positions, bint is_draw):
        cdef list arrays = [], pooled = []
        cdef Column column
        cdef cnp.ndarray at, leaves, cells
        cdef Py_ssize_t i, count = 0
        for i in range(len(columns)):
            column, at = <Column?>columns[i], positions[i]
            if i > 0 and cnp.PyArray_SIZE(at) != count:
                raise ValueError("each column must be read at the same number of steps")
            count = cnp.PyArray_SIZE(at)
            cells = leaves = column.new_leaves(at, is_draw)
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
