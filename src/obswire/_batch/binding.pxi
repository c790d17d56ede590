# Adding an item whose leaves are packed in one buffer, such as a message, with no object made.

@cython.final
cdef class Binding:
    """Which bytes of such a buffer go to which column. It holds until a column changes its mode.

    `offsets` has one for each of `rows`. `constants` pairs the entries of an optional column with
    what each item adds to them: None, or MISSING.
    """

    def __dealloc__(self):
        PyMem_Free(self.offsets.data)

    cdef void unpack_row(self, Py_ssize_t row, char* packed) noexcept:
        """Copy the bytes of an item that was added by this binding back to their offsets."""
        cdef uint64_t* offset = <uint64_t*>self.offsets.data
        cdef DenseRows rows
        for rows in self.rows:
            copy_runs(packed + offset[0], rows.run_bytes, rows.data + row * rows.run_bytes,
                      rows.capacity * rows.run_bytes, rows.runs, rows.run_bytes)
            offset += 1


cdef Binding binding_for(StackColumn root, TreeSpec spec):
    """None if some column needs an object."""
    cdef Binding binding = Binding.__new__(Binding)
    binding.rows, binding.constants = [], []
    return binding if bind(binding, root, spec) else None


cdef bint bind(Binding binding, StackColumn column, TreeSpec spec) except -1:
    if column.mode == UNPLANNED:
        column.spec = spec
        plan_by_spec(column)
    elif column.mode == GENERAL and column.job.has_out and column.job.count == 0:
        adopt_out(column, spec)
    if column.mode == DENSE and are_alike(column.rows.leaf, spec):
        binding.rows.append(column.rows)
        (<uint64_t*>extend(&binding.offsets, sizeof(uint64_t)))[0] = spec.offset
        return True
    if column.mode == OPTIONAL and spec.tag == NONE:
        binding.constants.append((column.entries, None))
        return True
    return column.mode == BRANCH and bind_children(binding, column, spec)


cdef bint bind_children(Binding binding, StackColumn column, TreeSpec spec) except -1:
    cdef StackColumn child
    cdef Py_ssize_t index
    if spec.cls is not column.spec.cls:
        return False
    if spec.keys == column.spec.keys:
        for index in range(len(spec.keys)):
            if not bind(binding, column.children[index], spec.children[index]):
                return False
        return True
    if spec.tag != DICT:
        return False
    parts = dict(zip(spec.keys, spec.children))
    for child in column.children:
        if child.key in parts:
            if not bind(binding, child, parts.pop(child.key)):
                return False
        elif child.mode == OPTIONAL and child.optional is True:
            binding.constants.append((child.entries, MISSING))
        else:
            return False
    return not parts


cdef inline bint are_alike(TreeSpec one, TreeSpec other) except -1:
    return one is other or (
        one.cls is other.cls and one.dtype == other.dtype and one.shape == other.shape
    )


cdef inline bint add_bound(Binding binding, Job job, const char* packed, PyObject* owner) except -1:
    """False, with nothing added, if `out` is full."""
    cdef Py_ssize_t index, count = binding.offsets.size // sizeof(uint64_t)
    cdef PyObject* rows
    for index in range(count):
        rows = PyList_GET_ITEM(binding.rows, index)
        if not (<DenseRows>rows).make_room(job, 1):
            return False
    for index in range(count):
        rows = PyList_GET_ITEM(binding.rows, index)
        (<DenseRows>rows).append(job, packed + (<uint64_t*>binding.offsets.data)[index], 1, owner)
    if binding.constants:
        for entries, constant in binding.constants:
            (<list>entries).append(constant)
    return True
