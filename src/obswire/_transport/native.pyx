# cython: language_level=3, auto_pickle=False, binding=False, always_allow_keywords=False
# cython: cdivision=True, wraparound=False, annotation_typing=False, autotestdict=False
"""The hot path of the transport: moving messages through an arena.

Each call here makes one attempt, or waits a few milliseconds at most. Timeouts, Ray and all that
is rare are left to Python. The classes are declared in native.pxd.
"""

cimport cython
from cpython.mem cimport PyMem_Free, PyMem_Realloc
from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.string cimport memcmp, memcpy, memset

from obswire._codec.native cimport (
    ALIGNMENT, BatchBase, Buffer, Draft, Preamble, Stacker, Template, Unstacker, copy_bytes,
    decode_slot, measured, needs_new_template, new_batch, new_stacker, private_buffer, recycle,
    renewed_batch, template_for, template_like,
)
from obswire._codec.python_api cimport *
from obswire._transport.queue_api cimport *

import numpy as np

from obswire._codec.native import decode
from obswire._errors import Broken, Closed, Released, TooLarge
from obswire._transport.states import NoRow, Ending, EndReason, Flag, Moved, OnFull, Outcome, Pattern

import_array()
assert list(Flag) == [OW_DESTROYED, OW_MOVED, OW_NO_SENDERS, OW_NO_MORE_MESSAGES, OW_FAILED, OW_NO_SERVER]
assert list(Ending) == [OW_NO_CALL, OW_ANSWERED, OW_FAILED_CALL, OW_DROPPED, OW_ORPHANED]

include "process.pxi"
include "wait.pxi"
include "repeats.pxi"
include "arena.pxi"
include "upkeep.pxi"
include "lease.pxi"
include "reserving.pxi"
include "batches.pxi"
include "stacking.pxi"
include "calling.pxi"
include "serving.pxi"
