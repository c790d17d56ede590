# The classes of `stack` and `concat`. docs/internals/stacking.md says how they work together.

cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport uint64_t

from obswire._memory.native cimport Scratch
from obswire._tree.native cimport TreeSpec

@cython.final
cdef class Job:
    cdef Py_ssize_t count, limit, axis
    cdef bint is_concat, has_out
    cdef bint lacks_ragged  # `ragged` was given, and has named no part so far.
    cdef bint borrows  # The items stay valid and unchanged until the end.
    cdef bint defers  # The caller keeps this item alive until it has called `finish_copies`.
    cdef bint may_refuse_late  # A value that `out` cannot hold may be found only at the end.
    cdef Py_ssize_t expected  # How many items there will be, or a guess.
    cdef dict expected_rows  # For `concat`: the rows of each leaf's spec, if they were added up.
    cdef Scratch deferred  # Copies from borrowed items, which two threads will make.
    cdef list sources  # What keeps their sources alive.
    cdef object item, cached_context
    cdef tuple steps  # The `Sequences` within the item that is being added, and its path.

    cpdef object context(self)

@cython.final
@cython.no_gc
cdef class DenseRows:
    cdef TreeSpec leaf
    cdef object array
    # In memory, `runs` times over, there are `capacity` rows of `run_bytes` each.
    cdef char* data
    cdef Py_ssize_t runs, run_bytes, capacity, filled
    cdef Py_ssize_t most  # It takes no more rows than these.
    cdef int axis
    cdef bint is_out
    cdef Scratch ends  # For `concat`: `filled` after each item.

    cdef inline bint make_room(self, Job job, Py_ssize_t rows) except -1
    cdef int resize(self, Job job, Py_ssize_t capacity) except -1
    cdef inline int append(self, Job job, const char* source, Py_ssize_t rows,
                           PyObject* owner) except -1
    cdef inline bint add(self, Job job, part) except -1
    cdef object taken(self, Job job, Py_ssize_t item)

cdef enum Mode:
    UNPLANNED, DENSE, BRANCH, ATOMS, OPTIONAL, GENERAL

@cython.final
cdef class StackColumn:
    cdef Job job
    cdef tuple parent_path  # None for the root.
    cdef object key, optional, ragged
    cdef bint only_columns  # No list in it holds rows, as in the state of `Sequences`.
    cdef Mode mode
    cdef TreeSpec spec
    cdef DenseRows rows
    cdef list children, entries
    cdef object collector, out
    cdef dict own_nodes  # The node of each item whose container differs from `spec`'s.
    cdef Py_ssize_t count  # For `concat`: its items, apart from those in `empties`.
    cdef dict empties  # For `concat`: the parts without rows, by item.

@cython.final
cdef class Binding:
    cdef list rows, constants
    cdef Scratch offsets

    cdef void unpack_row(self, Py_ssize_t row, char* packed) noexcept

cdef class Stacker:
    cdef Job job
    cdef StackColumn root
    cdef TreeSpec last_spec
    cdef Binding last_binding
    cdef uint64_t item_bytes

    cdef int start(self, Py_ssize_t limit, Py_ssize_t axis, out, optional, ragged) except -1
    cdef int add_value(self, value) except -1
    cdef bint add_packed(self, TreeSpec spec, const char* packed, PyObject* owner) except -1
    cdef object finish(self)
