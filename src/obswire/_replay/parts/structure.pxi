# The containers around the leaves of a step.

cdef object PRESENT = object()  # What `flatten_step` gives for the flag of a part that has data.


@cython.final
cdef class Entries:
    """One leaf of several steps, which came as an object array and are not yet one array."""

    def __cinit__(self, tuple leaves):
        self.leaves = leaves


@cython.final
cdef class Structure(TreeSpec):
    """The `TreeSpec` of one part of a step, with what a replay knows about its gaps.

    A part that has only been None is *null*, and has no column. One that has been both None and
    data is *nullable*: a column of flags, ahead of its other columns, says which steps have data.
    `settings` has what the buffer's options say about the part.
    """

    def __cinit__(
        self, settings, node=None, parts=(), *, bint is_null=False, bint is_nullable=False
    ):
        self.settings = settings
        if node is not None:
            self.set_container(node, tuple(parts))
        self.is_null = is_null
        self.is_nullable = is_nullable
        self.is_plain_leaf = node is None and not (is_null or is_nullable)
        self.is_optional = settings.is_optional
        self.takes_none = is_null or is_nullable or settings.fill is not None
        self.size = is_nullable + (node is None and not is_null)
        self.size += sum([(<Structure?>part).size for part in self.parts])

    @property
    def parts(self):
        """Its children, of which a leaf has none."""
        return self.children or ()

    cdef inline bint flatten_step(self, value, list leaves, Py_ssize_t most_rows) except -1:
        """Add what `value` has for each column to `leaves`, if it is nested like this.

        `most_rows` is 0 for one step. For a batch, it is the longest object array to take apart.
        """
        if self.is_plain_leaf and value is not None and not (most_rows and is_object_column(value)):
            leaves.append(value)
            return True
        return self.flatten_part(value, leaves, most_rows)

    cdef bint flatten_part(self, value, list leaves, Py_ssize_t most_rows) except -1:
        cdef Py_ssize_t i
        if value is None:
            for i in range(self.size):
                leaves.append(None)
            return self.takes_none
        if most_rows and is_object_column(value):
            return len(value) <= most_rows and self.flatten_entries(value, leaves)
        if self.is_nullable:
            leaves.append(PRESENT)
        if self.children is None:
            leaves.append(value)
            return not self.is_null
        if (opened := self.open(value)) is None:
            return False
        cdef Py_ssize_t found = 0
        for i in range(len(self.children)):
            if (child := child_in(opened, self, i)) is not MISSING:
                found += 1
            elif (<Structure>self.children[i]).is_optional:
                child = None
            else:
                return False
            if not (<Structure>self.children[i]).flatten_step(child, leaves, most_rows):
                return False
        return found == len(opened)

    cdef bint flatten_entries(self, column, list leaves) except -1:
        """Flatten an object array that has this part of each step."""
        cdef list flat = []
        cdef Py_ssize_t i
        for entry in column.tolist():
            if not self.flatten_step(entry, flat, 0):
                return False
        for i in range(self.size):
            leaves.append(Entries(tuple(flat[i :: self.size])))
        return True

    cdef object assemble(self, leaves):
        """For `unflatten`, which is given columns: flags are skipped, and a null part has none."""
        if self.is_nullable:
            next(leaves)
        return None if self.is_null else TreeSpec.assemble(self, leaves)


cpdef inline bint is_object_column(value) noexcept:
    """Whether `value` is a 1-d object array, which in a batch has an entry for each step."""
    return (
        cnp.PyArray_CheckExact(value)
        and cnp.PyArray_TYPE(<cnp.ndarray>value) == cnp.NPY_OBJECT
        and cnp.PyArray_NDIM(<cnp.ndarray>value) == 1
    )
