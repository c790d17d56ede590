# The containers around the leaves of a step.

cdef object PRESENT = object()  # What `flatten` gives for the flag of a part that has data.
cdef object MISSING = object()


@cython.final
cdef class Entries:
    """One leaf of several steps, which came as an object array and are not yet one array."""

    def __cinit__(self, tuple leaves):
        self.leaves = leaves


@cython.final
cdef class Structure:
    """One part of a step: a container `node` around `parts`, or else a leaf. It never changes.

    A part that has only been None is *null*, and has no column. One that has been both None and
    data is *nullable*: a column of flags, ahead of its other columns, says which steps have data.
    `settings` has what the buffer's options say about the part.
    """

    def __cinit__(
        self, settings, node=None, parts=(), *, bint is_null=False, bint is_nullable=False
    ):
        self.settings = settings
        self.node = node
        self.parts = tuple(parts)
        self.length = len(self.parts)
        self.keys = () if node is None else node.keys
        self.kind = None if node is None else node.kind
        self.is_plain_tuple = (
            node is not None and issubclass(self.kind, tuple) and not node.checks_attributes
        )
        self.is_null = is_null
        self.is_nullable = is_nullable
        self.is_plain_leaf = node is None and not (is_null or is_nullable)
        self.is_optional = settings.is_optional
        self.takes_none = is_null or is_nullable or settings.fill is not None
        self.size = is_nullable + (node is None and not is_null)
        self.size += sum([(<Structure?>part).size for part in self.parts])
        if len(self.parts) != len(self.keys):
            raise ValueError("a container needs a part for each of its keys")

    cdef inline bint flatten(self, value, list leaves, Py_ssize_t most_rows) except -1:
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
        if self.node is None:
            leaves.append(value)
            return not self.is_null
        if self.kind is dict and type(value) is dict:
            return self.flatten_dict(value, leaves, most_rows)
        is_same_tuple = self.is_plain_tuple and type(value) is self.kind
        children = value if is_same_tuple else self.node.parts(value)
        if children is None:
            contents = self.node.contents(value) if self.node.form is Form.MAPPING else None
            has_other_keys = contents is not None and contents.keys() != set(self.keys)
            return has_other_keys and self.flatten_dict(contents, leaves, most_rows)
        if len(children) != self.length:
            return False
        for i in range(self.length):
            if not (<Structure>self.parts[i]).flatten(children[i], leaves, most_rows):
                return False
        return True

    cdef bint flatten_dict(self, dict value, list leaves, Py_ssize_t most_rows) except -1:
        cdef Py_ssize_t i, missing = 0
        for i in range(self.length):
            child = value.get(self.keys[i], MISSING)
            if child is MISSING:
                if not (<Structure>self.parts[i]).is_optional:
                    return False
                child = None
                missing += 1
            if not (<Structure>self.parts[i]).flatten(child, leaves, most_rows):
                return False
        return len(value) + missing == self.length

    cdef bint flatten_entries(self, column, list leaves) except -1:
        """Flatten an object array that has this part of each step."""
        cdef list flat = []
        cdef Py_ssize_t i
        for entry in column.tolist():
            if not self.flatten(entry, flat, 0):
                return False
        for i in range(self.size):
            leaves.append(Entries(tuple(flat[i :: self.size])))
        return True

    cpdef build(self, leaves):
        """A value nested like this, around the columns that `leaves` gives. Flags are skipped."""
        cdef Py_ssize_t i
        if self.is_nullable:
            next(leaves)
        if self.node is None:
            return None if self.is_null else next(leaves)
        if self.kind is dict:
            return {
                self.keys[i]: (<Structure>self.parts[i]).build(leaves)
                for i in range(len(self.keys))
            }
        parts = [(<Structure>part).build(leaves) for part in self.parts]
        return tuple(parts) if self.kind is tuple else self.node.build(parts)


cpdef inline bint is_object_column(value) noexcept:
    """Whether `value` is a 1-d object array, which in a batch has an entry for each step."""
    return (
        cnp.PyArray_CheckExact(value)
        and cnp.PyArray_TYPE(<cnp.ndarray>value) == cnp.NPY_OBJECT
        and cnp.PyArray_NDIM(<cnp.ndarray>value) == 1
    )
