# The codec's classes, and the functions that the transport's extension calls.

cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport uint8_t, uint16_t, uint32_t, uint64_t

# ---- wire.pxi ----

cdef enum:
    ALIGNMENT = 64
    NODE_ID_SIZE = 28

cdef struct Preamble:
    uint32_t arrow[3]  # continuation mark, size of the schema message, offset of its root table
    uint32_t magic
    uint16_t version
    uint16_t has_repeats
    uint32_t pid
    uint8_t node[NODE_ID_SIZE]
    uint32_t signature_size
    uint32_t table_offset
    uint32_t table_size

cdef enum Tag:
    NONE = 1
    BOOL = 2
    INT = 3
    FLOAT = 4
    COMPLEX = 5
    SCALAR = 6  # dtype: a numpy scalar
    BIG_INT = 7  # as hexadecimal text
    STR = 8
    BYTES = 9
    ARRAY = 10  # dtype, u8 ndim, u32 for each dimension but the first
    NUMBERS = 11  # dtype: a list of bools, of ints or of floats
    LIST = 12  # u32 length, then the items
    TUPLE = 13
    DICT = 14  # u32 length, then key, value, key, value, ...
    KEY = 15  # u8 length, then UTF-8
    REPEAT = 16  # u32: which of the containers, arrays and long texts so far
    PICKLE = 17  # the whole value, as three leaves: a pickle, its buffers' sizes, its buffers

cdef void copy_bytes(char* target, const char* source, size_t size, uint64_t backlog) noexcept

# ---- buffer.pxi ----

cdef class Buffer:
    cdef char* data  # NULL while there are no bytes
    cdef readonly uint64_t size
    cdef uint64_t backlog  # how many other bytes the receiver will read before these
    cdef bint is_shared
    cdef public bint writable
    cdef readonly Py_ssize_t exports
    cdef bint* alive  # a flag in this buffer's batch, which is cleared when the buffer is freed
    cdef void* allocation
    cdef object large_allocation
    cdef list spares

    cdef int begin_write(self, uint64_t size) except -1
    cdef void end_write(self) noexcept
    cdef int check_readable(self) except -1

cpdef Buffer private_buffer(uint64_t size, list spares=*)

# ---- scratch.pxi ----

cdef struct Scratch:
    char* data
    size_t size, capacity

# The objects met so far, by address: a hash table that is never more than half full.
cdef struct Sighting:
    void* address  # It is owned, or another object could take the address and pass for a repeat.
    uint32_t number
    bint unfinished  # a tuple whose items are still being packed

cdef struct Memo:
    Sighting* slots
    size_t count, capacity

# ---- plan.pxi ----

# Where in the head Arrow wants one leaf's lengths, or 0 where it wants none.
cdef struct Patch:
    uint32_t rows, items, extent

@cython.final
cdef class Plan:
    cdef bytearray head_owner
    cdef bytes patches_owner
    cdef const Preamble* head
    cdef const Patch* patches
    cdef uint32_t body_size_at

    cdef bint fits(self, Scratch* signature) noexcept

# ---- pack.pxi ----

@cython.final
cdef class Draft:
    cdef readonly uint64_t size
    cdef readonly bint pickled
    cdef readonly list handles  # the object refs and actor handles in it, or None
    cdef Plan plan
    cdef Scratch signature, table, leaves
    cdef Memo memo
    cdef size_t leaf_count, column_count
    cdef bint merges_repeats, has_repeats
    # Set only while a plan is being made.
    cdef list columns
    cdef str name

    cdef void clear(self) noexcept
    cdef int measure(self, value) except -1
    cdef bint needs_pickle(self) noexcept
    cdef int add(self, value, int depth) except -1
    cdef int count_leaf(self) except -1
    cdef int add_atom(self, value) except -1
    cdef char* add_scalar(self, Tag tag, int code, size_t size) except NULL
    cdef int add_numpy_scalar(self, value) except -1
    cdef bint add_dtype(self, dtype) except -1
    cdef int add_text(self, Tag tag, value) except -1
    cdef int add_array(self, value) except -1
    cdef int add_leaf(self, source, uint64_t rows, uint64_t items, uint64_t size,
                      bint is_array) except -1
    cdef int add_sequence(self, value, int depth) except -1
    cdef bint add_numbers(self, list items) except -1
    cdef int add_vector(self, array) except -1
    cdef int add_dict(self, value, int depth) except -1
    cdef int add_pickle(self, payload, list buffers) except -1
    cdef bint enter(self, container, Py_ssize_t length, int depth) except -1
    cdef bint is_repeat(self, value) except -1
    cdef int describe(self, str form, dtype, tuple trailing_shape) except -1
    cdef int write_to(self, char* message, uint64_t backlog, bint with_arrays) except -1

cdef Draft measured(value, bint merges_repeats)
cdef void recycle(Draft draft) noexcept

# ---- batch.pxi ----

cdef class BatchBase:
    cdef Buffer memory  # None once released
    cdef PyObject* watched  # the same buffer, not owned; it is valid while `memory_alive` is set
    cdef bint memory_alive, lent
    cdef object unpacked, handles

    cdef Buffer checked(self)
    cdef void end(self) noexcept
    cdef object read(self, bint as_copy)
    cdef object current_value(self)

cdef BatchBase new_batch(Buffer memory)
