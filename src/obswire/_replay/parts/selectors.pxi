# Choosing the steps of a draw: uniformly, or in proportion to their priorities.

cdef class Selector:
    """Picks among the steps of `ring` uniformly, with the bits of a numpy `BitGenerator`."""

    def __init__(self, Ring ring not None, generator):
        self.ring = ring
        self.generator = generator
        self.random = <bitgen_t*>PyCapsule_GetPointer(generator.capsule, "BitGenerator")

    def pick(self, Py_ssize_t count):
        """The indices of `count` steps, with replacement; or None if no step can be drawn."""
        if self.ring.length == 0:
            return None
        cdef cnp.ndarray indices = new_vector(count, cnp.NPY_INT64)
        cdef Py_ssize_t i
        for i in range(count):
            int64s(indices)[i] = random_below(self.random, self.ring.length)
        return indices

    def masses(self, indices):
        """What the chance of each of `indices` is in proportion to."""
        return np.ones(len(indices))

    def weights(self, indices, double beta):
        """The importance weight of each of `indices`, as float32."""
        return np.ones(len(indices), np.float32)


cdef inline uint64_t random_below(bitgen_t* random, uint64_t bound) noexcept:
    """An unbiased number, by Lemire's method: for 32 bits, the one that numpy would give."""
    cdef uint64_t product, bits
    if bound == 1:
        return 0
    if bound >> 32:
        while True:
            bits = random.next_uint64(random.state)
            if bits >= (0 - bound) % bound:
                return bits % bound
    while True:
        product = random.next_uint32(random.state) * bound
        if <uint32_t>product >= bound or <uint32_t>product >= (<uint64_t>1 << 32) % bound:
            return product >> 32


@cython.final
cdef class Prioritized(Selector):
    """Picks each step in proportion to its mass, which is `priority ** alpha`.

    `highest` is the highest priority given so far, and negative before any.
    """

    def __init__(self, Ring ring not None, generator, double alpha, double highest):
        Selector.__init__(self, ring, generator)
        self.alpha = alpha
        self.highest = highest
        self.tree = SumTree(ring.capacity)

    def pick(self, Py_ssize_t count):
        if self.tree.total == 0:
            return None
        cdef cnp.ndarray indices = new_vector(count, cnp.NPY_INT64)
        cdef cnp.ndarray points = new_vector(count, cnp.NPY_DOUBLE)
        cdef Py_ssize_t i
        for i in range(count):
            doubles(points)[i] = self.random.next_double(self.random.state) * self.tree.total
        self.tree.locate(doubles(points), int64s(indices), count)
        for i in range(count):
            int64s(indices)[i] = self.ring.index(int64s(indices)[i])
        return indices

    def masses(self, indices):
        return self.tree.leaves[self.ring.positions(indices)]

    def weights(self, indices, double beta):
        # In `(N * P) ** -beta` over its largest value, N and the total mass cancel.
        cdef cnp.ndarray positions = self.ring.positions(indices)
        cdef Py_ssize_t i, count = cnp.PyArray_SIZE(positions)
        cdef cnp.ndarray weights = new_vector(count, cnp.NPY_FLOAT)
        cdef float* out = <float*>cnp.PyArray_DATA(weights)
        for i in range(count):
            out[i] = <float>pow(self.tree.least / self.tree.sums[0][int64s(positions)[i]], beta)
        return weights

    def save(self):
        """A copy of the mass of each step, oldest first."""
        return np.concatenate(self.ring.runs(self.tree.leaves))

    def restore(self, masses):
        """Take the masses that `save` gave, apart from those of steps that have left since."""
        masses = masses[len(masses) - self.ring.length :]
        older, newer = self.ring.runs(self.tree.leaves)
        older[:], newer[:] = masses[: len(older)], masses[len(older) :]
        self.refresh()

    def refresh(self):
        """Check the masses that were written to the tree's leaves, and sum them."""
        cdef Py_ssize_t position
        for position in range(self.ring.capacity):
            if not 0 <= self.tree.sums[0][position] <= 2 * LARGEST_MASS:
                raise ValueError("the steps are damaged: a priority is negative or not finite")
        self.tree.refresh_range(0, self.ring.capacity)

    def update(self, ids, priorities):
        """Change the priorities of the steps that are still held, and ignore the others.

        If any id has not been given out yet, change nothing and return False.
        """
        cdef cnp.ndarray named = contiguous(ids, cnp.NPY_INT64)
        cdef cnp.ndarray given = contiguous(priorities, cnp.NPY_DOUBLE)
        cdef Py_ssize_t i, index, held = 0
        cdef Py_ssize_t count = min(cnp.PyArray_SIZE(named), cnp.PyArray_SIZE(given))
        cdef cnp.ndarray positions = new_vector(count, cnp.NPY_INT64)
        for i in range(count):
            if not 0 <= int64s(named)[i] < self.ring.first_id + self.ring.length:
                return False
        for i in range(count):
            index = int64s(named)[i] - self.ring.first_id
            if index >= 0:
                int64s(positions)[held] = self.ring.position(index)
                self.tree.sums[0][int64s(positions)[held]] = self.mass_of(doubles(given)[i])
                self.highest = max(self.highest, doubles(given)[i])
                held += 1
        self.tree.refresh_each(int64s(positions), held)
        return True

    cdef void replace(
        self, Py_ssize_t start, Py_ssize_t evicted, const double* priorities, Py_ssize_t count
    ) noexcept:
        """Follow a write of `count` steps, in which `evicted` left from position `start` on.

        Without `priorities`, the new steps get the highest one so far, or 1 if none was above 0.
        """
        cdef Ring ring = self.ring
        cdef double* masses = self.tree.sums[0]
        cdef double default = 1 if priorities or self.highest <= 0 else self.mass_of(self.highest)
        cdef Py_ssize_t i, first = ring.length - count
        for i in range(evicted):
            masses[(start + i) % ring.capacity] = 0
        for i in range(count):
            if priorities:
                self.highest = max(self.highest, priorities[i])
            if first + i >= 0:
                masses[ring.position(first + i)] = (
                    self.mass_of(priorities[i]) if priorities else default
                )
        first = max(0, first)
        if start != ring.position(first) or evicted > ring.length - first:
            self.refresh_run(start, evicted)
        self.refresh_run(ring.position(first), ring.length - first)

    cdef void refresh_run(self, Py_ssize_t start, Py_ssize_t count) noexcept:
        cdef Py_ssize_t before_wrap = min(count, self.ring.capacity - start)
        self.tree.refresh_range(start, start + before_wrap)
        self.tree.refresh_range(0, count - before_wrap)

    cdef inline double mass_of(self, double priority) noexcept:
        # A priority that is not zero keeps a chance, even where the power would underflow.
        return max(pow(priority, self.alpha), DBL_MIN) if priority > 0 else 0


# The masses of any number of steps can be added without overflow.
cdef double LARGEST_MASS = 1e280


def first_bad_priority(priorities, double alpha):
    """The index of the first priority that is negative, not a number or too large; or -1."""
    cdef cnp.ndarray given = contiguous(priorities, cnp.NPY_DOUBLE)
    cdef double most = LARGEST_MASS if alpha <= 1 else pow(LARGEST_MASS, 1 / alpha)
    cdef Py_ssize_t i
    for i in range(cnp.PyArray_SIZE(given)):
        if not 0 <= doubles(given)[i] <= most:
            return i
    return -1
