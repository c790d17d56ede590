# The words by which a caller and its workers take turns at a step table. See _table.py.
#
# This is a barrier made of two eventcounts. Each worker stores the serial number of the last command
# that it has finished, where a countdown would be left wrong by a kill or by a backlog of commands.

cdef extern from "region/atomics.h" nogil:
    uint32_t ow_load32(const uint32_t*)
    uint64_t ow_load64(const uint64_t*)
    void ow_store64(uint64_t*, uint64_t)
    uint64_t ow_swap64(uint64_t*, uint64_t)
    bint ow_cas32(uint32_t*, uint32_t, uint32_t)
    void ow_fence()

cdef extern from "region/os.h" nogil:
    ctypedef struct ow_os_gate:
        uint32_t* word
        uint64_t name
    uint64_t OW_SECOND
    uint64_t ow_os_now()
    void ow_os_yield()
    bint ow_os_gate_open(ow_os_gate*)
    void ow_os_gate_close(ow_os_gate*)
    void ow_os_gate_wait(const ow_os_gate*, uint32_t seen, uint64_t nanoseconds)
    void ow_os_gate_wake_all(const ow_os_gate*, uint32_t sleepers)

cdef extern from *:
    """
    #ifdef __linux__
    #include <sched.h>
    #else
    #define sched_getcpu() (-1)
    #endif
    """
    int sched_getcpu()

cdef enum:
    CACHE_LINE = 64
    MOST_CPUS = 1024
    MOST_AXES = 8
    PICKLED = -1  # as the type of a command
    BY_MESSAGE = -1  # as the size of a worker's infos

# Workers sleep on two bells in turn. On Windows a bell is a semaphore, and a quick worker that is
# back for the next command could otherwise take the token of one that has not woken yet.
cdef enum:
    EVEN_COMMAND, ODD_COMMAND, ALL_FINISHED, BELLS

cdef struct Bell:
    uint32_t rings, sleepers
    char padding[CACHE_LINE - 8]

cdef struct Header:
    Bell bells[BELLS]
    uint64_t name  # random; a process that does not see it has a copy of the table
    uint64_t posted  # the serial number of the newest command
    uint64_t held  # that of the command which lies in the table
    Py_ssize_t size_bytes, ndim, type  # of that command, which is an array of actions or a pickle
    Py_ssize_t shape[MOST_AXES]
    uint64_t is_in_team  # whether the caller has last waited in a team: see _idle_threads.py
    uint64_t claims[MOST_CPUS]  # for each CPU, the last command that a worker began on it

cdef struct Place:
    uint64_t finished  # a serial number; UINT64_MAX if no worker sits here
    uint64_t occupant  # the id of the worker, plus 1
    int64_t infos_bytes
    double seconds

# One thread's wait, until `*word` or else all `places` have reached `serial`.
cdef struct Waiting:
    Bell* bell
    ow_os_gate* gate
    uint64_t* word
    Place* places
    Py_ssize_t workers
    uint64_t serial, poll_until, until

# `GOMP_parallel` and `gotoblas_pthread`, which call a function in each thread of a team.
ctypedef void (*Work)(void*) noexcept nogil
ctypedef void (*RunInOpenMP)(Work, void* argument, unsigned threads, unsigned flags) noexcept nogil
ctypedef int (*RunInOpenBLAS)(int threads, Work, void* argument, int stride) noexcept nogil


cdef inline void add32(uint32_t* word, uint32_t change) noexcept nogil:
    cdef uint32_t old = ow_load32(word)
    while not ow_cas32(word, old, old + change):
        old = ow_load32(word)
    ow_fence()


cdef inline bint have_all_finished(Place* places, Py_ssize_t count, uint64_t serial) noexcept nogil:
    cdef Py_ssize_t index
    for index in range(count):
        if ow_load64(&places[index].finished) < serial:
            return False
    return True


cdef inline bint is_over(Waiting* waiting) noexcept nogil:
    if waiting.word:
        return ow_load64(waiting.word) >= waiting.serial
    return have_all_finished(waiting.places, waiting.workers, waiting.serial)


cdef void wait_once(void* argument) noexcept nogil:
    """Poll, and then sleep once. Polling gives way to any thread that has work for this core."""
    cdef Waiting* waiting = <Waiting*>argument
    cdef uint64_t now = ow_os_now()
    while now < waiting.poll_until:
        if is_over(waiting):
            return
        ow_os_yield()
        now = ow_os_now()
    cdef uint32_t seen = ow_load32(&waiting.bell.rings)
    add32(&waiting.bell.sleepers, 1)
    if now < waiting.until and not is_over(waiting):
        ow_os_gate_wait(waiting.gate, seen, waiting.until - now)
    add32(&waiting.bell.sleepers, <uint32_t>-1)


def writable(memory):
    """A writable view of an array in Ray's store, which every process maps for writing."""
    view = memory[:]
    make_writable(view)
    return view


@cython.final
cdef class Barrier:
    """One process's use of a table's words, its command, and each worker's box for infos."""

    cdef object memory
    cdef Header* header
    cdef Place* places
    cdef char* command
    cdef char* boxes
    cdef Py_ssize_t workers, command_bytes, box_bytes
    cdef ow_os_gate gates[BELLS]

    @staticmethod
    def size_for(Py_ssize_t workers, Py_ssize_t command_bytes, Py_ssize_t box_bytes):
        return sizeof(Header) + workers * (sizeof(Place) + box_bytes) + command_bytes

    def __init__(
        self, memory, Py_ssize_t workers, Py_ssize_t command_bytes, Py_ssize_t box_bytes,
        uint64_t name, bint is_new,
    ):
        if not is_array(memory) or bytes_in(memory) < self.size_for(workers, command_bytes, box_bytes):
            raise ValueError("This memory is too small for the table.")
        self.memory, self.workers = memory, workers
        self.command_bytes, self.box_bytes = command_bytes, box_bytes
        self.header = <Header*>data_of(memory)
        self.places = <Place*>(self.header + 1)
        self.command = <char*>(self.places + workers)
        self.boxes = self.command + command_bytes
        if is_new:
            self.header.name = name
            for index in range(workers):
                self.places[index].finished = UINT64_MAX
        elif self.header.name != name:
            raise RuntimeError("Ray gave this process a copy of the step table, and not a view.")
        for bell in range(BELLS):
            self.gates[bell].word = &self.header.bells[bell].rings
            self.gates[bell].name = name + bell
            if not ow_os_gate_open(&self.gates[bell]):
                raise OSError("The system has refused a semaphore for the step table.")

    def __dealloc__(self):
        for bell in range(BELLS):
            ow_os_gate_close(&self.gates[bell])

    cdef Place* place(self, Py_ssize_t index) except NULL:
        if not 0 <= index < self.workers:
            raise IndexError(f"There is no worker {index} among {self.workers}.")
        return &self.places[index]

    cdef void ring(self, int bell) noexcept:
        add32(&self.header.bells[bell].rings, 1)
        cdef uint32_t sleepers = ow_load32(&self.header.bells[bell].sleepers)
        if sleepers:
            ow_os_gate_wake_all(&self.gates[bell], sleepers)

    cdef Waiting waiting(self, int bell, uint64_t serial, double poll, double seconds) noexcept:
        cdef uint64_t now = ow_os_now()
        return Waiting(
            &self.header.bells[bell], &self.gates[bell], NULL, self.places, self.workers, serial,
            now + <uint64_t>(min(poll, seconds) * OW_SECOND), now + <uint64_t>(seconds * OW_SECOND),
        )

    # ---- The caller ----

    def seat(self, Py_ssize_t index, uint64_t worker_id, uint64_t finished):
        """Give a place to a worker, which is to begin with the command after `finished`."""
        cdef Place* place = self.place(index)
        place.occupant, place.infos_bytes = worker_id + 1, 0
        ow_store64(&place.finished, finished)

    def dismiss(self, Py_ssize_t index):
        """Have the worker of this place leave. Its commands stay unfinished."""
        ow_store64(&self.place(index).occupant, 0)
        self.ring(EVEN_COMMAND)
        self.ring(ODD_COMMAND)

    def vacate(self, Py_ssize_t index):
        """Wait no longer for this place."""
        self.place(index).infos_bytes = 0
        ow_store64(&self.place(index).finished, UINT64_MAX)

    def hold(self, uint64_t serial, command):
        """Write a command, if it is an array of numbers or bytes, and there is room for it now."""
        cdef Header* header = self.header
        cdef const char* data
        cdef Py_ssize_t size
        if type(command) is bytes:
            data, size = <bytes>command, len(<bytes>command)
        elif is_array(command) and holds_numbers(command) and 0 < ndim_of(command) <= MOST_AXES:
            if not is_contiguous(command):
                command = new_copy(command)
            data, size = data_of(command), bytes_in(command)
        else:
            return False
        if size > self.command_bytes or not have_all_finished(self.places, self.workers, serial - 1):
            return False
        memcpy(self.command, data, size)
        header.size_bytes, header.type = size, PICKLED
        if type(command) is not bytes:
            header.type, header.ndim = type_of(command), ndim_of(command)
            for axis in range(header.ndim):
                header.shape[axis] = length_of(command, axis)
        header.held = serial
        return True

    def post(self, uint64_t serial):
        """Start all workers on a command. This one store commits it."""
        ow_swap64(&self.header.posted, serial)  # [posted]
        self.ring(EVEN_COMMAND + serial % 2)

    def wait_for_all(self, double poll, double seconds, size_t run_in_team=0, int threads=0):
        """Whether all have finished the newest command, within this time or before a signal.

        The last two arguments name a team of threads that is to wait too: see _idle_threads.py.
        """
        cdef Waiting waiting = self.waiting(ALL_FINISHED, self.header.posted, poll, seconds)
        ow_store64(&self.header.is_in_team, run_in_team != 0)
        with nogil:
            if not run_in_team or is_over(&waiting):
                wait_once(&waiting)
            elif threads:
                (<RunInOpenBLAS>run_in_team)(threads, wait_once, &waiting, 0)
            else:
                (<RunInOpenMP>run_in_team)(wait_once, &waiting, 0, 0)
        return is_over(&waiting)  # [finished]

    def finished(self, Py_ssize_t index):
        """The serial number of the last command that this worker has finished."""
        return ow_load64(&self.place(index).finished)

    def has_answer(self, Py_ssize_t index):
        """Whether this worker's whole reply to the newest command lies in the table."""
        cdef Place* place = self.place(index)
        return ow_load64(&place.finished) >= self.header.posted and place.infos_bytes != BY_MESSAGE

    def seconds(self, Py_ssize_t index):
        """The sum of what the workers of this place have given to `finish`."""
        return self.place(index).seconds

    def infos(self):
        """Once all have finished: the pickled infos by worker, and who has replied by message."""
        cdef dict pickled = {}
        cdef list by_message = []
        cdef Py_ssize_t index, size
        for index in range(self.workers):
            size = self.places[index].infos_bytes
            if size == BY_MESSAGE:
                by_message.append(index)
            elif size:
                pickled[index] = (self.boxes + index * self.box_bytes)[:size]
        return pickled, by_message

    # ---- A worker ----

    def wait_for_command(self, uint64_t serial, double poll, double seconds):
        """Whether this command has been posted, within this time or before a signal."""
        cdef Waiting waiting = self.waiting(EVEN_COMMAND + serial % 2, serial, poll, seconds)
        waiting.word = &self.header.posted
        with nogil:
            wait_once(&waiting)
        return is_over(&waiting)  # [posted]

    def claim_cpu(self, uint64_t serial):
        """False if the caller's team fills the CPUs, and a worker has begun this command on ours."""
        cdef int cpu = sched_getcpu() if ow_load64(&self.header.is_in_team) else -1
        return not 0 <= cpu < MOST_CPUS or ow_swap64(&self.header.claims[cpu], serial) != serial

    def claimed_cpus(self, uint64_t serial):
        """Those on which workers have begun this command, or the one before."""
        return {cpu for cpu in range(MOST_CPUS) if ow_load64(&self.header.claims[cpu]) + 1 >= serial}

    def is_seated(self, Py_ssize_t index, uint64_t worker_id):
        return ow_load64(&self.place(index).occupant) == worker_id + 1

    def read(self, uint64_t serial, Py_ssize_t first_row, Py_ssize_t rows):
        """A copy of a command's pickle, or of these rows of its actions. None if it is not here."""
        cdef Header* header = self.header
        cdef Py_ssize_t shape[MOST_AXES]
        if header.held != serial:
            return None
        if header.type == PICKLED:
            return self.command[: header.size_bytes]
        if not (rows > 0 and 0 <= first_row <= header.shape[0] - rows):
            raise IndexError(f"There are no {rows} rows of actions from row {first_row}.")
        memcpy(shape, header.shape, sizeof(shape))
        shape[0] = rows
        actions = new_array(header.ndim, shape, header.type)
        cdef Py_ssize_t row_bytes = header.size_bytes // header.shape[0]
        memcpy(data_of(actions), self.command + first_row * row_bytes, rows * row_bytes)
        return actions

    def finish(self, Py_ssize_t index, uint64_t serial, double seconds, bytes infos):
        """End a command. Returns False if its reply must follow as a message.

        That is so if `infos` is None, or too large. The last worker to finish wakes the caller.
        """
        cdef Place* place = self.place(index)
        cdef bint fits = infos is not None and len(infos) <= self.box_bytes
        place.infos_bytes = len(infos) if fits else BY_MESSAGE
        if fits:
            memcpy(self.boxes + index * self.box_bytes, <const char*>infos, len(infos))
            place.seconds += seconds
        ow_swap64(&place.finished, serial)  # [finished]
        ow_fence()
        if have_all_finished(self.places, self.workers, ow_load64(&self.header.posted)):
            self.ring(ALL_FINISHED)
        return fits
