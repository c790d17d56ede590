# cython: language_level=3, auto_pickle=False, binding=False, always_allow_keywords=False
# cython: cdivision=True, wraparound=False, annotation_typing=False, autotestdict=False
"""Private memory, large copies, and whether a process lives."""

cimport cython
from libc.stdint cimport uint32_t, uint64_t

from obswire._tree.python_api cimport *

import numpy as np
import pyarrow as pa

from obswire._memory.machine import cpu_quota

cdef extern from "region/os.h" nogil:
    uint32_t ow_os_pid()
    uint64_t ow_os_start_time()
    bint ow_os_alive(uint32_t pid, uint64_t start_time)
    void ow_os_prefault(char* start, uint64_t size)

import_array()

include "copying.pxi"
include "buffer.pxi"


def this_process():
    """This process's id and start time, which together name it for ever."""
    return ow_os_pid(), ow_os_start_time()


def is_alive(uint32_t pid, uint64_t start_time):
    """False only when that process can never run again. A zombie is dead; a paused one is not.

    This is the C core's judgement, so that all of obswire agrees on it. A start time of 0
    matches any process that has the id.
    """
    return ow_os_alive(pid, start_time)
