# One call of `stack` or `concat`, from its first item to its result.

cdef enum:
    FIRST_ROOM = 64 * 1024  # With nothing else to go by, the columns start with about these bytes.
    REMEMBERED_COUNTS = 256
    ADDED_UP_FROM = 128 * 1024  # For smaller items, growing costs less than looking at all first.

cdef dict last_counts = {}  # For each size of item, how many the last iterator gave.
cdef object lent_class = Lent


@cython.final
cdef class Job:
    """What all the columns of one stacker share."""

    def __dealloc__(self):
        PyMem_Free(self.deferred.data)

    cpdef object context(self):
        """What the item that is being added tells about its lists."""
        if self.cached_context is None and self.steps is None:
            self.cached_context = chained.context_of(self.item)
        elif self.cached_context is None:
            sequences, path = self.steps
            self.cached_context = chained.exact_context(
                sequences.steps, sequences._count_steps(), (*path, "steps")
            )
        return self.cached_context


cdef class Stacker:
    """Does `ow.stack` or `ow.concat` along `axis`. It is for one thread at a time.

    An `out` that cannot be filled is refused at once. Any later error has private copies of the
    items so far in `consumed`, and the stacker is then of no use.
    """

    def __init__(self, axis, out=None, optional=None, ragged=None, *, bint is_concat=False,
                 bint only_columns=False):
        self.job = Job.__new__(Job)
        self.job.is_concat = is_concat
        self.start(2**62, max(-2**30, min(axis, 2**30)), out, optional, ragged)
        # The entries of a list can only be rows along the first axis.
        self.root.only_columns = only_columns or self.job.axis != 0

    cdef int start(self, Py_ssize_t limit, Py_ssize_t axis, out, optional, ragged) except -1:
        self.job.limit, self.job.axis, self.job.has_out = limit, axis, out is not None
        self.root = new_column(self.job, None, None, optional, None)
        self.job.lacks_ragged = ragged is not None
        set_ragged(self.root, ragged)
        return 0 if out is None else plan_out(self.root, out)

    @property
    def count(self):
        return self.job.count

    def join(self, items, /):
        """The result for an iterable of batches or values. Each is copied before the next comes."""
        cdef Job job = self.job
        cdef bint is_list = is_exactly(items, PyList_Type) or is_exactly(items, PyTuple_Type)
        cdef bint is_adding = False
        iterator = iter(items)
        if is_list and not job.has_out:  # Otherwise an item may be a view of `out`.
            job.borrows, job.sources = True, []
        try:
            job.expected = len(items) if is_list else length_hint(iterator)
            if job.is_concat and job.borrows and job.expected > 1:
                add_up_rows(self, items)
            for item in iterator:
                if not is_exactly(item, PyDict_Type) and isinstance(item, lent_class):
                    if not job.is_concat and item._stack_unread(self):
                        item = None
                        continue
                    item = item.value
                is_adding = True
                self.add_value(item)
                is_adding, item = False, None  # With no view left, a channel frees the block.
        except BaseException as error:
            if not is_adding:
                attach_consumed(self, error, ())
            raise
        return self.finish()

    cdef int add_value(self, value) except -1:
        cdef Job job = self.job
        try:
            if job.count == 0:
                self.root.spec = self.root.spec or spec_of(value)
                expect_items_like(self, self.root.spec)
            if job.is_concat:
                job.item, job.cached_context = value, None
            add_part(self.root, value)
            if job.lacks_ragged:
                raise ragged_parts.no_such_keys(value)
        except BaseException as error:
            if isinstance(error, ShapeError):
                error.args = (f"item {job.count}: {error}",)
            attach_consumed(self, error, (value,))
            raise
        finally:
            job.item = job.steps = None
        job.count += 1
        self.last_spec = None  # A column may have changed its mode.
        return 0

    cdef bint add_packed(self, TreeSpec spec, const char* packed, PyObject* owner) except -1:
        """Add an item whose leaves lie at their specs' offsets. If not, nothing has changed.

        `owner` keeps `packed` alive. It is needed only while `join` has a list.
        """
        if self.root.ragged is not None:
            return False
        if spec is not self.last_spec:
            if self.job.count == 0:
                expect_items_like(self, spec)
            self.last_spec, self.last_binding = spec, binding_for(self.root, spec)
        if self.last_binding is None or not add_bound(self.last_binding, self.job, packed, owner):
            return False
        self.job.count += 1
        return True

    cdef object finish(self):
        try:
            if self.job.count == 0:
                raise NoItems(
                    "there are no items to join: at least one is needed. If they come from a "
                    "channel, it is closed and all its messages were received."
                )
            if self.item_bytes:
                if len(last_counts) >= REMEMBERED_COUNTS:
                    last_counts.clear()
                last_counts[self.item_bytes] = self.job.count
            if self.job.deferred.size:
                finish_copies(&self.job.deferred)
            return result_of(self.root)
        except BaseException as error:
            attach_consumed(self, error, ())
            raise


cdef int expect_items_like(Stacker stacker, TreeSpec spec) except -1:
    """Guess how many items will come, unless that is known.

    Room that is never touched costs next to nothing, and growing costs a copy.
    """
    cdef Py_ssize_t last
    if not stacker.job.expected:
        stacker.item_bytes = bytes_in(spec, stacker.job.is_concat) + 1
        last = last_counts.get(stacker.item_bytes, 1)
        stacker.job.expected = last if stacker.job.is_concat else max(
            last + last // 2, <Py_ssize_t>(FIRST_ROOM // stacker.item_bytes)
        )
    return 0


cdef uint64_t bytes_in(TreeSpec spec, bint of_one_row) except? 1:
    cdef uint64_t total = spec.row_bytes if of_one_row else size_bytes(spec)
    for child in spec.children or ():
        total += bytes_in(<TreeSpec>child, of_one_row)
    return total


cdef int add_up_rows(Stacker stacker, items) except -1:
    """Count the rows of large items ahead, so that each column is made once, at its size."""
    cdef TreeSpec spec = spec_of(value_of(items[0]))
    stacker.root.spec = spec
    if bytes_in(spec, False) < ADDED_UP_FROM:
        return 0
    cdef list parts = [], leaves = [leaf for _, leaf in spec.leaves()]
    cdef Py_ssize_t index, count = len(leaves), axis = stacker.job.axis
    for item in items:
        if not spec.gather(value_of(item), parts):
            return 0
    stacker.job.expected_rows = {
        leaves[index]: sum([rows_in(part, axis) for part in parts[index::count]])
        for index in range(count)
    }
    return 0


cdef inline Py_ssize_t rows_in(part, Py_ssize_t axis) except -1:
    if axis:
        shape = () if is_jagged(part) else getattr(part, "shape", ())
        axis += (axis < 0) * len(shape)
        return shape[axis] if 0 <= axis < len(shape) else 0
    if is_exactly(part, PyArray_Type):
        return PyArray_DIMS(<PyArrayObject*>part)[0] if PyArray_NDIM(<PyArrayObject*>part) else 0
    return count_rows(part) or 0


cdef inline object value_of(item):
    return item.value if isinstance(item, lent_class) else item


cdef int attach_consumed(Stacker stacker, error, tuple pending) except -1:
    """Give `error` copies of the items so far and of those `pending`, so that none is lost."""
    items = [taken(stacker.root, item) for item in range(stacker.job.count)]
    vars(error)["consumed"] = [copy_if_possible(item) for item in (*items, *pending)]
    stacker.job.sources = []
    traceback.clear_frames(error.__traceback__)  # Frames that have ended may hold views.
    return 0


cdef object copy_if_possible(value):
    """A value that was refused because it cannot be copied is handed back itself."""
    try:
        return private_tree(value)
    except Exception:
        return value
