# cython: language_level=3, auto_pickle=False, binding=False, always_allow_keywords=False
# cython: cdivision=True, wraparound=False, annotation_typing=False, autotestdict=False
"""`stack` and `concat`: a tree of columns, each of which takes one part of every item.

A column copies bytes for as long as its parts are alike. At one that is not, that column alone
falls back to a slower form, which promotes dtypes or keeps objects. The classes are declared in
native.pxd.
"""

cimport cython
from libc.stdint cimport int64_t
from libc.string cimport memcpy, memmove

from obswire._memory.native cimport (
    POOLED_FROM, UNLOCKED_COPY_FROM, Buffer, copy_bytes, defer_copy, extend, finish_copies,
    pooled_buffer,
)
from obswire._tree.native cimport *
from obswire._tree.python_api cimport *

import traceback
from bisect import bisect
from operator import length_hint

import numpy as np

from obswire._batch import branches, chained, collectors, lists
from obswire._batch import ragged as ragged_parts
from obswire._batch.lent import Lent
from obswire._batch.sequences import Sequences
from obswire._batch.tables.leaves import unpack_bits
from obswire._batch.written import Written
from obswire._errors import NoItems, ShapeError
from obswire._tree import leaf_kinds
from obswire._tree.arrays import count_rows, is_jagged, object_array, private_copy
from obswire._tree.optional import below
from obswire._tree.tree import node_class, private_tree

import_array()

include "rows.pxi"
include "column.pxi"
include "branch.pxi"
include "binding.pxi"
include "stacker.pxi"
include "tables/arrays_at.pxi"
