# cython: language_level=3, auto_pickle=False, binding=False, always_allow_keywords=False
# cython: cdivision=True, wraparound=False, annotation_typing=False, autotestdict=False
"""The hot path of the codec: packing a value into a message, and unpacking it as views.

The classes are declared in native.pxd, and each included file holds one part of the work. What
is rare, or done once and cached, is written in Python in the modules that are imported here.

Any call into Python may let another thread run, and so may any allocation of a container. No
borrowed reference, and no address of an object that is not owned, is used across one.
"""

cimport cython
from libc.stdint cimport int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcmp, memcpy, memmove, memset

from obswire._codec.python_api cimport *

import sys
from collections import OrderedDict
from enum import Enum
from itertools import chain
from operator import length_hint

import numpy as np
import pyarrow as pa

from obswire._codec import classes, columns as python_columns, header, pickling
from obswire._errors import Released, TooLarge
from obswire._ray.serializers import registered_reducers
from obswire._codec.replies import split_reply
from obswire._values import chained, lists
from obswire._values.lent import Lent
from obswire._values.optional import below
from obswire._values.sequences import Sequences, set_quick_check
from obswire._values.tree import node_of, private_tree

cdef extern from "region/copy.h" nogil:
    ctypedef struct ow_piece:
        char* target
        const char* source
        size_t size

    void ow_copy_init()
    void ow_copy(void* target, const void* source, size_t size, uint64_t backlog)
    void ow_copy_pieces(const ow_piece* pieces, size_t count)

cdef extern from "region/os.h" nogil:
    void ow_os_prefault(char* start, uint64_t size)

import_array()
ow_copy_init()

include "wire.pxi"
include "buffer.pxi"
include "scratch.pxi"
include "kinds.pxi"
include "plan.pxi"
include "draft.pxi"
include "pack_leaves.pxi"
include "pack_containers.pxi"
include "reader.pxi"
include "unpack_leaves.pxi"
include "unpack.pxi"
include "template.pxi"
include "batch.pxi"
include "sequences.pxi"
include "schema.pxi"
include "layout.pxi"
include "copies.pxi"
include "columns.pxi"
include "adding.pxi"
include "results.pxi"
include "stacker.pxi"
include "unstacker.pxi"
