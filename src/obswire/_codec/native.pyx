# cython: language_level=3, auto_pickle=False, binding=False, always_allow_keywords=False
# cython: cdivision=True, wraparound=False, annotation_typing=False
"""The hot path of the codec: packing a value into a message, and unpacking it as views.

The classes are declared in native.pxd, and each included file holds one part of the work.
"""

cimport cython
from libc.stdint cimport int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcmp, memcpy, memset

from obswire._codec.python_api cimport *

import numpy as np

from obswire._errors import Released, TooLarge

cdef extern from "region/copy.h" nogil:
    void ow_copy_init()
    void ow_copy(void* target, const void* source, size_t size, uint64_t backlog)

import_array()
ow_copy_init()

# The rare cases are written in Python. Those modules import this one, so they install themselves.
cdef object batch_class, make_head, dtype_to_text, dtype_from_text, to_pickle, from_pickle


def install(*, batch, head, dtype_text, text_dtype, dumps, loads):
    global batch_class, make_head, dtype_to_text, dtype_from_text, to_pickle, from_pickle
    batch_class, make_head = batch, head
    dtype_to_text, dtype_from_text = dtype_text, text_dtype
    to_pickle, from_pickle = dumps, loads


include "wire.pxi"
include "buffer.pxi"
include "scratch.pxi"
include "plan.pxi"
include "pack.pxi"
include "unpack.pxi"
include "batch.pxi"
