# cython: language_level=3, auto_pickle=False, binding=False, always_allow_keywords=False
# cython: cdivision=True, wraparound=False, annotation_typing=False
"""The hot path of the transport: moving messages through an arena.

Each call here makes one attempt, or waits a few milliseconds at most. Timeouts, Ray and all that
is rare are left to Python. The GIL is what keeps calls on one arena from overlapping.
"""

cimport cython
from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.string cimport memset

from obswire._codec.native cimport (
    ALIGNMENT, BatchBase, Buffer, Draft, copy_bytes, measured, new_batch, private_buffer, recycle,
)
from obswire._codec.python_api cimport *
from obswire._transport.queue_api cimport *

import numpy as np

from obswire._errors import Broken, Closed, Released, TooLarge

import_array()

include "process.pxi"
include "arena.pxi"
include "lease.pxi"
include "batches.pxi"
