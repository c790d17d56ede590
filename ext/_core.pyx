# cython: language_level=3, auto_pickle=False, binding=False, always_allow_keywords=False
# cython: cdivision=True, wraparound=False, annotation_typing=False
"""The hot path: packing values into messages, and moving them through an arena.

Each call here makes one attempt, or waits a few milliseconds at most. Timeouts, Ray and all that
is rare are left to Python. The GIL is what keeps calls on one arena from overlapping.
"""

cimport cython
from libc.stdint cimport int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcmp, memcpy, memset

from core.arena_api cimport *
from core.python_api cimport *

import numpy as np

from obswire._errors import Broken, Closed, Released, TooLarge

import_array()
ow_copy_init()

# The cold paths, which Python installs since imports point from it to here.
cdef object batch_class, make_head, dtype_to_text, dtype_from_text, to_pickle, from_pickle


def install(*, batch, head, dtype_text, text_dtype, dumps, loads):
    global batch_class, make_head, dtype_to_text, dtype_from_text, to_pickle, from_pickle
    batch_class, make_head = batch, head
    dtype_to_text, dtype_from_text = dtype_text, text_dtype
    to_pickle, from_pickle = dumps, loads


include "core/wire.pxi"
include "core/scratch.pxi"
include "core/plan.pxi"
include "core/pack.pxi"
include "core/unpack.pxi"
include "core/process.pxi"
include "core/arena.pxi"
include "core/lease.pxi"
include "core/batch.pxi"
