# One leaf of every step.

from obswire._memory.native cimport POOLED_FROM, pooled_buffer
from obswire._tree.python_api cimport array_over, set_base

cdef object BOOL = np.bool_, INT64 = np.int64, FLOAT32 = np.float32, FLOAT64 = np.float64
cdef int64_t EXACT_IN_DOUBLE = 1LL << 53

cdef enum:
    PREFETCH_AHEAD = 8
    MOST_KEPT_FILL = 4096
    DECODING_COST = 4  # About how many times longer decoding takes than copying.


@cython.final
cdef class Column:
    """The leaves themselves in `cells`; or, with a `pool`, the uint32 slots of their frames.

    Args:
        like: An array of no leaves, with their shape and stored dtype.
        dtype: That of drawn leaves. The stored one is wider if the columns of a pool differ.
        convert: Is given each leaf that cannot be copied as it is, and whether it is a batch. It
            returns a C-contiguous array of the stored dtype, or None to refuse the leaf.
        fill: Returns the bytes to store for None.
        rounds: Whether floats may be rounded to `dtype`.
        axis: That of the leaf along which frames are stacked. With None, a leaf is one frame.
    """

    def __init__(
        self, Rows cells not None, cnp.ndarray like not None, dtype, convert, fill, bint rounds,
        Pool pool=None, axis=None,
    ):
        shape = (<object>like).shape[1:]
        self.cells = cells
        self.like = like
        self.dtype = dtype
        self.convert = convert
        self.fill = fill
        self.rounds = rounds
        self.pool = pool
        self.is_widened = dtype != like.dtype
        self.leaf_bytes = prod(shape) * like.itemsize
        self.frames = 1 if axis is None else shape[axis]
        self.frame_bytes = self.leaf_bytes // max(1, self.frames)
        self.pieces = 1 if axis is None else prod(shape[:axis])
        if cells.width != (self.leaf_bytes if pool is None else 4 * self.frames):
            raise ValueError(f"cells of {cells.width} bytes are not for leaves of shape {shape}")
        if self.pieces > 1:
            self.unstacked = Rows(np.zeros((self.frames, self.frame_bytes), np.uint8))
        is_small_number = dtype.kind in "biuf" and dtype.isnative and dtype.itemsize <= 8
        is_small_number &= not cnp.PyArray_ISUSERDEF(like)  # numpy cannot read their scalars.
        self.scalar_type = dtype.type if is_small_number and pool is None and not shape else None

    cdef inline uint32_t* slots(self, Py_ssize_t position) noexcept nogil:
        return <uint32_t*>self.cells.row(position)

    # Staging: pointing `source` at the bytes to store, with `stride` bytes from step to step.

    cdef inline stage(self, leaf, bint batched):
        """Accept what `flatten` gave, and return what keeps `source` alive; or return None."""
        cdef bint is_scalar
        self.stride = 0
        if leaf is None:
            return self.stage_fill()
        if leaf is PRESENT:
            return leaf if self.stage_scalar(True) else None
        if not batched:
            is_scalar = self.scalar_type is not None and self.stage_scalar(leaf)
            return leaf if is_scalar else self.stage_array(leaf, False)
        array = self.stage_entries(leaf) if type(leaf) is Entries else self.stage_array(leaf, True)
        self.stride = self.leaf_bytes
        return array

    cdef bytes stage_fill(self):
        cdef bytes fill = self.fill() if self.kept_fill is None else self.kept_fill
        if len(fill) != self.leaf_bytes:
            raise ValueError(f"a fill of {len(fill)} bytes is not for leaves of {self.leaf_bytes}")
        if self.leaf_bytes <= MOST_KEPT_FILL:
            self.kept_fill = fill
        self.source = PyBytes_AsString(fill)
        return fill

    cdef stage_entries(self, Entries entries):
        """Accept `entries` as one new array, and return it; or return None."""
        cdef cnp.ndarray array = self.new_leaves(new_vector(len(entries.leaves), cnp.NPY_UINT8))
        cdef char* target = cnp.PyArray_BYTES(array)
        for leaf in entries.leaves:
            owner = self.stage(leaf, False)
            if owner is None:
                return None
            memcpy(target, self.source, self.leaf_bytes)
            target += self.leaf_bytes
        self.source = cnp.PyArray_BYTES(array)
        return array

    cdef bint stage_scalar(self, leaf) except -1:
        """Accept a number that needs no array."""
        cdef int overflow = 0
        cdef int64_t integer
        kind = type(leaf)
        if kind is self.scalar_type:
            cnp.PyArray_ScalarAsCtype(leaf, &self.scalar)
        elif kind is float and self.scalar_type is FLOAT64:
            self.scalar.real = leaf
        elif kind is bool and self.scalar_type is BOOL:
            self.scalar.truth = leaf is True
        elif kind is int:
            integer = PyLong_AsLongLongAndOverflow(leaf, &overflow)
            if self.scalar_type is INT64:
                self.scalar.integer = integer
            elif self.scalar_type is FLOAT64 and -EXACT_IN_DOUBLE <= integer <= EXACT_IN_DOUBLE:
                self.scalar.real = <double>integer
            else:
                return False
        elif kind is float and self.rounds and self.scalar_type is FLOAT32:
            if not fabs(<double>leaf) <= FLT_MAX:
                return False
            self.scalar.single = <float><double>leaf
        else:
            return False
        self.source = <const char*>&self.scalar
        return not overflow

    cdef cnp.ndarray stage_array(self, leaf, bint batched):
        """Accept a leaf, and return the array that `source` points into; or return None."""
        if self.is_widened or not (
            cnp.PyArray_CheckExact(leaf)
            and cnp.PyArray_IS_C_CONTIGUOUS(<cnp.ndarray>leaf)
            and cnp.PyArray_EquivArrTypes(<cnp.ndarray>leaf, self.like)
        ):
            leaf = self.convert(leaf, batched)
            if leaf is None:
                return None
        cdef cnp.ndarray array = leaf
        cdef int axis, axes = cnp.PyArray_NDIM(self.like) - 1
        if cnp.PyArray_NDIM(array) != axes + batched:
            return None
        for axis in range(axes):
            if cnp.PyArray_DIM(array, axis + batched) != cnp.PyArray_DIM(self.like, axis + 1):
                return None
        self.source = cnp.PyArray_BYTES(array)
        return array

    cdef inline void write(self, Py_ssize_t position, Py_ssize_t first, Py_ssize_t count) noexcept:
        """Copy `count` staged leaves, from number `first` on, to the rows from `position` on."""
        cdef Py_ssize_t i
        if self.stride or count == 1:
            self.cells.write(position, self.source + first * self.stride, count)
        else:
            for i in range(count):
                memcpy(self.cells.row(position + i), self.source, self.leaf_bytes)

    cdef inline const char* staged_frames(self, Py_ssize_t index) noexcept:
        """The frames of one staged leaf, one after another."""
        cdef const char* leaf = self.source + index * self.stride
        if self.pieces == 1:
            return leaf
        ow_transpose(
            self.unstacked.base, leaf, self.pieces, self.frames, self.frame_bytes // self.pieces
        )
        return self.unstacked.base

    cdef cnp.ndarray new_leaves(self, cnp.ndarray positions, bint is_draw=False):
        """An array with room for a leaf in the place of each position.

        Draws come again and again, so a large one reuses the memory of those before it.
        """
        cdef cnp.npy_intp[128] shape  # Each of the two arrays has at most 64 axes.
        cdef int outer = cnp.PyArray_NDIM(positions), inner = cnp.PyArray_NDIM(self.like) - 1
        memcpy(shape, cnp.PyArray_DIMS(positions), outer * sizeof(cnp.npy_intp))
        memcpy(shape + outer, cnp.PyArray_DIMS(self.like) + 1, inner * sizeof(cnp.npy_intp))
        dtype = self.like.descr
        cdef Py_ssize_t nbytes = cnp.PyArray_SIZE(positions) * self.leaf_bytes
        if is_draw and nbytes >= POOLED_FROM:
            memory = pooled_buffer(nbytes)
            array = array_over(memory.data, dtype, outer + inner, <Py_ssize_t*>shape, True)
            set_base(array, <PyObject*>memory)
            return array
        Py_INCREF(dtype)  # PyArray_Empty steals a reference.
        return PyArray_Empty(outer + inner, shape, <cnp.PyArray_Descr*>dtype, 0)

    cdef inline void prefetch(self, const uint32_t* slots, Py_ssize_t ahead) noexcept nogil:
        """Start to load the frames of the leaf that is `ahead` leaves further on in `slots`."""
        cdef const char* row
        cdef Py_ssize_t i
        for i in range(ahead * self.frames, (ahead + 1) * self.frames):
            row = self.pool.slab.row(slots[i])
            ow_prefetch(row)
            ow_prefetch(row + min(64, self.pool.slab.width - 1))

    cdef inline bint assemble(self, char* leaf, const uint32_t* slots) noexcept nogil:
        """Put a leaf together from its frames. Return False if one of them is damaged."""
        cdef char* frames = leaf if self.pieces == 1 else self.unstacked.base
        cdef const char* frame
        cdef Py_ssize_t i
        for i in range(self.frames):
            frame = self.pool.view(slots[i], self.frame_bytes)
            if frame == NULL:
                return False
            memcpy(frames + i * self.frame_bytes, frame, self.frame_bytes)
        if self.pieces > 1:
            ow_transpose(leaf, frames, self.frames, self.pieces, self.frame_bytes // self.pieces)
        return True


ctypedef struct Assembly:
    PyObject* column
    char* leaf
    const uint32_t* slots


cdef assemble_together(list pooled, Py_ssize_t count):
    """For each `(column, leaves, slots)`, fill `count` leaves from the frames in those slots.

    This goes step by step and not column by column, since a step's columns have frames in common,
    which are then read or decoded only once.
    """
    cdef Py_ssize_t i, nbytes = 0, columns = len(pooled)
    cdef cnp.ndarray memory = new_vector(columns * sizeof(Assembly), cnp.NPY_UINT8)
    cdef Assembly* work = <Assembly*>cnp.PyArray_DATA(memory)
    cdef cnp.ndarray leaves, slots
    cdef bint is_whole, is_compressed = False
    for i in range(columns):
        column, leaves, slots = pooled[i]
        work[i].column = <PyObject*>column
        work[i].leaf = cnp.PyArray_BYTES(leaves)
        work[i].slots = <uint32_t*>cnp.PyArray_DATA(slots)
        nbytes += cnp.PyArray_NBYTES(leaves)
        is_compressed |= type(column.pool) is CompressedPool
    if nbytes * (DECODING_COST if is_compressed else 1) < UNLOCKED_COPY_FROM:
        is_whole = assemble_rows(work, columns, count)
    else:
        with nogil:
            is_whole = assemble_rows(work, columns, count)
    if not is_whole:
        raise ValueError("the steps are damaged: a compressed frame does not decode")


cdef bint assemble_rows(Assembly* work, Py_ssize_t columns, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t row, i
    for row in range(count):
        for i in range(columns):
            if row + PREFETCH_AHEAD < count:
                (<Column>work[i].column).prefetch(work[i].slots, PREFETCH_AHEAD)
            if not (<Column>work[i].column).assemble(work[i].leaf, work[i].slots):
                return False
            work[i].leaf += (<Column>work[i].column).leaf_bytes
            work[i].slots += (<Column>work[i].column).frames
    return True
