# The classes of the wire format, and the functions that the extension in `_shm` calls.

cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport uint8_t, uint16_t, uint32_t, uint64_t

from obswire._batch.native cimport Stacker
from obswire._memory.native cimport Buffer, Scratch
from obswire._tree.native cimport Tag, TreeSpec

# ---- wire.pxi ----

cdef enum:
    NODE_ID_SIZE = 28
    EARLY_LIMIT = 12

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

# ---- scratch.pxi ----

cdef struct Sighting:
    void* address  # It is owned, or another object could take the address and pass for a repeat.
    bint unfinished  # It is a tuple or a set, and its items are still being packed.

cdef struct Memo:
    Scratch sightings
    size_t count
    uint32_t* slots  # A hash table of each sighting's number plus 1, at most half full; or NULL.
    size_t capacity

# ---- classes.pxi ----

@cython.final
cdef class ClassInfo:
    cdef object cls
    cdef Tag tag
    cdef bint is_plain, has_dict, is_sequences
    cdef uint64_t identity
    cdef bytes definition
    cdef tuple names
    cdef dict members, positions
    cdef list lookups

    cdef bint is_current(self) except -1

# ---- schema.pxi ----

# Where in the head Arrow wants one leaf's lengths, or 0 where it wants none.
cdef struct Patch:
    uint32_t rows, items, extent

@cython.final
cdef class Schema:
    cdef bytes key
    cdef const char* signature  # It points into `key`.
    cdef size_t signature_size
    cdef TreeSpec spec
    cdef dict positions
    cdef Preamble* head  # It is NULL until a message of this schema is sent.
    cdef const Patch* patches
    cdef tuple head_owners  # What those two point into.
    cdef uint32_t body_size_at
    cdef list layouts  # None if its messages can have none.

    cdef inline bint fits(self, const char* signature, size_t size) noexcept
    cdef int make_head(self, uint16_t flags, dict kinds) except -1

# ---- draft.pxi ----

@cython.final
cdef class Draft:
    cdef readonly uint64_t size
    cdef readonly bint pickled  # Some part of the value needed pickle.
    cdef readonly list handles  # The object refs and actor handles in the value, or None.
    cdef Schema schema
    cdef Scratch signature, table, leaves, pool
    cdef Memo memo
    cdef dict pooled  # The number of each text in the pool.
    cdef dict tensors  # The packed ones, by address, and also by `view_key` where two share one.
    cdef list to_pickle  # The parts that are left to pickle, or None.
    cdef size_t leaf_count, column_count, text_count
    cdef uint16_t flags
    cdef bint merges_repeats
    cdef bint cannot_pack  # The value cannot be packed part by part.
    # In an Unstacker's draft the arrays are columns of `rows` rows, and one row is written.
    cdef Py_ssize_t rows, row
    cdef Scratch cells
    cdef bint has_classes
    cdef dict classes  # Each `ClassInfo` by its identity, but only while a head is being made.

    cdef void clear(self) noexcept
    cdef int measure(self, value) except -1
    cdef int walk(self, value, bint as_one_pickle) except -1
    cdef int find_schema(self, value, bint as_one_pickle) except -1
    cdef bint pickle_the_rest(self, value) except -1
    cdef int write_to(self, char* message, uint64_t backlog, bint with_arrays) except -1

cdef Draft measured(value, bint merges_repeats)
cdef void recycle(Draft draft) noexcept
cdef void copy_message(char* target, const char* message, uint64_t size, uint64_t backlog) noexcept

# ---- unpack.pxi ----

cpdef object decode_slot(Buffer message)

# ---- batch.pxi ----

cdef class BatchBase:
    cdef Buffer memory  # It is None once the batch is released.
    cdef PyObject* watched  # The same buffer, not owned. It is valid while `memory_alive` is set.
    cdef bint memory_alive, lent
    cdef readonly bint _is_shared  # Other readers have the same memory.
    cdef object unpacked, handles, published_as
    # The leaves that `batch[key]` has given before there was a `value`. They are owned.
    cdef PyObject* early[EARLY_LIMIT]
    cdef Py_ssize_t early_count  # Those from here on are NULL.

    cdef void end(self) noexcept

cdef BatchBase new_batch(Buffer memory)

# ---- layout.pxi ----

# Some bytes of a message's body.
cdef struct Span:
    uint64_t offset, size

@cython.final
cdef class Layout:
    cdef TreeSpec spec
    cdef bytes head, fixed_bytes
    cdef uint64_t body_size
    cdef Scratch fixed_spans
    cdef list kinds  # Its classes, which may be defined anew.

    cdef inline bint matches(self, const Preamble* head, uint64_t size) noexcept
    cdef Buffer blank_message(self)

# ---- stacking.pxi ----

@cython.final
cdef class MessageStacker(Stacker):
    # For each row: its message, or else the layout and the binding that make that again.
    cdef list sources
    cdef tuple last_source
    cdef Scratch senders
    cdef object error

    cdef Py_ssize_t room_left(self) noexcept
    cdef bint add_message(self, const char* message, uint64_t size, bint defers=*) except -1
    cdef void finish_deferred(self) noexcept
    cdef bint add_laid_out(self, const char* message, uint64_t size) except -1
    cpdef add_decoded(self, value, message)
    cpdef object result(self)

cdef MessageStacker stacker_for_group(Py_ssize_t count)

# ---- unstacker.pxi ----

@cython.final
cdef class Unstacker:
    cdef Draft draft
    cdef list drafts
    cdef Py_ssize_t rows

    cpdef uint64_t largest(self)
    cpdef Draft row(self, Py_ssize_t index)
