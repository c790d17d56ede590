# cython: language_level=3, auto_pickle=False, binding=False, always_allow_keywords=False
# cython: wraparound=False, annotation_typing=False, autotestdict=False
"""What is done for each environment at each step: stepping it, and storing what it returns.

Results are kept as columns, with a row for each environment: the rewards, the two flags, and then
the leaves of the observation. A column is an array, or a list for a space that has no array form.
Only the usual types are handled here. Any other goes to numpy or Gymnasium, whose rules then hold.
"""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport UINT64_MAX, int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memcpy

import _signal  # `signal` converts to enums, which takes longer than a step
import marshal
import sys
import threading
from copy import deepcopy

import numpy as np

from obswire import ShapeError, stack
from obswire._tree.arrays import as_array, describe, object_array
from obswire._tree.native import spec_of
from obswire._tree.tree import Form, format_path, leaves, map_children, node_class
from obswire.envs._actions import singles

cdef extern from "numpy/arrayobject.h":
    """
    #define AS_ARRAY(object) ((PyArrayObject *)(object))
    #define is_array(object) PyArray_CheckExact(object)
    #define is_numpy_number(object) PyArray_IsScalar(object, Number)
    #define is_numpy_bool(object) PyArray_IsScalar(object, Bool)
    #define is_contiguous(array) PyArray_IS_C_CONTIGUOUS(AS_ARRAY(array))
    #define holds_objects(array) PyArray_ISOBJECT(AS_ARRAY(array))
    #define holds_int64(array) (PyArray_ISSIGNED(AS_ARRAY(array)) && \\
        PyArray_ISNOTSWAPPED(AS_ARRAY(array)) && PyArray_ITEMSIZE(AS_ARRAY(array)) == 8)
    #define have_one_dtype(a, b) \\
        PyArray_EquivTypes(PyArray_DESCR(AS_ARRAY(a)), PyArray_DESCR(AS_ARRAY(b)))
    #define data_of(array) PyArray_BYTES(AS_ARRAY(array))
    #define ndim_of(array) PyArray_NDIM(AS_ARRAY(array))
    #define length_of(array, axis) PyArray_DIM(AS_ARRAY(array), axis)
    #define item_size_of(array) PyArray_ITEMSIZE(AS_ARRAY(array))
    #define new_like(array) PyArray_NewLikeArray(AS_ARRAY(array), NPY_CORDER, NULL, 0)
    #define make_writable(array) PyArray_ENABLEFLAGS(AS_ARRAY(array), NPY_ARRAY_WRITEABLE)
    #define holds_numbers(array) \\
        (PyArray_ISNUMBER(AS_ARRAY(array)) && PyArray_ISNOTSWAPPED(AS_ARRAY(array)))
    #define type_of(array) PyArray_TYPE(AS_ARRAY(array))
    #define bytes_in(array) PyArray_NBYTES(AS_ARRAY(array))
    #define new_array(ndim, shape, type) PyArray_SimpleNew(ndim, (npy_intp *)(shape), type)
    #define new_copy(array) PyArray_NewCopy(AS_ARRAY(array), NPY_CORDER)
    """
    int import_array "_import_array"() except -1
    bint is_array(object)
    bint is_numpy_number(object)
    bint is_numpy_bool(object)
    bint is_contiguous(object)
    bint holds_objects(object)
    bint holds_int64(object)
    bint have_one_dtype(object, object)
    char* data_of(object)
    int ndim_of(object)
    Py_ssize_t length_of(object, int axis)
    Py_ssize_t item_size_of(object)
    object new_like(object)
    void make_writable(object)
    bint holds_numbers(object)
    int type_of(object)
    Py_ssize_t bytes_in(object)
    object new_array(int ndim, Py_ssize_t* shape, int type)
    object new_copy(object)

cdef extern from "Python.h":
    long long PyLong_AsLongLongAndOverflow(object, int* overflow)

import_array()

cdef enum:
    REWARDS, TERMINATED, TRUNCATED, FIRST_LEAF

cdef enum:
    DEEPEST = 200

cdef object zeros = np.zeros

include "infos.pxi"
include "table.pxi"
include "turns.pxi"


cdef inline bint is_number(value):
    """Whether Gymnasium gives an info of this type a column of numbers."""
    kind = type(value)
    return kind is float or kind is int or kind is bool or is_numpy_number(value)


cpdef object snapshot(value):
    """A deep copy, which is quick for what infos and observations are usually made of."""
    return snapshot_at(value, 0)


cdef object snapshot_at(value, int depth):
    kind = type(value)
    if is_number(value) or value is None or kind is str or is_numpy_bool(value):
        return value
    if kind is dict:
        if depth == DEEPEST:  # Python does not guard the stack of compiled code
            raise ValueError(f"A dict contains itself, or is nested over {depth} levels deep.")
        return {key: snapshot_at(item, depth + 1) for key, item in (<dict>value).items()}
    if is_array(value) and not holds_objects(value):
        return value.copy()
    return deepcopy(value)


cdef Py_ssize_t row_size(column, part, int first_axis) noexcept:
    """The bytes in a row of `column`; or -1 if `part`, from this axis on, is laid out otherwise."""
    if not (is_array(column) and is_array(part) and is_contiguous(column) and is_contiguous(part)):
        return -1
    if ndim_of(part) - first_axis != ndim_of(column) - 1:
        return -1
    if holds_objects(column) or not have_one_dtype(column, part):
        return -1
    cdef Py_ssize_t size = item_size_of(column)
    cdef int axis
    for axis in range(1, ndim_of(column)):
        if length_of(column, axis) != length_of(part, axis - 1 + first_axis):
            return -1
        size *= length_of(column, axis)
    return size


cdef bint store_as_is(column, Py_ssize_t row, value) noexcept:
    """Store a value that needs no cast, and return whether it was one."""
    cdef int overflow = 0
    cdef Py_ssize_t size = row_size(column, value, 0)
    if size >= 0:
        memcpy(data_of(column) + row * size, data_of(value), size)
        return True
    if type(value) is int and is_array(column) and ndim_of(column) == 1 and holds_int64(column):
        (<int64_t*>data_of(column))[row] = PyLong_AsLongLongAndOverflow(value, &overflow)
        return not overflow
    return False


@cython.final
cdef class StepResults:
    """A worker's columns, and the infos that it has not yet sent."""

    cdef readonly tuple columns
    cdef public list infos
    cdef object layout
    cdef tuple paths
    cdef Py_ssize_t first_row, rows
    cdef double* rewards
    cdef uint8_t* terminated
    cdef uint8_t* truncated

    def __init__(self, layout, Py_ssize_t first_row, tuple columns):
        """`columns` are as from `layout.zeros`, and may lie in a step table."""
        self.layout, self.paths = layout, layout.paths
        self.first_row, self.rows, self.infos = first_row, len(columns[REWARDS]), []
        self.columns = columns
        self.rewards = <double*>data_of(self.columns[REWARDS])
        self.terminated = <uint8_t*>data_of(self.columns[TERMINATED])
        self.truncated = <uint8_t*>data_of(self.columns[TRUNCATED])

    cdef int check(self, Py_ssize_t row) except -1:
        if not 0 <= row < self.rows:
            raise IndexError(f"There is no row {row} among {self.rows}.")

    cpdef write_observation(self, Py_ssize_t row, observation):
        cdef Py_ssize_t leaf
        self.check(row)
        for leaf in range(len(self.paths)):
            value = observation
            for key in <tuple>self.paths[leaf]:
                value = value[key]
            column = self.columns[FIRST_LEAF + leaf]
            if not store_as_is(column, row, value):
                self.layout.store(leaf, column, row, value)

    cpdef write_outcome(self, Py_ssize_t row, reward, terminated, truncated):
        self.check(row)
        if type(reward) is float:
            self.rewards[row] = reward
        else:
            self.columns[REWARDS][row] = reward
        if type(terminated) is bool and type(truncated) is bool:
            self.terminated[row], self.truncated[row] = terminated is True, truncated is True
        else:
            self.columns[TERMINATED][row], self.columns[TRUNCATED][row] = terminated, truncated

    cpdef write_info(self, Py_ssize_t row, info, final):
        """`final` is None, or a snapshot of the last observation and info of an episode."""
        if type(info) is not dict:
            if not hasattr(info, "items"):
                raise TypeError(f"An info must be a dict, not a {type(info).__name__}.")
            info = dict(info.items())
        if info or final is not None:
            self.infos.append((self.first_row + row, snapshot(info), final))

    cdef inline bint has_ended(self, Py_ssize_t row) noexcept:
        return self.terminated[row] or self.truncated[row]

    cpdef step(self, Py_ssize_t row, env, action, bint next_step, bint same_step):
        """Step an environment, and reset it as its autoreset mode says."""
        self.check(row)
        final = None
        if same_step or not self.has_ended(row):
            observation, reward, terminated, truncated, info = env.step(action)
            self.write_outcome(row, reward, terminated, truncated)
            if same_step and self.has_ended(row):
                final = snapshot(observation), snapshot(info)
                observation, info = env.reset()
        elif next_step:
            observation, info = env.reset()
            self.write_outcome(row, 0.0, False, False)
        else:
            raise AssertionError("Its episode has ended and autoreset is disabled, so reset it.")
        self.write_observation(row, observation)
        self.write_info(row, info, final)

    def step_all(self, list envs, actions, bint next_step, bint same_step, on_error):
        """Step every environment, including those that come after one that raises."""
        cdef Py_ssize_t row = 0
        for action in actions:
            try:
                self.step(row, envs[row], action, next_step, same_step)
            except Exception as error:
                on_error(row, error)
            row += 1


include "outputs.pxi"
include "rollouts.pxi"


def empty_like(tuple columns):
    """New columns of the same shapes, with no values in them."""
    return [new_like(column) if is_array(column) else [None] * len(column) for column in columns]


def copy_arrays(columns, tuple source, Py_ssize_t start, Py_ssize_t stop):
    """Copy these rows of each array in `source` to the same rows of `columns`."""
    cdef Py_ssize_t index, size
    for index in range(len(source)):
        column, part = columns[index], source[index]
        if is_array(part):
            size = row_size(column, part, 1)
            if size < 0 or not 0 <= start <= stop <= min(len(column), len(part)):
                raise IndexError(f"Rows {start} to {stop} are not in both columns.")
            memcpy(data_of(column) + start * size, data_of(part) + start * size, (stop - start) * size)


def place(columns, Py_ssize_t row, tuple parts):
    """Copy the rows of `parts` into `columns`, from this row on."""
    cdef Py_ssize_t index, size, count
    for index in range(len(parts)):
        column, part = columns[index], parts[index]
        size, count = row_size(column, part, 1), len(part)
        if not 0 <= row <= len(column) - count:
            raise IndexError(f"{count} rows from row {row} do not fit in {len(column)}.")
        if size >= 0:
            memcpy(data_of(column) + row * size, data_of(part), count * size)
        else:
            for offset, item in enumerate(part):
                column[row + offset] = snapshot(item)


def merge_infos(list infos, Py_ssize_t rows, add_info, on_error):
    """Infos as columns with masks, as Gymnasium's `add_info` would make them, one by one."""
    cdef dict merged = {}, mask_keys = {}
    for row, info, final in infos:
        try:
            merge_info(merged, mask_keys, rows, row, info, final, add_info)
        except Exception as error:
            on_error(row, error)
    return merged


cdef inline int merge_info(
    dict merged, dict mask_keys, Py_ssize_t rows, row, dict info, final, add_info
) except -1:
    if final is not None:
        add_info(merged, {"final_obs": final[0], "final_info": final[1]}, row)
    for key, value in info.items():
        if not is_number(value) or type(key) is not str or key == "final_obs":
            add_info(merged, {key: value}, row)
            continue
        if (mask_key := mask_keys.get(key)) is None:
            mask_key = mask_keys[key] = "_" + key
        if (column := merged.get(key)) is None:
            column = merged[key] = zeros(rows, type(value))
        if (mask := merged.get(mask_key)) is None:
            mask = merged[mask_key] = zeros(rows, bool)
        column[row], mask[row] = value, True
    return 0
