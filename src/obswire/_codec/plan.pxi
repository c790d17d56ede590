# Plans: the bytes that all messages of one signature begin with, made once and then patched.

cdef enum:
    PLAN_COUNT_LIMIT = 1024
    PLAN_BYTES_LIMIT = 32 * 1024 * 1024

@cython.final
@cython.no_gc
cdef class Plan:
    cdef bint fits(self, Scratch* signature) noexcept:
        return (self.head.signature_size == signature.size
                and memcmp(self.head + 1, signature.data, signature.size) == 0)


cdef dict plans = {}
cdef size_t plan_bytes = 0
cdef Plan last_plan = None


cdef inline Plan cached_plan(Scratch* signature):
    global last_plan
    cdef Plan plan = last_plan
    if plan is None or not plan.fits(signature):
        plan = last_plan = plans.get(PyBytes_FromStringAndSize(signature.data, signature.size))
    return plan


cdef Plan new_plan(Draft draft):
    """The plan for a draft that has been walked with its columns named."""
    global plan_bytes
    cdef size_t table_size = draft.table.size
    if draft.pickled:
        draft.columns += header.pickle_columns(table_size)
        table_size += 3 * 16
    signature = PyBytes_FromStringAndSize(draft.signature.data, draft.signature.size)
    cdef Plan plan = Plan.__new__(Plan)
    plan.head_owner, plan.body_size_at, plan.patches_owner = header.head(
        draft.columns, signature, classes.joined(draft.definitions), WIRE_VERSION
    )
    cdef Preamble* head = <Preamble*><char*>plan.head_owner
    head.magic, head.version, head.flags = MAGIC, WIRE_VERSION, draft.flags
    head.signature_size, head.table_size = <uint32_t>len(signature), <uint32_t>table_size
    head.table_offset = <uint32_t>len(plan.head_owner)
    plan.head, plan.patches = head, <const Patch*><const char*>plan.patches_owner

    if len(plans) >= PLAN_COUNT_LIMIT or plan_bytes >= PLAN_BYTES_LIMIT:
        plans.clear()  # Those still in use come back one by one.
        plan_bytes = 0
    plans[signature] = plan
    plan_bytes += head.table_offset
    return plan
