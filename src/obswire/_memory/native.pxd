# Private memory, and copying.

cimport cython
from libc.stdint cimport uint64_t

cdef enum:
    ALIGNMENT = 64
    UNLOCKED_COPY_FROM = 512 * 1024  # Shorter copies are not worth giving up the GIL for.
    POOLED_FROM = 128 * 1024  # Touching new pages costs more than a copy, and a pool reuses them.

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

cpdef Buffer private_buffer(uint64_t size, list spares=*)
cdef Buffer pooled_buffer(uint64_t size)

# A growing array of bytes, which its owner frees with `PyMem_Free`.
cdef struct Scratch:
    char* data
    size_t size, capacity

cdef int grow(Scratch* scratch, size_t needed) except -1

cdef inline char* extend(Scratch* scratch, size_t size) except NULL:
    """Add `size` bytes at the end, and return where they are. The first call must add some."""
    if scratch.size + size > scratch.capacity:
        grow(scratch, scratch.size + size)
    scratch.size += size
    return scratch.data + scratch.size - size

cdef inline uint64_t padded(uint64_t size, uint64_t unit) noexcept nogil:
    return (size + unit - 1) & ~(unit - 1)

cdef extern from "lz4/decode.h" nogil:
    bint ow_lz4_decode(char* target, size_t size, const char* source, size_t stored)

# Every large copy in a process goes through these, so that they share one helper thread.
cdef void copy_bytes(char* target, const char* source, size_t size, uint64_t backlog) noexcept
cdef int defer_copy(Scratch* deferred, char* target, const char* source, size_t size) except -1
cdef void finish_copies(Scratch* deferred) noexcept
