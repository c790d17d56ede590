# What surrounds each call of a vector environment. It is compiled, since Python could raise
# KeyboardInterrupt between any two of these lines. See _turns.py.

cdef object get_ident = threading.get_ident, main_thread = threading.main_thread
cdef object get_handler = _signal.getsignal, set_handler = _signal.signal, SIGINT = _signal.SIGINT


@cython.final
cdef class Turns:
    """Lets one thread in at a time, adds up its seconds, and holds Ctrl-C back meanwhile."""

    cdef readonly object lock
    cdef readonly double seconds
    cdef public object undo  # to be called if an interrupt takes the place of this call's result
    cdef object handler  # the program's, while ours is installed
    cdef object held  # the arguments for it, if an interrupt is being held back
    cdef bint is_inside

    def __cinit__(self):
        self.lock = threading.RLock()

    def run(self, method, owner, tuple args, dict kwargs):
        if not self.lock.acquire(False):
            raise RuntimeError(
                f"Another thread is using this {type(owner).__name__}, so `{method.__name__}` did "
                "nothing. Give each thread its own, or have them share a lock."
            )
        try:
            if self.is_inside:
                return method(owner, *args, **kwargs)
            return self.run_outermost(method, owner, args, kwargs)
        finally:
            self.lock.release()

    cdef object run_outermost(self, method, owner, tuple args, dict kwargs):
        cdef uint64_t start = ow_os_now()
        self.undo, self.held, self.is_inside = None, None, True
        try:
            if callable(handler := get_handler(SIGINT)) and get_ident() == main_thread().ident:
                self.handler = handler
                set_handler(SIGINT, self.hold_back)
            return method(owner, *args, **kwargs)
        finally:
            self.seconds += <double>(ow_os_now() - start) / OW_SECOND
            self.is_inside = False
            if self.handler is not None:
                try:
                    set_handler(SIGINT, self.handler)
                    self.allow_interrupt()
                finally:
                    self.handler = None

    def hold_back(self, number, frame):
        """A second interrupt goes through at once, so that nothing can make Ctrl-C useless."""
        is_second, self.held = self.held is not None, (number, frame)
        if is_second and self.is_inside:
            self.allow_interrupt()

    cpdef allow_interrupt(self):
        """Called where nothing is half done: give the program's handler what was held back."""
        PyErr_CheckSignals()
        if self.held is not None:
            held, self.held = self.held, None
            self.handler(*held)
