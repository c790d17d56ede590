# Users' classes. A sender looks at each class once, and a receiver unpickles it once.

cdef enum:
    KIND_LIMIT = 1024
    RECENT_KIND_COUNT = 64

cdef dict FORM_TAGS = {
    classes.Packing.NAMEDTUPLE: NAMEDTUPLE,
    classes.Packing.DATACLASS: DATACLASS,
    classes.Packing.ENUM: ENUM,
    classes.Packing.ORDERED_DICT: ORDERED_DICT,
    classes.Packing.SET: SET,
    classes.Packing.FROZENSET: FROZENSET,
    classes.Packing.TENSOR: TENSOR,
    classes.Packing.FIXED_SIZE: FIXED_SIZE,
    classes.Packing.OTHER: OBJECT,
}
cdef object ordered_dict = OrderedDict
cdef dict ray_reducers, copyreg_reducers
ray_reducers, copyreg_reducers = registered_reducers()


@cython.final
cdef class ClassInfo:
    """A `classes.Profile`, in a form that is quick to read."""

    def __init__(self, cls):
        profile = classes.profile(cls)
        self.cls, self.tag, self.is_plain = cls, FORM_TAGS[profile.form], profile.is_plain
        self.has_dict, self.names, self.members = profile.has_dict, profile.names, profile.members
        self.is_sequences = cls is Sequences
        if self.tag == FIXED_SIZE:
            self.identity = LEAF_KINDS.index(leaf_kinds.BY_CLASS[cls])
        self.positions = profile.positions or {}
        keep(fields_by_class, cls, self.positions)
        self.lookups = list(profile.lookups)

    cdef bint is_current(self) except -1:
        """False once the class's name leads to another class, as after its module is reloaded."""
        for step in self.lookups:
            namespace, name, found = <tuple>step
            if lookup(namespace, name) is not found:
                return False
        return True


cdef inline object lookup(mapping, key):
    """What the dict `mapping` has for `key`, or MISSING."""
    cdef PyObject* item = PyDict_GetItemWithError(mapping, key)
    return MISSING if item == NULL else <object>item


cdef inline bint has_reducer(cls) except -1:
    """It is asked for every instance, since a serializer may be registered at any time."""
    return PyDict_Contains(ray_reducers, cls) or PyDict_Contains(copyreg_reducers, cls)


cdef dict kinds_by_class = {}
cdef dict kinds_by_identity = {}
cdef dict fields_by_class = {}, NO_FIELDS = {}
cdef list recent_kinds = [None] * RECENT_KIND_COUNT


cdef inline dict known_fields(cls):
    """The fields of a namedtuple or a dataclass that a message has had; otherwise none."""
    found = lookup(fields_by_class, cls)
    return NO_FIELDS if found is MISSING else <dict>found


cdef inline ClassInfo kind_to_send(cls):
    found = lookup(kinds_by_class, cls)
    if found is not MISSING and (<ClassInfo>found).is_current():
        return <ClassInfo>found
    return new_kind_to_send(cls)


cdef ClassInfo new_kind_to_send(cls):
    cdef ClassInfo kind = ClassInfo(cls)
    if kind.is_plain and (kind.tag == NAMEDTUPLE or kind.tag == DATACLASS or kind.tag == ENUM):
        defined = classes.define(cls)
        if defined is None:
            kind.is_plain = False
        else:
            kind.identity, kind.definition = defined
            keep(kinds_by_identity, kind.identity, kind)
    keep(kinds_by_class, cls, kind)
    return kind


cdef inline ClassInfo kind_received(uint64_t identity, const Preamble* head):
    cdef ClassInfo kind = <ClassInfo>PyList_GET_ITEM(recent_kinds, identity % RECENT_KIND_COUNT)
    if kind is not None and kind.identity == identity and kind.is_current():
        return kind
    kind = kinds_by_identity.get(identity)
    if kind is None or not kind.is_current():
        kind = ClassInfo(classes.load(identity, after_fingerprint(head)))
        kind.identity = identity
        keep(kinds_by_identity, identity, kind)
    recent_kinds[identity % RECENT_KIND_COUNT] = kind
    return kind


cdef bytes after_fingerprint(const Preamble* head):
    """The rest of a message's head, which starts with the definitions of its classes."""
    cdef Py_ssize_t start = sizeof(Preamble) + head.signature_size + FINGERPRINT_SIZE
    return PyBytes_FromStringAndSize(<const char*>head + start, max(head.table_offset - start, 0))


cdef int keep(dict kinds, key, kind) except -1:
    if len(kinds) >= KIND_LIMIT:
        kinds.clear()  # Those still in use come back one by one.
    kinds[key] = kind
    return 0
