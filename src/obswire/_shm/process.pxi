# This process: whether it may still write to the arenas that it joined.

LAYOUT_VERSION = OW_LAYOUT_VERSION

# An arena belongs to the process that joined it, not to that process's children.
cdef uint64_t forks = 0


cdef void count_fork() noexcept nogil:
    global forks
    forks += 1


# os.register_at_fork would come too late: before it runs its hooks in the child, Python frees the
# objects of the parent's other threads, and those may be leases.
ow_os_on_fork(count_fork)


def die_at(str step):
    """For tests of recovery: have this process kill itself on reaching a step of the C core."""
    global ow_fatal_step
    Py_INCREF(step)
    ow_fatal_step = PyUnicode_AsUTF8AndSize(step, NULL)
