# cython: language_level=3, auto_pickle=False, binding=False, always_allow_keywords=False
# cython: cdivision=True, wraparound=False, annotation_typing=False, autotestdict=False
"""`TreeSpec`: how a value is nested, without its data.

It follows JAX's `PyTreeDef`, and adds each leaf's dtype and shape. It is a tree of objects rather
than a flat array, so that a caller can keep any subtree, and equal siblings can share one.
"""

cimport cython
from libc.string cimport memcpy

from obswire._tree.python_api cimport *

import sys

import numpy as np

from obswire._errors import TooLarge
from obswire._tree.containers import node_of
from obswire._tree.nodes import Form

import_array()

MAX_DEPTH = DEPTH_LIMIT
MAX_LEAVES = LEAF_LIMIT

MISSING = object()
cdef object BOOL_DTYPE = np.dtype(bool), INT_DTYPE = np.dtype(np.int64)
cdef object FLOAT_DTYPE = np.dtype(float), COMPLEX_DTYPE = np.dtype(complex)
cdef object from_numpy = None


@cython.no_gc
cdef class TreeSpec:
    """A leaf, or a container with a `TreeSpec` for each of its children. It never changes.

    Example:
        >>> spec = spec_of({"obs": np.zeros(4), "state": (1.0, None)})
        >>> [path for path, leaf in spec.leaves()]
        [('obs',), ('state', 0), ('state', 1)]
        >>> spec.unflatten(map(type, spec.flatten({"state": (2, 3), "obs": "a"})))
        {'obs': <class 'str'>, 'state': (<class 'int'>, <class 'int'>)}
    """

    def __dealloc__(self):
        if self.ndim > INLINE_DIMENSIONS:
            PyMem_Free(self.dims)

    cdef int set_shape(self, dtype, int ndim, const Py_ssize_t* dims) except -1:
        cdef int axis
        self.dims = self.inline_dims
        if ndim > INLINE_DIMENSIONS:
            self.dims = <Py_ssize_t*>PyMem_Malloc(ndim * sizeof(Py_ssize_t))
            if self.dims == NULL:
                raise MemoryError
        self.dtype, self.ndim, self.row_bytes = dtype, ndim, dtype_size(dtype)
        for axis in range(ndim):
            self.dims[axis] = dims[axis]
            if axis:
                self.row_bytes *= dims[axis]
        return 0

    cdef int set_container(self, node, tuple children) except -1:
        self.cls, self.keys, self.children, self.cached_node = node.kind, node.keys, children, node
        self.tag = (DICT if self.cls is dict else LIST if self.cls is list
                    else TUPLE if self.cls is tuple else CONTAINER)
        self.is_plain = self.tag != CONTAINER or (
            issubclass(self.cls, tuple) and not node.checks_attributes
        )
        if len(children) != len(self.keys):
            raise ValueError("A container needs a child for each of its keys.")
        return 0

    @property
    def shape(self):
        """The shape of a leaf that has a dtype."""
        return tuple([self.dims[axis] for axis in range(self.ndim)])

    @property
    def node(self):
        """The `Node` of a container, or None for a leaf. Plain containers make theirs on demand."""
        if self.cached_node is None and self.children is not None:
            self.cached_node = node_of(self.build([None] * len(self.keys)))
        return self.cached_node

    cdef object open(self, value):
        """The children of `value` for `child_in`, or None if it is not such a container.

        They are a tuple in the order of `keys`, or else a dict, whose keys may differ from ours.
        """
        if self.is_plain and <PyObject*>Py_TYPE(value) == <PyObject*>self.cls:
            if self.tag == DICT:
                return value
            if self.tag == LIST:
                value = tuple(value)
            return value if PyTuple_GET_SIZE(value) == PyTuple_GET_SIZE(self.keys) else None
        node = self.node
        if (parts := node.parts(value)) is not None:
            parts = tuple(parts)
            return parts if PyTuple_GET_SIZE(parts) == PyTuple_GET_SIZE(self.keys) else None
        contents = node.contents(value) if node.form is Form.MAPPING else None
        return contents if contents is not None and contents.keys() != set(self.keys) else None

    cdef object build(self, list parts):
        """Such a container around `parts`, which are in the order of `keys`."""
        cdef Py_ssize_t index
        if self.tag == DICT:
            return {self.keys[index]: parts[index] for index in range(len(parts))}
        if self.tag == CONTAINER:
            return self.cached_node.build(parts)
        return parts if self.tag == LIST else tuple(parts)

    def flatten(self, value):
        """What `value` has in the place of each leaf, or None if it is nested otherwise."""
        leaves = []
        return leaves if self.gather(value, leaves) else None

    cdef bint gather(self, value, list leaves) except -1:
        cdef Py_ssize_t index
        if self.children is None:
            leaves.append(value)
            return True
        opened = self.open(value)
        if opened is None or len(opened) != len(self.keys):
            return False
        for index in range(len(self.keys)):
            part = child_in(opened, self, index)
            if part is MISSING or not (<TreeSpec>self.children[index]).gather(part, leaves):
                return False
        return True

    def unflatten(self, leaves):
        """A value that is nested like this, around the items of the iterable `leaves`."""
        return self.assemble(iter(leaves))

    cdef object assemble(self, leaves):
        if self.children is None:
            return next(leaves)
        return self.build([(<TreeSpec>child).assemble(leaves) for child in self.children])

    def leaves(self, tuple path=()):
        """The key path and the `TreeSpec` of each leaf, depth first."""
        if self.children is None:
            return [(path, self)]
        found = []
        for key, child in zip(self.keys, self.children):
            found += child.leaves((*path, key))
        return found


cdef object child_in(opened, TreeSpec spec, Py_ssize_t index):
    """The child at one of the keys of `spec`, in what its `open` gave; or MISSING."""
    if not is_exactly(opened, PyDict_Type):
        return <object>PyTuple_GET_ITEM(opened, index)
    cdef PyObject* key = PyTuple_GET_ITEM(spec.keys, index)
    cdef PyObject* child = PyDict_GetItemWithError(opened, <object>key)
    return MISSING if child == NULL else <object>child


cpdef TreeSpec spec_of(value):
    """The description of `value`.

    Raises:
        TooLarge: It is too deep, as one that contains itself is, or has too many leaves.
    """
    cdef Py_ssize_t leaves_left = LEAF_LIMIT
    return describe(value, 0, &leaves_left)


cdef TreeSpec describe(value, int depth, Py_ssize_t* leaves_left):
    cdef TreeSpec spec = TreeSpec.__new__(TreeSpec)
    spec.cls = type(value)
    if is_exactly(value, PyDict_Type):
        spec.tag, spec.is_plain, contents = DICT, True, (<dict>value).copy()
        spec.keys = tuple(contents)
        spec.children = describe_each(tuple(contents.values()), depth, leaves_left)
    elif is_exactly(value, PyTuple_Type) or is_exactly(value, PyList_Type):
        spec.tag, spec.is_plain = TUPLE if spec.cls is tuple else LIST, True
        spec.children = describe_each(tuple(value), depth, leaves_left)
        spec.keys = tuple([index for index in range(len(spec.children))])
    elif not describe_leaf(spec, value) and (node := node_of(value)) is not None:
        parts = tuple([part for _, part in node.pairs(value)])
        spec.set_container(node, describe_each(parts, depth, leaves_left))
    if not spec.children:
        leaves_left[0] -= 1
        if leaves_left[0] < 0:
            raise too_many_leaves()
    return spec


cdef inline tuple describe_each(tuple parts, int depth, Py_ssize_t* leaves_left):
    check_depth(depth)
    return tuple([describe(part, depth + 1, leaves_left) for part in parts])


cdef bint describe_leaf(TreeSpec spec, value) except -1:
    """Set the tag, dtype and shape of None, a number, an array or a tensor. False for all else."""
    array = dtype = None
    if is_exactly(value, PyArray_Type):
        spec.tag, array = ARRAY, value
    elif is_exactly(value, PyFloat_Type):
        spec.tag, dtype = FLOAT, FLOAT_DTYPE
    elif is_exactly(value, PyBool_Type):
        spec.tag, dtype = BOOL, BOOL_DTYPE
    elif is_exactly(value, PyLong_Type):
        spec.tag, dtype = INT, INT_DTYPE
    elif is_exactly(value, PyComplex_Type):
        spec.tag, dtype = COMPLEX, COMPLEX_DTYPE
    elif value is None:
        spec.tag = NONE
    elif is_numpy_scalar(value) and dtype_scalar_type(dtype_of_scalar(value)) == Py_TYPE(value):
        spec.tag, dtype = SCALAR, dtype_of_scalar(value)
    elif spec.cls is getattr(sys.modules.get("torch"), "Tensor", None) and (
        (array := array_in(value)) is not None
    ):
        spec.tag = TENSOR
    else:
        spec.tag = OBJECT
        return False
    if array is not None:
        spec.set_shape(<object>PyArray_DESCR(<PyArrayObject*>array),
                       PyArray_NDIM(<PyArrayObject*>array), PyArray_DIMS(<PyArrayObject*>array))
    elif dtype is not None:
        spec.set_shape(dtype, 0, NULL)
    return True


cdef object array_in(tensor):
    """A view of `tensor`, or None if numpy can have none. It stops torch from moving the memory."""
    try:
        return tensor.numpy()
    except (RuntimeError, TypeError):
        return None


cdef object tensor_over(array):
    """A tensor that shares the memory of a writable array."""
    global from_numpy
    if from_numpy is None:
        import torch
        from_numpy = torch.from_numpy
    return from_numpy(array)


cdef int check_depth(int depth) except -1:
    if depth >= DEPTH_LIMIT:
        raise TooLarge(f"The value is nested more than {MAX_DEPTH} levels deep. Flatten it.")
    return 0


cdef object too_many_leaves():
    return TooLarge(f"The value has more than {MAX_LEAVES:,} leaves. Put its numbers in arrays, "
                    "or split it.")
