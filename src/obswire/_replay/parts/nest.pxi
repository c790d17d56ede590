# The containers around the leaves of a step.

@cython.final
cdef class Nest:
    """How values such as `like` are nested. A part that has only ever been None is a gap."""

    def __cinit__(self, like):
        self.node = node_of(like)
        self.is_gap = self.has_gaps = like is None
        self.keys = self.parts = ()
        self.size = like is not None
        if self.node is None:
            return
        self.kind = self.node.kind
        self.keys = self.node.keys
        Py_EnterRecursiveCall(" in a step that is nested too deeply, or holds itself")
        try:
            self.set_parts([Nest(child) for child in self.node.parts(like)])
        finally:
            Py_LeaveRecursiveCall()

    cdef set_parts(self, list parts):
        self.parts = tuple(parts)
        self.size = sum([(<Nest>part).size for part in parts])
        self.has_gaps = any([(<Nest>part).has_gaps for part in parts])

    def filled(self, value):
        """This nest, with each gap in which `value` has something replaced by that thing's nest."""
        if not self.has_gaps or value is None:
            return self
        if self.is_gap:
            return Nest(value)
        children = self.node.parts(value)
        if children is None:
            return self
        cdef Nest nest = Nest(None)
        nest.node, nest.kind, nest.keys, nest.is_gap = self.node, self.kind, self.keys, False
        nest.set_parts([part.filled(child) for part, child in zip(self.parts, children)])
        return nest

    cdef bint flatten(self, value, list leaves) except -1:
        """Add what `value` has in the place of each leaf to `leaves`, if it is nested like this."""
        cdef Py_ssize_t i
        if value is None:
            leaves += [None] * self.size
            return True
        if self.node is None:
            leaves.append(value)
            return not self.is_gap
        if self.kind is dict and type(value) is dict:
            if len(<dict>value) != len(self.keys):
                return False
            for i in range(len(self.keys)):
                child = (<dict>value).get(self.keys[i], self)
                if child is self or not (<Nest>self.parts[i]).flatten(child, leaves):
                    return False
            return True
        is_same_tuple = type(value) is self.kind and isinstance(value, tuple)
        children = value if is_same_tuple else self.node.parts(value)
        if children is None or len(children) != len(self.parts):
            return False
        for i in range(len(self.parts)):
            if not (<Nest>self.parts[i]).flatten(children[i], leaves):
                return False
        return True

    cpdef build(self, leaves):
        """A value nested like this, around what the iterator `leaves` gives."""
        cdef Py_ssize_t i
        if self.node is None:
            return None if self.is_gap else next(leaves)
        if self.kind is dict:
            return {
                self.keys[i]: (<Nest>self.parts[i]).build(leaves) for i in range(len(self.keys))
            }
        parts = [(<Nest>part).build(leaves) for part in self.parts]
        return tuple(parts) if self.kind is tuple else self.node.build(parts)
