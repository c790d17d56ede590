# The description of a nested value. docs/architecture.md has a picture of one.

cimport cython
from libc.stdint cimport uint64_t

cdef enum:
    DEPTH_LIMIT = 500
    LEAF_LIMIT = 1000000
    DIMENSION_LIMIT = 64
    INLINE_DIMENSIONS = 4

# What a part of a value is. These numbers are stored in messages: see docs/wire-format.md.
cdef enum Tag:
    CONTAINER = 0  # Any but a plain dict, list or tuple. A message uses tags 18 to 21 for some.
    NONE = 1
    BOOL = 2
    INT = 3
    FLOAT = 4
    COMPLEX = 5
    SCALAR = 6  # A numpy scalar.
    BIG_INT = 7
    STR = 8
    BYTES = 9
    ARRAY = 10
    NUMBERS = 11  # A list of numbers, which a message holds as one array.
    LIST = 12
    TUPLE = 13
    DICT = 14
    KEY = 15
    REPEAT = 16
    OBJECT = 17  # Any other leaf. A message holds it as a pickle.
    NAMEDTUPLE = 18
    DATACLASS = 19
    ENUM = 20
    ORDERED_DICT = 21
    SET = 22
    FROZENSET = 23
    TENSOR = 24
    POOLED_STR = 25
    POOLED_BYTES = 26
    FIXED_SIZE = 27  # A leaf that has a `LeafKind`.

@cython.no_gc
cdef class TreeSpec:
    cdef Tag tag
    cdef readonly object cls  # None if it was read from a signature.
    # A container has a child for each key. A leaf has None for both.
    cdef readonly tuple keys, children
    cdef object cached_node
    cdef bint is_plain  # It is a dict, a list, or a tuple with nothing but its items.
    # A number, an array or a tensor has a dtype. In a signature, the first axis has no length.
    cdef readonly object dtype
    cdef int ndim
    cdef Py_ssize_t* dims
    cdef Py_ssize_t inline_dims[INLINE_DIMENSIONS]
    cdef uint64_t row_bytes  # The size of one entry along the first axis; or of a scalar.
    cdef uint64_t offset  # Where its bytes lie, if all leaves are packed into one buffer.
    cdef uint64_t argument  # What a signature has after the tag, such as a class's identity.

    cdef int set_shape(self, dtype, int ndim, const Py_ssize_t* dims) except -1
    cdef int set_container(self, node, tuple children) except -1
    cdef object open(self, value)
    cdef object build(self, list parts)
    cdef bint gather(self, value, list leaves) except -1
    cdef object assemble(self, leaves)

cdef object MISSING

cpdef TreeSpec spec_of(value)
cdef object child_in(opened, TreeSpec spec, Py_ssize_t index)
cdef object array_in(tensor)
cdef object tensor_over(array)
cdef int check_depth(int depth) except -1
cdef object too_many_leaves()

cdef inline uint64_t size_bytes(TreeSpec leaf) noexcept:
    return leaf.row_bytes * leaf.dims[0] if leaf.ndim else leaf.row_bytes
