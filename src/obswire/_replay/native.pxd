# The classes of the replay extension. A table is made of four parts:
#
#     Table ─┬─ Ring        which steps are held, and in which rows
#            ├─ Storage     their data: Structure, and a Column for each leaf
#            │                 a Column may keep its frames in a Pool, whose memory is a Slab
#            ├─ StepLinks   which step follows which, by their Keys
#            └─ Selector    which steps a draw takes; Prioritized does that with a SumTree

cimport cython
cimport numpy as cnp
from libc.stdint cimport int32_t, int64_t, uint8_t, uint32_t, uint64_t

from obswire._tree.native cimport TreeSpec

cdef extern from "numpy/random/bitgen.h":
    ctypedef struct bitgen_t:
        void* state
        uint64_t (*next_uint64)(void* state) noexcept
        uint32_t (*next_uint32)(void* state) noexcept
        double (*next_double)(void* state) noexcept


@cython.final
cdef class Rows:
    cdef readonly cnp.ndarray array
    cdef Py_ssize_t width  # The bytes of a row.
    cdef char* base
    cdef size_t size

    cdef hold(self, cnp.ndarray array)
    cdef resize(self, Py_ssize_t count)
    cdef char* row(self, Py_ssize_t index) noexcept nogil
    cdef void write(self, Py_ssize_t index, const char* source, Py_ssize_t count) noexcept
    cdef void gather(self, char* target, const int64_t* indices, Py_ssize_t count) noexcept


@cython.final
cdef class Ring:
    cdef readonly Py_ssize_t capacity
    cdef readonly Py_ssize_t length
    cdef readonly Py_ssize_t start  # The position of the oldest step.
    cdef readonly int64_t first_id  # The id of the oldest step.

    cdef Py_ssize_t position(self, Py_ssize_t index) noexcept nogil
    cdef Py_ssize_t index(self, Py_ssize_t position) noexcept
    cdef Py_ssize_t before_wrap(self) noexcept
    cdef void drop(self, Py_ssize_t count) noexcept
    cdef cnp.ndarray checked(self, indices)
    cdef cnp.ndarray positions(self, indices)


@cython.final
cdef class Entries:
    cdef tuple leaves


@cython.final
cdef class Structure(TreeSpec):
    cdef readonly object settings
    cdef readonly bint is_null, is_nullable, takes_none
    cdef readonly Py_ssize_t size  # How many columns there are.
    cdef bint is_optional, is_plain_leaf

    cdef bint flatten_step(self, value, list leaves, Py_ssize_t most_rows) except -1
    cdef bint flatten_part(self, value, list leaves, Py_ssize_t most_rows) except -1
    cdef bint flatten_entries(self, column, list leaves) except -1


@cython.final
cdef class Slab:
    cdef readonly Py_ssize_t width
    cdef readonly Py_ssize_t limit  # No slot from here on may be used.
    cdef Py_ssize_t allocated  # No slot from here on has been admitted yet.
    cdef readonly Py_ssize_t reached  # No slot from here on has been used yet.
    cdef readonly Py_ssize_t live  # How many slots are in use.
    cdef uint32_t first_free
    cdef int shift  # A full segment has `1 << shift` slots.
    cdef list segments
    cdef char** bases  # The address of each segment, kept in `addresses`.
    cdef uint8_t* uses  # The count of each slot, kept in `counts`.
    cdef cnp.ndarray addresses, counts
    cdef object admit
    cdef object __weakref__

    cdef int allocate(self, Py_ssize_t count) except -1
    cdef fit_segments(self, Py_ssize_t count)
    cdef char* row(self, Py_ssize_t slot) noexcept nogil
    cdef uint32_t take(self, uint8_t uses) noexcept
    cdef void free(self, uint32_t slot) noexcept
    cdef void link_free_slots(self) noexcept
    cdef void vacate(self, Py_ssize_t limit) noexcept
    cdef uint32_t forward(self, uint32_t slot, Py_ssize_t limit) noexcept
    cdef set_limit(self, Py_ssize_t limit)
    cdef uint32_t link(self, Py_ssize_t slot) noexcept nogil
    cdef void set_link(self, Py_ssize_t slot, uint32_t target) noexcept


ctypedef struct Hint:
    uint32_t digest  # This is 0 only in a hint that is unused.
    uint32_t slot


cdef class Pool:
    cdef readonly Slab slab
    cdef readonly cnp.ndarray hints
    cdef Hint newest
    cdef uint8_t sharers
    cdef Py_ssize_t step_slots  # The most slots that one step can need.

    @cython.final
    cdef uint32_t share(self, const char* frame, Py_ssize_t size, uint32_t* digest) noexcept
    @cython.final
    cdef bint offers(self, uint32_t slot, const char* frame, Py_ssize_t size) noexcept
    @cython.final
    cdef Hint* bucket(self, uint32_t digest) noexcept
    @cython.final
    cdef void remember(self, Hint hint) noexcept
    @cython.final
    cdef void forget(self, Hint hint) noexcept

    cdef Py_ssize_t most_slots(self, Py_ssize_t size) except -1
    cdef Py_ssize_t prepare(self, const char* frame, Py_ssize_t size) noexcept
    cdef uint32_t add(self, const char* frame, Py_ssize_t size) noexcept
    cdef const char* view(self, uint32_t slot, Py_ssize_t size) noexcept nogil
    cdef void remove(self, uint32_t slot) noexcept
    cdef adopt(self, uint32_t slot)
    cdef void vacate(self, Py_ssize_t limit) noexcept


ctypedef struct Decoded:
    uint32_t slot
    uint32_t size  # This is 0 if the row of the scratch holds no frame.


@cython.final
cdef class CompressedPool(Pool):
    cdef Py_ssize_t widest
    cdef Py_ssize_t recent
    cdef Rows scratch  # A row for each recent frame, and a last one for `record`.
    cdef char* record
    cdef Decoded* decoded  # Which frame each row has, kept in `labels`.
    cdef cnp.ndarray labels
    cdef Py_ssize_t turn  # The row that was filled last.

    cdef char* payload(self, uint32_t block) noexcept nogil
    cdef Py_ssize_t claim(self, uint32_t slot, Py_ssize_t size) noexcept nogil


ctypedef union Scalar:
    double real
    float single
    int64_t integer
    uint8_t truth


@cython.final
cdef class Column:
    cdef readonly Rows cells
    cdef readonly Pool pool
    cdef cnp.ndarray like
    cdef object dtype
    cdef object convert, fill
    cdef bytes kept_fill
    cdef object scalar_type  # The numpy scalars that are stored as they are.
    cdef bint rounds
    cdef bint is_widened  # Whether leaves are stored in a wider dtype than they are drawn in.
    cdef Py_ssize_t leaf_bytes, frames, frame_bytes
    cdef Py_ssize_t pieces  # In how many runs of bytes a frame lies in its leaf.
    cdef Rows unstacked  # Room for one leaf's frames, if they lie in pieces.
    cdef const char* source  # The bytes that were last staged.
    cdef Py_ssize_t stride  # This is 0 if one leaf stands for every staged step.
    cdef Scalar scalar

    cdef uint32_t* slots(self, Py_ssize_t position) noexcept nogil
    cdef stage(self, leaf, bint batched)
    cdef bytes stage_fill(self)
    cdef stage_entries(self, Entries entries)
    cdef bint stage_scalar(self, leaf) except -1
    cdef cnp.ndarray stage_array(self, leaf, bint batched)
    cdef void write(self, Py_ssize_t position, Py_ssize_t first, Py_ssize_t count) noexcept
    cdef const char* staged_frames(self, Py_ssize_t index) noexcept
    cdef cnp.ndarray new_leaves(self, cnp.ndarray positions, bint is_draw=*)
    cdef void prefetch(self, const uint32_t* slots, Py_ssize_t ahead) noexcept nogil
    cdef bint assemble(self, char* leaf, const uint32_t* slots) noexcept nogil


@cython.final
cdef class Storage:
    cdef Ring ring
    cdef Structure structure
    cdef readonly tuple columns
    cdef readonly tuple pools
    cdef tuple plain  # The columns that have no pool.
    cdef tuple pooled
    cdef Py_ssize_t most_rows
    cdef bint may_evict
    cdef Py_ssize_t staged  # How many steps were last staged.

    cdef adopt(self)
    cdef check_limits(self, limits)
    cdef list stage(self, value, bint batched)
    cdef bint stage_leaves(self, list leaves, bint batched) except -1
    cpdef Py_ssize_t reserve(self, Py_ssize_t count) except -1
    cdef void write(self, Py_ssize_t first, Py_ssize_t count) noexcept
    cdef void write_frames(self, Column column, const char* frame, uint32_t* slots) noexcept
    cdef void evict(self, Py_ssize_t count) noexcept
    cdef list gather(self, tuple columns, list positions, bint is_draw)
    cdef evict_to_fit(self, Py_ssize_t capacity, limits)
    cdef limit_pool(self, Pool pool, Py_ssize_t limit)
    cdef resize(self, Py_ssize_t capacity)


cdef enum:
    MOST_KEYS = 16


@cython.final
cdef class Keys:
    cdef list arrays
    cdef const char* bases[MOST_KEYS]
    cdef Py_ssize_t widths[MOST_KEYS]
    cdef Py_ssize_t strides[MOST_KEYS]
    cdef Py_ssize_t last  # The index of the time.
    cdef Py_ssize_t length
    cdef bint is_signed
    cdef cnp.ndarray table  # A hash table of rows, with linear probing.

    cdef uint32_t episode_hash(self, Py_ssize_t row) noexcept
    cdef uint64_t time(self, Py_ssize_t row) noexcept
    cdef bint matches(
        self, Py_ssize_t row, Keys other, Py_ssize_t other_row, uint64_t time
    ) noexcept
    cdef clear_table(self)
    cdef uint32_t* probe(self, Keys other, Py_ssize_t row, uint32_t digest, uint64_t time) noexcept
    cdef bint insert(self, Py_ssize_t row, uint32_t digest, uint64_t time) noexcept


ctypedef struct EndByte:
    const uint8_t* first  # The byte in the first row of its column.
    Py_ssize_t stride
    uint8_t mask


@cython.final
cdef class Ends:
    cdef cnp.ndarray memory
    cdef EndByte* bytes
    cdef Py_ssize_t count

    cdef bint stop_at(self, Py_ssize_t position) noexcept


@cython.final
cdef class StepLinks:
    cdef Ring ring
    cdef tuple columns
    cdef Keys held, staged
    cdef Py_ssize_t most_checked
    cdef cnp.ndarray memory  # The three arrays below.
    cdef uint32_t* newest  # For each bucket, the low bits of the id of its newest step.
    cdef uint32_t* to_earlier  # For each position, the distance back along its bucket, or 0.
    cdef int32_t* to_successor  # For each position, the distance to its successor, or 0.

    cdef void rebuild(self, cnp.ndarray memory) noexcept
    cdef void add(self, Py_ssize_t first) noexcept
    cdef Py_ssize_t find(
        self, Keys keys, Py_ssize_t row, uint32_t digest, uint64_t time, Py_ssize_t linked
    ) noexcept
    cdef Keys staged_keys(self, Py_ssize_t count)
    cdef bint repeats(self, Keys new) except -1
    cdef Py_ssize_t successor(self, Py_ssize_t index, Ends ends) noexcept


@cython.final
cdef class SumTree:
    cdef readonly cnp.ndarray leaves  # A view of the lowest level, which keeps all levels alive.
    cdef Py_ssize_t levels
    cdef double* sums[24]  # For each level, from the leaves up.
    cdef double* leasts[24]
    cdef readonly double total, least  # The sum of the masses, and the least that is above 0.

    cdef void recompute(self, Py_ssize_t level, Py_ssize_t node) noexcept
    cdef void refresh_range(self, Py_ssize_t start, Py_ssize_t stop) noexcept
    cdef void refresh_each(self, int64_t* nodes, Py_ssize_t count) noexcept
    cdef void locate(self, double* points, int64_t* nodes, Py_ssize_t count) noexcept


cdef class Selector:
    cdef Ring ring
    cdef readonly object generator  # The owner of `random`.
    cdef bitgen_t* random


@cython.final
cdef class Prioritized(Selector):
    cdef readonly SumTree tree
    cdef double alpha
    cdef public double highest

    cdef void replace(
        self, Py_ssize_t start, Py_ssize_t evicted, const double* priorities, Py_ssize_t count
    ) noexcept
    cdef void refresh_run(self, Py_ssize_t start, Py_ssize_t count) noexcept
    cdef double mass_of(self, double priority) noexcept


@cython.final
cdef class Table:
    cdef public object layout
    cdef readonly Ring ring
    cdef readonly Storage storage
    cdef readonly StepLinks links
    cdef readonly Selector selector
    cdef readonly Prioritized prioritized  # The selector again, if it has priorities.
    cdef public int64_t next_rebalance

    cdef int store(self, const double* priorities, Py_ssize_t staged) except -1
    cdef rebalance(self)
