# The parts of a replay buffer, kept in step with each other.

@cython.final
cdef class Table:
    """Storage, a selector and perhaps links, which all have the same ring.

    `layout` belongs to the Python layer. From the step with id `next_rebalance` on, the table calls
    `layout.rebalance(table)`, which returns a new `next_rebalance` and perhaps new room.
    """

    def __init__(
        self, layout, Storage storage not None, StepLinks links, Selector selector not None,
        int64_t next_rebalance,
    ):
        self.ring = storage.ring
        self.layout = layout
        self.storage = storage
        self.next_rebalance = next_rebalance
        self.attach(links, selector)

    def attach(self, StepLinks links, Selector selector not None):
        """Replace the links and the selector."""
        if selector.ring is not self.ring or (links is not None and links.ring is not self.ring):
            raise ValueError("the parts of a table need the same ring")
        self.links = links
        self.selector = selector
        self.prioritized = selector if isinstance(selector, Prioritized) else None

    def put(self, value, bint batched, cnp.ndarray priorities=None, bint check_order=True):
        """Store one step, or one for each row of the leaves. If any does not fit, store none."""
        sources = self.storage.stage(value, batched)
        cdef Py_ssize_t count = self.storage.staged
        if sources is None or not is_for_each(priorities, count):
            return False
        if check_order and self.links is not None and self.links.repeats(
            self.links.staged_keys(count)
        ):
            return False
        self.store(NULL if priorities is None else doubles(priorities), count)
        return True

    def fits(self, value, bint batched):
        """How many steps `value` has, if the columns can take it as it is; otherwise -1."""
        return -1 if self.storage.stage(value, batched) is None else self.storage.staged

    def put_each(self, list steps not None, cnp.ndarray priorities=None):
        """Store each of `steps`. If any does not fit, store none."""
        cdef Py_ssize_t i, key, count = len(steps), checked = 0
        cdef Column column
        cdef Keys keys
        if not is_for_each(priorities, count):
            return False
        if self.links is not None:
            checked = min(count, self.links.most_checked)
            keys = Keys([np.empty(checked, column.dtype) for column in self.links.columns])
        for i in range(count):
            sources = self.storage.stage(steps[i], False)
            if sources is None:
                return False
            if i >= count - checked:
                for key, column in enumerate(self.links.columns):
                    memcpy(
                        <char*>keys.bases[key] + (i - count + checked) * keys.widths[key],
                        column.source,
                        keys.widths[key],
                    )
        if checked and self.links.repeats(keys):
            return False
        keys = None
        self.storage.reserve(count)
        for i in range(count):
            sources = self.storage.stage(steps[i], False)
            if sources is None:
                raise RuntimeError(f"steps[{i}] was changed while it was being stored")
            self.store(NULL if priorities is None else doubles(priorities) + i, 1)
        return True

    def restore(self, Py_ssize_t length):
        """Take on `length` steps that were copied into the arrays of an empty table."""
        if self.ring.length or not 0 <= length <= self.ring.capacity:
            raise ValueError(f"the steps are damaged: there is no room for {length}")
        self.ring.length = length
        self.storage.adopt()
        if self.links is not None:
            self.links.rebuild(self.links.memory)
        if self.prioritized is not None:
            self.prioritized.refresh()

    def put_columns(self, list leaves not None):
        """Store steps that another table held, given as one array for each column, or None."""
        if not self.storage.stage_leaves(leaves, True):
            raise ValueError("the steps of the other table do not fit")
        self.store(NULL, self.storage.staged)

    cdef int store(self, const double* priorities, Py_ssize_t staged) except -1:
        """Add the staged steps to every part, and rebalance on the way when that is due."""
        cdef Ring ring = self.ring
        cdef Py_ssize_t count, start, length, evicted, done = 0
        cdef int64_t first_id
        cdef const double* given
        while done < staged:
            if ring.first_id + ring.length >= self.next_rebalance:
                self.rebalance()
            start, length, first_id = ring.start, ring.length, ring.first_id
            count = min(staged - done, self.next_rebalance - (first_id + length))
            count = self.storage.reserve(count)
            self.storage.write(done, count)
            if self.links is not None:
                self.links.add(max(0, ring.length - count))
            if self.prioritized is not None:
                evicted = min(length, ring.first_id - first_id)
                given = priorities + done if priorities else NULL
                self.prioritized.replace(start, evicted, given, count)
            done += count
        return 0

    cdef rebalance(self):
        self.next_rebalance, room = self.layout.rebalance(self)
        if room is not None:
            self.resize(room.capacity, room.limits)

    def resize(self, Py_ssize_t capacity, limits):
        """Make room for `capacity` steps, and for `limits` slots in each pool.

        The oldest steps leave if they must. The pools go first, so that the memory that they give
        back is there for the rest.
        """
        # Whatever runs Python code comes first, so that an interrupt cannot split the parts.
        if self.links is not None:
            memory = new_link_memory(capacity)
        if self.prioritized is not None:
            masses, tree = self.prioritized.save(), SumTree(capacity)
        self.storage.evict_to_fit(capacity, limits)
        for pool, limit in zip(self.storage.pools, limits):
            self.storage.limit_pool(pool, limit)
        self.storage.resize(capacity)
        if self.links is not None:
            self.links.rebuild(memory)
        if self.prioritized is not None:
            self.prioritized.tree = tree
            self.prioritized.restore(masses)


cdef inline bint is_for_each(cnp.ndarray priorities, Py_ssize_t count) noexcept:
    """Whether `priorities` is None, or has a double for each of `count` steps."""
    return priorities is None or (
        cnp.PyArray_SIZE(priorities) == count
        and cnp.PyArray_TYPE(priorities) == cnp.NPY_DOUBLE
        and cnp.PyArray_ISCARRAY_RO(priorities)
    )
