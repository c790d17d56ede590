# cython: language_level=3, auto_pickle=False, binding=False, always_allow_keywords=False
# cython: cdivision=True, wraparound=False, annotation_typing=False, autotestdict=False
"""The hot path of the wire format: packing a value into a message, and unpacking it as views.

The classes are declared in native.pxd, and each included file holds one part of the work. What
is rare, or done once and cached, is written in Python in the modules that are imported here.

Any call into Python may let another thread run, and so may any allocation of a container. No
borrowed reference, and no address of an object that is not owned, is used across one.
"""

cimport cython
from libc.stdint cimport int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcmp, memcpy, memmove, memset

from obswire._batch.native cimport Binding, Job
from obswire._memory.native cimport (
    ALIGNMENT, UNLOCKED_COPY_FROM, copy_bytes, extend, finish_copies, padded, pooled_buffer,
    private_buffer,
)
from obswire._tree.native cimport *
from obswire._tree.python_api cimport *

from collections import OrderedDict

import numpy as np

from obswire._batch.sequences import Sequences, set_quick_check
from obswire._errors import Released, ShapeError, TooLarge
from obswire._memory import loans
from obswire._ray.serializers import registered_reducers
from obswire._tree import leaf_kinds
from obswire._tree.arrays import is_tensor
from obswire._tree.devices import view_key
from obswire._wire import classes, header, pickling
from obswire._wire.replies import split_reply

import_array()

include "wire.pxi"
include "scratch.pxi"
include "classes.pxi"
include "reader.pxi"
include "signature.pxi"
include "schema.pxi"
include "draft.pxi"
include "pack_leaves.pxi"
include "pack_containers.pxi"
include "unpack_leaves.pxi"
include "unpack.pxi"
include "unpack_one.pxi"
include "batch.pxi"
include "sequences.pxi"
include "layout.pxi"
include "stacking.pxi"
include "unstacker.pxi"
