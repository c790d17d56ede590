# A tree whose leaves are masses, and whose nodes have the sum and the least positive mass below.
#
# A node is always recomputed from its children, and never adjusted by a difference, so rounding
# errors cannot pile up. It has eight children, which fill one cache line.

cdef enum:
    FAN = 8


@cython.final
cdef class SumTree:
    """A tree of `size` leaves, all zero. It takes at most `LEAF_BYTES * size + FIXED_BYTES`."""

    LEAF_BYTES = 11
    FIXED_BYTES = 384

    def __init__(self, Py_ssize_t size):
        widths = [(size + FAN - 1) // FAN * FAN]
        while widths[len(widths) - 1] > FAN:
            widths.append((widths[len(widths) - 1] // FAN + FAN - 1) // FAN * FAN)
        cdef cnp.ndarray memory = np.full(2 * sum(widths) - widths[0] + FAN - 1, 0.0)
        cdef Py_ssize_t level, to_line = (64 - <size_t>doubles(memory) % 64) % 64 // sizeof(double)
        cdef double* free = doubles(memory) + to_line
        self.leaves = memory[to_line : to_line + size]
        self.levels = len(widths)
        for level in range(self.levels):
            self.sums[level] = self.leasts[level] = free
            if level > 0:
                free = self.leasts[level] = free + <Py_ssize_t>widths[level]
            free += <Py_ssize_t>widths[level]
        # The root is one more level, of one node.
        self.sums[self.levels] = &self.total
        self.leasts[self.levels] = &self.least

    cdef inline void recompute(self, Py_ssize_t level, Py_ssize_t node) noexcept:
        cdef const double* s = self.sums[level - 1] + node * FAN
        cdef const double* leasts = self.leasts[level - 1] + node * FAN
        cdef double least = INFINITY
        cdef int child
        for child in range(FAN):
            if leasts[child] > 0:
                least = min(least, leasts[child])
        self.leasts[level][node] = least
        self.sums[level][node] = ((s[0] + s[1]) + (s[2] + s[3])) + ((s[4] + s[5]) + (s[6] + s[7]))

    cdef void refresh_range(self, Py_ssize_t start, Py_ssize_t stop) noexcept:
        """Recompute the nodes above the leaves from `start` up to `stop`."""
        cdef Py_ssize_t level, node
        if start < stop:
            for level in range(1, self.levels + 1):
                start, stop = start // FAN, (stop + FAN - 1) // FAN
                for node in range(start, stop):
                    self.recompute(level, node)

    cdef void refresh_each(self, int64_t* nodes, Py_ssize_t count) noexcept:
        """Recompute the nodes above the leaves that `nodes` lists. This overwrites the list."""
        cdef Py_ssize_t level, i, width = len(self.leaves)
        for level in range(1, self.levels + 1):
            width = (width + FAN - 1) // FAN
            if width <= count:  # Near the root, the paths have met.
                for i in range(width):
                    self.recompute(level, i)
            else:
                for i in range(count):
                    nodes[i] //= FAN
                    self.recompute(level, nodes[i])

    cdef void locate(self, double* points, int64_t* nodes, Py_ssize_t count) noexcept:
        """With the masses laid end to end, find the leaf under each point. This overwrites them.

        All points go down one level at a time, so that their cache misses overlap.
        """
        cdef Py_ssize_t level, i
        memset(nodes, 0, count * sizeof(int64_t))
        for level in range(self.levels - 1, -1, -1):
            for i in range(count):
                nodes[i] = nodes[i] * FAN + child_at(self.sums[level] + nodes[i] * FAN, &points[i])


cdef inline int child_at(const double* sums, double* point) noexcept:
    """Return the child that `point` lies in, and count `point` from the start of that child."""
    cdef double[FAN + 1] starts
    cdef int i, child = 0
    starts[0] = 0
    for i in range(FAN):
        starts[i + 1] = starts[i] + sums[i]
        child += starts[i + 1] <= point[0]
    # Rounding can leave the point just past the end. It then goes to the last child with any mass.
    while child == FAN or (child > 0 and sums[child] == 0):
        child -= 1
    point[0] -= starts[child]
    return child
