# cython: language_level=3, auto_pickle=False, binding=False, always_allow_keywords=False
# cython: cdivision=True, wraparound=False, annotation_typing=False, autotestdict=False
# cython: embedsignature.format=clinic
"""The hot path of the transport: moving messages through an arena.

Each call here makes one attempt, or waits a few milliseconds at most. Timeouts, Ray and all that
is rare are left to Python. The classes are declared in native.pxd.
"""

cimport cython
from cpython.mem cimport PyMem_Free, PyMem_Realloc
from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.string cimport memcmp, memcpy, memset

from obswire._memory.native cimport ALIGNMENT, Buffer, copy_bytes, padded, private_buffer
from obswire._tree.python_api cimport *
from obswire._wire.native cimport (
    BatchBase, Draft, MessageStacker, Preamble, Unstacker, copy_message, decode_slot, measured,
    new_batch, recycle, stacker_for_group,
)
from obswire._shm.queue_api cimport *

import numpy as np

from obswire._wire.native import decode
from obswire._errors import Broken, Closed, Released, TooLarge
from obswire._shm.states import Ending, EndReason, Flag, Moved, NoRow, OnFull, Outcome, Pattern

import_array()
assert list(Flag) == [OW_DESTROYED, OW_MOVED, OW_NO_SENDERS, OW_NO_MORE_MESSAGES, OW_FAILED, OW_NO_SERVER]
assert list(Ending) == [OW_NO_CALL, OW_ANSWERED, OW_FAILED_CALL, OW_DROPPED, OW_ORPHANED]

include "process.pxi"
include "wait.pxi"
include "arena.pxi"
include "upkeep.pxi"
include "lease.pxi"
include "reserving.pxi"
include "channel.pxi"
include "stacking.pxi"
include "calling.pxi"
include "serving.pxi"
