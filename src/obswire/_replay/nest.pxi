# The containers around the leaves of a step.

cdef enum Form:
    LEAF
    NOTHING
    MAPPING
    SEQUENCE
    RECORD


@cython.final
cdef class Nest:
    """How values such as `like` are nested. `None` is a container of nothing."""

    cdef Form form
    cdef object factory
    cdef readonly object kind  # the container's type, or None for a leaf
    cdef readonly tuple keys
    cdef readonly tuple parts

    def __cinit__(self, like):
        pairs = children(like)
        if pairs is None:
            self.form = NOTHING if like is None else LEAF
        elif isinstance(like, (list, tuple)):
            self.form = SEQUENCE
        else:
            self.form = MAPPING if isinstance(like, Mapping) else RECORD
        self.kind = None if self.form == LEAF else type(like)
        self.factory = default_factory(like)
        contents = dict(pairs or ())
        self.keys = tuple(contents)
        Py_EnterRecursiveCall(" in a step that is nested too deeply, or holds itself")
        try:
            self.parts = tuple([Nest(child) for child in contents.values()])
        finally:
            Py_LeaveRecursiveCall()

    cpdef bint matches(self, value) except -1:
        """Whether `value` has this outermost container: the same keys, or the same length."""
        if self.form == LEAF:
            return value is not None and children(value) is None
        if self.form == NOTHING:
            return value is None
        if self.form == SEQUENCE:
            return isinstance(value, (list, tuple)) and len(value) == len(self.keys)
        if self.form == RECORD:
            return type(value) is self.kind and tuple(dict(children(value))) == self.keys
        if not isinstance(value, Mapping) or len(value) != len(self.keys):
            return False
        for key in self.keys:
            if key not in value:
                return False
        return True

    cpdef child(self, value, key):
        """What a value that `matches` has at one of `keys`."""
        return getattr(value, key) if self.form == RECORD else value[key]

    cdef bint flatten(self, value, list leaves) except -1:
        """Add what `value` has in the place of each leaf to `leaves`, if it is nested like this."""
        cdef Py_ssize_t i
        if self.form == LEAF:
            leaves.append(value)
            return True
        if self.form == MAPPING and type(value) is dict:
            if len(<dict>value) != len(self.keys):
                return False
            for i in range(len(self.keys)):
                child = (<dict>value).get(self.keys[i], self)
                if child is self or not (<Nest>self.parts[i]).flatten(child, leaves):
                    return False
            return True
        if not self.matches(value):
            return False
        for i in range(len(self.keys)):
            if not (<Nest>self.parts[i]).flatten(self.child(value, self.keys[i]), leaves):
                return False
        return True

    cpdef build(self, leaves):
        """A value nested like this, around what the iterator `leaves` gives."""
        if self.form == LEAF:
            return next(leaves)
        if self.form == NOTHING:
            return None
        parts = {self.keys[i]: (<Nest>self.parts[i]).build(leaves) for i in range(len(self.keys))}
        return parts if self.kind is dict else rebuild(self.kind, parts, self.factory)
