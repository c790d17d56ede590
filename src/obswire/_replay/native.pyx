# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True, auto_pickle=False
# distutils: sources = ext/region/copy.c ext/region/os_linux.c ext/region/os_macos.c ext/region/os_posix.c ext/region/os_windows.c
"""The hot loops of `ReplayBuffer`: a ring of steps, stored by column.

Nothing here explains a refusal or takes a lock. A value that does not fit is answered with
False, before anything has changed, and the Python layer finds out why.
"""

cimport cython
cimport numpy as cnp
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.ref cimport Py_INCREF, PyObject
from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memcmp, memcpy, memmove

from collections.abc import Mapping

import numpy as np

from obswire._values.tree import children, default_factory, rebuild

cdef extern from "Python.h":
    Py_ssize_t Py_REFCNT(PyObject*)
    int Py_EnterRecursiveCall(const char*) except -1
    void Py_LeaveRecursiveCall()

cdef extern from "numpy/arrayobject.h":
    object PyArray_Empty(int, const cnp.npy_intp*, cnp.PyArray_Descr*, int)

cdef extern from "region/copy.h" nogil:
    void ow_copy_init()
    void ow_copy(void* target, const void* source, size_t size, uint64_t backlog)

cnp.import_array()
ow_copy_init()

include "nest.pxi"
include "rows.pxi"
include "pool.pxi"
include "column.pxi"
include "ring.pxi"
