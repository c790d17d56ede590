# cython: language_level=3, autotestdict=False
"""Whether a process lives. This is the C core's judgement, so that all of obswire agrees on it."""

from libc.stdint cimport uint32_t, uint64_t

cdef extern from "region/os.h":
    uint32_t ow_os_pid()
    uint64_t ow_os_start_time()
    bint ow_os_alive(uint32_t pid, uint64_t start_time)


def this_process():
    """This process's id and start time, which together name it for ever."""
    return ow_os_pid(), ow_os_start_time()


def is_alive(uint32_t pid, uint64_t start_time):
    """False only when that process can never run again. A zombie is dead; a paused one is not.

    A start time of 0 matches any process that has the id.
    """
    return ow_os_alive(pid, start_time)
