# The codec's classes, and the functions that the transport's extension calls.

cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport uint8_t, uint16_t, uint32_t, uint64_t

# ---- wire.pxi ----

cdef enum:
    ALIGNMENT = 64
    NODE_ID_SIZE = 28

cdef struct Origin:
    uint32_t pid
    uint8_t node[NODE_ID_SIZE]

cdef struct Preamble:
    uint32_t arrow[3]  # Arrow's continuation mark, schema size, and offset of the schema's root.
    uint32_t magic
    uint16_t version
    uint16_t flags
    Origin sender
    uint32_t signature_size
    uint32_t table_offset
    uint32_t table_size

cdef enum Flag:
    HAS_REPEATS = 1
    HAS_POOL = 2
    HAS_PICKLE = 4

# docs/wire-format.md says what follows each tag in a signature.
cdef enum Tag:
    NONE = 1
    BOOL = 2
    INT = 3
    FLOAT = 4
    COMPLEX = 5
    SCALAR = 6
    BIG_INT = 7
    STR = 8
    BYTES = 9
    ARRAY = 10
    NUMBERS = 11
    LIST = 12
    TUPLE = 13
    DICT = 14
    KEY = 15
    REPEAT = 16
    PICKLE = 17
    NAMEDTUPLE = 18
    DATACLASS = 19
    ENUM = 20
    ORDERED_DICT = 21
    SET = 22
    FROZENSET = 23
    TENSOR = 24
    POOLED_STR = 25
    POOLED_BYTES = 26

cdef void copy_bytes(char* target, const char* source, size_t size, uint64_t backlog) noexcept

# ---- buffer.pxi ----

# `no_gc` must stand here too, or the collector would clear a subclass before its `__dealloc__` ran.
@cython.no_gc
cdef class Buffer:
    cdef char* data  # It is NULL while there are no bytes.
    cdef readonly uint64_t size
    cdef uint64_t backlog  # The receiver will read this many other bytes before these.
    cdef bint is_shared
    cdef public bint writable
    cdef readonly Py_ssize_t exports
    cdef bint* alive  # A flag in this buffer's batch, which is cleared when the buffer is freed.
    cdef void* allocation
    cdef object large_allocation
    cdef list spares

    cdef int begin_write(self, uint64_t size) except -1
    cdef void end_write(self) noexcept
    cdef int check_readable(self) except -1
    cdef void tell_batch(self) noexcept

cpdef Buffer private_buffer(uint64_t size, list spares=*)

# ---- scratch.pxi ----

cdef struct Scratch:
    char* data
    size_t size, capacity

cdef struct Sighting:
    void* address  # It is owned, or another object could take the address and pass for a repeat.
    uint32_t number
    bint unfinished  # It is a tuple or a set, and its items are still being packed.

# The objects met so far, by address, in a hash table that is never more than half full.
cdef struct Memo:
    Sighting* slots
    size_t count, capacity

# ---- kinds.pxi ----

@cython.final
cdef class Kind:
    cdef object cls
    cdef Tag tag
    cdef bint is_plain, has_dict, is_sequences
    cdef uint64_t identity
    cdef bytes definition
    cdef tuple names
    cdef dict members
    cdef list lookups

    cdef bint is_current(self) except -1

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

# ---- draft.pxi ----

@cython.final
cdef class Draft:
    cdef readonly uint64_t size
    cdef readonly bint pickled  # Some part of the value needed pickle.
    cdef readonly list handles  # The object refs and actor handles in the value, or None.
    cdef Plan plan
    cdef Scratch signature, table, leaves, pool
    cdef Memo memo
    cdef dict pooled  # The number of each text in the pool.
    cdef list odd  # The parts that are left to pickle, or None.
    cdef size_t leaf_count, column_count, scalar_count, text_count
    cdef uint16_t flags
    cdef bint merges_repeats
    cdef bint is_stuck  # The value cannot be packed part by part.
    # In an Unstacker's draft the arrays are columns of `rows` rows, and one row is written.
    cdef Py_ssize_t rows, row
    cdef Scratch cells
    # These are set only while a plan is being made.
    cdef list columns
    cdef dict definitions
    cdef str name

    cdef void clear(self) noexcept
    cdef int measure(self, value) except -1
    cdef int walk(self, value, bint as_one_pickle) except -1
    cdef int find_plan(self, value, bint as_one_pickle) except -1
    cdef bint pickle_odd_parts(self, value) except -1
    cdef int write_to(self, char* message, uint64_t backlog, bint with_arrays) except -1

cdef Draft measured(value, bint merges_repeats)
cdef void recycle(Draft draft) noexcept

# ---- unpack.pxi ----

cpdef object decode_slot(Buffer message)

# ---- template.pxi ----

@cython.final
cdef class Template:
    cdef Buffer message
    cdef Scratch entries

    cdef bint fill(self, value) except -1
    cdef bint matches(self, Buffer message) noexcept
    cdef object read(self, Buffer message, PyObject* old_value, Buffer old_message)

cdef Template template_for(Draft draft)
cdef Template template_like(Buffer message)

cdef inline bint needs_new_template(size_t* misses) noexcept:
    """Count a message that did not fit. One or two in a row are no more than an episode's end."""
    misses[0] += 1
    return misses[0] % 64 == 3

# ---- batch.pxi ----

cdef class BatchBase:
    cdef Buffer memory  # It is None once the batch is released.
    cdef PyObject* watched  # The same buffer, not owned. It is valid while `memory_alive` is set.
    cdef bint memory_alive, lent
    cdef readonly bint _is_shared  # Other readers have the same memory.
    cdef object unpacked, handles, published_as

    cdef Buffer checked(self)
    cdef void end(self) noexcept
    cdef void unwatch(self) noexcept
    cdef bint was_read(self) noexcept
    cdef object read(self, bint as_copy)
    cdef object current_value(self)

cdef BatchBase new_batch(Buffer memory)
cdef BatchBase renewed_batch(PyObject* spare, Buffer memory)

# ---- schema.pxi ----

cdef enum:
    FIELD_DIMENSION_LIMIT = 8

# A number, an array or a tensor of a value, which goes into a column.
cdef struct Field:
    PyObject* dtype  # It is one of the common dtypes, which are never freed.
    uint64_t size  # Its bytes; or for concat, those of one of its rows.
    uint64_t offset  # Where it lies in the body of a message, if there is a layout.
    int ndim
    Py_ssize_t shape[FIELD_DIMENSION_LIMIT]

@cython.final
cdef class Part:
    cdef int form
    cdef readonly object cls, node
    cdef readonly Py_ssize_t column
    cdef readonly tuple keys, children

@cython.final
cdef class Schema:
    cdef Part root
    cdef Scratch fields
    cdef Py_ssize_t count, parts_left, last_count
    cdef uint64_t row_size
    cdef bint is_concat, has_texts, has_lists

    cdef Part survey(self, value, int depth)
    cdef bint add_field(self, Part part, dtype, int ndim, Py_ssize_t* shape) except -1

# ---- layout.pxi ----

# Some bytes of a message's body.
cdef struct Span:
    uint64_t offset, size

@cython.final
cdef class Layout:
    cdef bytes signature, fixed_bytes
    cdef uint64_t body_size
    cdef Scratch fixed_spans
    cdef Schema schema
    cdef list kinds
    cdef dict heads
    cdef bytes last_head
    cdef uint64_t last_fingerprint

    cdef bint matches(self, const Preamble* head, uint64_t size) noexcept
    cdef bytes head_like(self, const Preamble* head)

# ---- columns.pxi ----

# A column in memory: `runs` times over, there are `capacity` rows of `run_size` bytes each.
cdef struct Column:
    char* data
    Py_ssize_t runs, run_size, capacity, filled
    int axis
    bint is_out
    # The leaf of the value that is being added: an array, which is owned, or else a number.
    PyObject* array
    Py_ssize_t rows
    uint64_t number[2]

# ---- stacker.pxi ----

@cython.final
cdef class Stacker:
    cdef readonly Py_ssize_t count
    cdef Py_ssize_t limit, axis, expected
    cdef Py_ssize_t room  # Every column has room for at least this many rows.
    cdef bint is_concat, decodes, is_direct
    cdef object out, optional
    cdef Schema schema
    cdef Layout layout
    cdef list arrays, targets, heads, new_gaps
    cdef dict gaps
    cdef Scratch columns, senders, staging, ends
    cdef Scratch copies  # Those that are put off, to be made by two threads.
    cdef list sources  # What keeps their sources alive. It is None unless copies may be put off.

    cdef bint add(self, const char* message, uint64_t size) except -1
    cdef bint add_laid_out(self, const char* message, uint64_t size, owner) except -1
    cdef bint add_decoded(self, const char* message, uint64_t size) except -1
    cpdef bint add_value(self, value, message=*) except -1
    cpdef object result(self)
    cpdef list values(self)
    cpdef list messages(self)

cdef Stacker new_stacker(Py_ssize_t limit, Py_ssize_t axis, out)

# ---- unstacker.pxi ----

@cython.final
cdef class Unstacker:
    cdef Draft draft
    cdef list drafts
    cdef Py_ssize_t rows

    cpdef uint64_t largest(self)
    cpdef Draft row(self, Py_ssize_t index)
