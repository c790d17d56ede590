# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True, auto_pickle=False
# cython: autotestdict=False
"""The hot loops of `ReplayBuffer`. native.pxd shows its classes, and parts/ has their code.

Nothing here explains a refusal or takes a lock. A value that does not fit is answered with
False, before anything has changed, and the Python layer finds out why.
"""

cimport cython
cimport numpy as cnp
from cpython.buffer cimport PyBUF_READ
from cpython.bytes cimport PyBytes_AsString
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.memoryview cimport PyMemoryView_FromMemory
from cpython.pycapsule cimport PyCapsule_GetPointer
from cpython.ref cimport Py_INCREF, PyObject
from libc.float cimport DBL_MIN, FLT_MAX
from libc.math cimport INFINITY, fabs, pow
from libc.string cimport memcmp, memcpy, memmove, memset

from obswire._memory.native cimport UNLOCKED_COPY_FROM, copy_bytes
from obswire._tree.native cimport MISSING, child_in

from math import prod

import lz4.block
import numpy as np

from obswire._errors import CapacityError

cdef extern from "Python.h":
    Py_ssize_t Py_REFCNT(PyObject*)

cdef extern from "numpy/arrayobject.h":
    object PyArray_Empty(int, const cnp.npy_intp*, cnp.PyArray_Descr*, int)

cdef extern from "replay/prefetch.h" nogil:
    void ow_prefetch(const void* address)

cdef extern from "replay/transpose.h" nogil:
    void ow_transpose(char* target, const char* source, size_t rows, size_t columns, size_t size)

cnp.import_array()

include "parts/rows.pxi"
include "parts/digest.pxi"
include "parts/ring.pxi"
include "parts/structure.pxi"
include "parts/slab.pxi"
include "parts/pool.pxi"
include "parts/compressed.pxi"
include "parts/column.pxi"
include "parts/storage.pxi"
include "parts/keys.pxi"
include "parts/links.pxi"
include "parts/sum_tree.pxi"
include "parts/selectors.pxi"
include "parts/table.pxi"
