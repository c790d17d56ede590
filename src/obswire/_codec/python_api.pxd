# The parts of the Python and numpy C APIs in use, all within the stable ABI.

from cpython.object cimport PyObject, PyTypeObject

# For this ABI, Cython makes every change of a reference count a function call, which is a fifth
# of the time of a small message. Only immortal objects need that. Their counts look negative in
# 32 bits, so all other objects get Python.h's own inline functions back.
cdef extern from *:
    """
    static inline void ow_incref(PyObject *object) {
        if ((int32_t)Py_REFCNT(object) < 0) Py_IncRef(object); else (Py_INCREF)(object);
    }
    static inline void ow_decref(PyObject *object) {
        if ((int32_t)Py_REFCNT(object) < 0) Py_DecRef(object); else (Py_DECREF)(object);
    }
    static inline void ow_xincref(PyObject *object) { if (object) ow_incref(object); }
    static inline void ow_xdecref(PyObject *object) { if (object) ow_decref(object); }
    #undef Py_INCREF
    #undef Py_DECREF
    #undef Py_XINCREF
    #undef Py_XDECREF
    #define Py_INCREF(object) ow_incref((PyObject *)(object))
    #define Py_DECREF(object) ow_decref((PyObject *)(object))
    #define Py_XINCREF(object) ow_xincref((PyObject *)(object))
    #define Py_XDECREF(object) ow_xdecref((PyObject *)(object))
    """

cdef extern from "Python.h":
    """
    #define allocate(type, args) new_as((PyTypeObject *)(type), type, args)
    #define new_as(base, type, args) \\
        ((newfunc)PyType_GetSlot(base, Py_tp_new))((PyTypeObject *)(type), args, NULL)
    """
    object new_as(PyTypeObject* base, object type, tuple args)  # base.__new__(type, *args)
    object allocate(object type, tuple args)  # type.__new__(type), without looking it up
    enum: PyBUF_SIMPLE
    PyTypeObject* Py_TYPE(object)
    PyTypeObject* type_of "Py_TYPE"(PyObject*)
    Py_ssize_t reference_count "Py_REFCNT"(PyObject*)
    void Py_INCREF(object)
    void Py_IncRef "Py_XINCREF"(PyObject*)
    void Py_DecRef "Py_XDECREF"(PyObject*)
    int PyErr_CheckSignals() except -1
    void PyErr_Clear()
    void* PyMem_Malloc(size_t)
    void* PyMem_Realloc(void*, size_t)
    void PyMem_Free(void*)
    int PyObject_GetBuffer(object, Py_buffer*, int flags) except -1
    void PyBuffer_Release(Py_buffer*)
    int PyBuffer_FillInfo(Py_buffer*, object, void*, Py_ssize_t, int readonly, int flags) except -1

    bint PyDict_Next(object, Py_ssize_t*, PyObject** key, PyObject** value)
    Py_ssize_t PyDict_Size(object)
    int PyDict_SetItem(object, object, object) except -1
    PyObject* PyDict_GetItemWithError(object, object) except? NULL
    int PyDict_Contains(object, object) except -1
    int PyObject_SetItem(object, object, object) except -1
    object PyObject_GenericGetDict(object, void*)
    int PyObject_GenericSetAttr(object, object, object) except -1
    object PyTuple_New(Py_ssize_t)
    Py_ssize_t PyTuple_Size(object)
    int PyTuple_SetItem(object, Py_ssize_t, object) except -1  # It steals the item's reference.
    PyObject* PyList_GetItem(object, Py_ssize_t) except NULL
    PyObject* PyTuple_GetItem(object, Py_ssize_t) except NULL
    double PyFloat_AsDouble(object)
    long long PyLong_AsLongLongAndOverflow(object, int* overflow)
    const char* PyUnicode_AsUTF8AndSize(object, Py_ssize_t*)
    object PyUnicode_DecodeUTF8(const char*, Py_ssize_t, const char* errors)
    int PyUnicode_Compare(PyObject*, PyObject*)  # It cannot fail for two strings.
    char* PyBytes_AsString(object)
    object PyBytes_FromStringAndSize(const char*, Py_ssize_t)

cdef extern from "numpy/arrayobject.h":
    """
    #define is_exactly(value, Type) (Py_TYPE(value) == &Type)
    #define is_numpy_scalar(value) PyArray_IsScalar(value, Generic)
    #define is_flexible(dtype) PyTypeNum_ISFLEXIBLE(dtype_number(dtype))
    #define dtype_size(dtype) PyDataType_ELSIZE((PyArray_Descr *)(dtype))
    #define dtype_number(dtype) (((PyArray_Descr *)(dtype))->type_num)
    #define dtype_is_native(dtype) PyDataType_ISNOTSWAPPED((PyArray_Descr *)(dtype))
    #define dtype_scalar_type(dtype) (((PyArray_Descr *)(dtype))->typeobj)
    #define dtype_of_scalar(value) ((PyObject *)PyArray_DescrFromScalar(value))

    /* numpy has no calls for these two. The fields are part of its ABI. */
    #define has_weak_references(array) (((PyArrayObject_fields *)(array))->weakreflist != NULL)
    static inline void move_view(PyArrayObject *array, char *data, PyObject *base) {
        PyArrayObject_fields *fields = (PyArrayObject_fields *)array;
        PyObject *old_base = fields->base;
        Py_INCREF(base);
        fields->data = data, fields->base = base;
        Py_DECREF(old_base);
    }
    """
    ctypedef Py_ssize_t npy_intp
    ctypedef struct PyArrayObject
    ctypedef struct PyArray_Descr
    ctypedef struct PyArray_Dims:
        npy_intp* ptr
        int len
    ctypedef enum NPY_ORDER: NPY_CORDER
    enum: NPY_ARRAY_WRITEABLE, NPY_NTYPES_LEGACY
    PyTypeObject PyArray_Type, PyDict_Type, PyList_Type, PyTuple_Type, PyFloat_Type, PyLong_Type
    PyTypeObject PyBool_Type, PyUnicode_Type, PyBytes_Type, PyComplex_Type

    int import_array "_import_array"() except -1
    bint is_exactly(object, PyTypeObject)
    bint is_numpy_scalar(object)
    bint is_flexible(object)
    Py_ssize_t dtype_size(object)
    int dtype_number(object)
    bint dtype_is_native(object)
    PyTypeObject* dtype_scalar_type(object)

    char* PyArray_BYTES(PyArrayObject*)
    PyObject* PyArray_BASE(PyArrayObject*)
    int PyArray_FLAGS(PyArrayObject*)
    bint has_weak_references(PyArrayObject*)
    void move_view(PyArrayObject*, char* data, PyObject* base)
    int PyArray_NDIM(PyArrayObject*)
    npy_intp* PyArray_DIMS(PyArrayObject*)
    PyArray_Descr* PyArray_DESCR(PyArrayObject*)
    bint PyArray_IS_C_CONTIGUOUS(PyArrayObject*)
    int PyArray_CopyInto(PyArrayObject* target, PyArrayObject* source) except -1
    object PyArray_Resize(PyArrayObject*, PyArray_Dims*, int check_references, NPY_ORDER)
    object PyArray_NewCopy(PyArrayObject*, NPY_ORDER)
    object dtype_of_scalar(object)
    void PyArray_ScalarAsCtype(object, void*)
    object PyArray_Scalar(void*, PyArray_Descr*, PyObject* base)
    # These two steal a reference: to the dtype, and to the base.
    object PyArray_NewFromDescr(PyTypeObject*, PyArray_Descr*, int ndim, npy_intp* shape,
                                npy_intp* strides, void* data, int flags, PyObject*)
    int PyArray_SetBaseObject(PyArrayObject*, PyObject* base) except -1
