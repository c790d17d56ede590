# This process: who it is, and whether it may still write to the arenas that it joined.

LAYOUT_VERSION = OW_LAYOUT_VERSION

# An arena belongs to the process that joined it, not to that process's children.
cdef uint64_t forks = 0


cdef void count_fork() noexcept nogil:
    global forks
    forks += 1


# Not os.register_at_fork: Python frees other threads' objects in the child before calling that.
ow_os_on_fork(count_fork)


def this_process():
    """This process's id and start time, which together name it for ever."""
    return ow_os_pid(), ow_os_start_time()


def is_alive(uint32_t pid, uint64_t start_time):
    """False only when that process can never run again. A zombie is dead; a paused one is not."""
    return ow_os_alive(pid, start_time)


def die_at(str step):
    """For tests of recovery: have this process kill itself on reaching a step of the C core."""
    global ow_fatal_step
    Py_INCREF(step)
    ow_fatal_step = PyUnicode_AsUTF8AndSize(step, NULL)
