# Reading what a collector's policy returns. It is checked at every step, before any environment
# takes its action, and copied, since the policy may use its arrays again.

@cython.final
cdef class PolicyOutputs:
    """Turns a policy's result into private arrays, each with a row for each environment."""

    cdef object action_spec, state_spec, reserved, action_keys
    cdef list action_leaves  # the path of each, and its shape; or None if it has no array form
    cdef list state_leaves  # the path of each, and its initial value
    cdef Py_ssize_t rows
    cdef Py_ssize_t size_bytes  # of the arrays that have been made since this was last zeroed

    def __init__(self, actions, initial_state, Py_ssize_t rows, reserved):
        """`actions` is the layout of the action space. No column may have a `reserved` name."""
        self.action_spec, self.rows, self.reserved = actions.spec, rows, frozenset(reserved)
        self.action_leaves = [
            (("action", *path), column.shape[1:] if is_array(column) else None)
            for path, column in zip(actions.paths, actions.leaves_in(actions.zeros(1)))
        ]
        self.action_keys = set(actions.spec.keys) if actions.spec.cls is dict else None
        if initial_state is not None:
            self.state_spec = spec_of(initial_state)
            self.state_leaves = list(leaves(initial_state, ("state",)))

    cdef dict columns(self, result):
        """All the columns, with "action" and any "state"."""
        if not self.has_columns(result):
            result = {"action": result}
        elif "action" not in result:
            raise ShapeError(f"The policy's dict has no 'action', only {list(result)}.")
        cdef dict columns = {}
        for key, value in result.items():
            if key == "action":
                columns[key] = self.actions(value)
            elif key == "state" and self.state_spec is not None:
                columns[key] = value
            elif key in self.reserved:
                raise ValueError(
                    f"The policy returns a column {key!r}, and a rollout has its own of that name. "
                    "Give the policy's another."
                )
            else:
                columns[key] = self.column(value, (key,))
        return columns

    cdef bint has_columns(self, result) except -1:
        """Whether this is a dict of columns. The actions of a Dict space are a dict too."""
        if type(result) is not dict and not is_mapping(result):
            return False
        if self.action_keys is None:
            return True
        if "action" in self.action_keys and set(result.keys()) == self.action_keys:
            inner = result["action"]
            return is_mapping(inner) and set(inner.keys()) == self.action_keys
        return "action" in result.keys()

    cdef object column(self, value, tuple path):
        """A list has an entry for each environment. Any other container holds columns."""
        if type(value) is list and value:
            return self.column(stack(value), path)
        if is_array(value) or node_class(type(value)) is None:
            return self.array(value, path)
        return self.columns_in(value, path)

    cdef object columns_in(self, container, tuple path):
        return map_children(lambda key, part: self.column(part, (*path, key)), container)

    cdef object array(self, value, tuple path):
        array = value if is_array(value) else numpy_of(value)
        if ndim_of(array) == 0 or length_of(array, 0) != self.rows:
            raise ShapeError(
                f"{named(path)} is {describe(value)}, and not an array with a row for each of the "
                f"{self.rows} observations that this worker gave it. Return such an array, or a "
                "dict of 'action' and further such columns."
            )
        self.size_bytes += bytes_in(array)
        return snapshot(array) if holds_objects(array) else new_copy(array)

    cdef object actions(self, value):
        spec = self.action_spec
        if spec.children is None:
            return self.action(value, self.action_leaves[0])
        if type(value) is list and value and all([self.is_one_action(each) for each in value]):
            rows = [self.parts(spec, each, "action") for each in value]
            parts = [list(leaf) for leaf in zip(*rows)]
        else:
            parts = self.parts(spec, value, "action")
        return spec.unflatten([self.action(parts[n], self.action_leaves[n]) for n in range(len(parts))])

    cdef bint is_one_action(self, value) except -1:
        """For an entry of a list, where the space is a Dict or a Tuple."""
        return isinstance(value, tuple) if self.action_keys is None else is_mapping(value)

    cdef object action(self, value, tuple leaf):
        """One leaf, in the dtype that the policy gave it. It may have or lack axes of length 1."""
        path, shape = leaf
        if shape is None:
            return self.array(object_array(list(value)), path)
        if type(value) is list and value:
            value = stack([np.asarray(each) if type(each) is list else each for each in value])
        array = self.array(value, path)
        if array.shape[1:] == shape:
            return array
        if [n for n in array.shape[1:] if n != 1] != [n for n in shape if n != 1]:
            raise ShapeError(
                f"{named(path)} has shape {array.shape}, but {self.rows} actions of its space have "
                f"{(self.rows, *shape)}."
            )
        return array.reshape(self.rows, *shape)

    cdef list parts(self, spec, value, str key):
        if (parts := spec.flatten(value)) is None:
            wanted = ", ".join([format_path(path, key) for path, _ in spec.leaves()])
            raise ShapeError(f"{named((key,))} is {describe(value)}, but must have just {wanted}.")
        return parts

    cdef object first_state(self):
        if self.state_spec is None:
            return None
        rows = [initial[None].repeat(self.rows, 0) for _, initial in self.state_leaves]
        return self.state_spec.unflatten(rows)

    cdef list take_state(self, dict columns):
        """The leaves of the state that the policy has returned, which is no column."""
        if "state" not in columns:
            raise ShapeError(
                "With an `initial_state`, the policy must return a dict with 'action' and 'state'."
            )
        parts = self.parts(self.state_spec, columns.pop("state"), "state")
        for index, (path, initial) in enumerate(self.state_leaves):
            part = numpy_of(parts[index])
            if part.shape != (self.rows, *initial.shape):
                raise ShapeError(
                    f"{named(path)} has shape {part.shape}, but must have "
                    f"{(self.rows, *initial.shape)}: a row like `initial_state` for each observation."
                )
            parts[index] = part.astype(np.promote_types(part.dtype, initial.dtype))
        return parts

    cdef object state_from(self, list parts, list ended):
        """The next step's state, in which the rows that have `ended` begin anew."""
        for part, (_, initial) in zip(parts, self.state_leaves):
            for row in ended:
                part[row] = initial
        return self.state_spec.unflatten(parts)


cdef object numpy_of(value):
    """`as_array`, with a shortcut for the usual tensor."""
    if type(value) is getattr(sys.modules.get("torch"), "Tensor", None):
        try:
            return value.numpy()
        except (RuntimeError, TypeError):
            pass
    return np.asarray(as_array(value))


cdef bint is_mapping(value) except -1:
    container = node_class(type(value))
    return container is not None and container.form is Form.MAPPING


cdef str named(tuple path):
    return "The policy's " + format_path(path, "result")
