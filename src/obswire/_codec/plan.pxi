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
    if last_plan is None or not last_plan.fits(signature):
        last_plan = plans.get(PyBytes_FromStringAndSize(signature.data, signature.size))
    return last_plan


cdef Plan new_plan(Scratch* signature, list columns, size_t table_size, bint has_repeats):
    global plan_bytes
    cdef Plan plan = Plan.__new__(Plan)
    plan.head_owner, plan.body_size_at, plan.patches_owner = make_head(
        columns, sizeof(Preamble) + signature.size, WIRE_VERSION
    )
    cdef Preamble* head = <Preamble*><char*>plan.head_owner
    head.magic, head.version, head.has_repeats = MAGIC, WIRE_VERSION, has_repeats
    head.signature_size, head.table_size = <uint32_t>signature.size, <uint32_t>table_size
    head.table_offset = <uint32_t>len(plan.head_owner)
    memcpy(head + 1, signature.data, signature.size)
    plan.head, plan.patches = head, <const Patch*><const char*>plan.patches_owner

    if len(plans) >= PLAN_COUNT_LIMIT or plan_bytes >= PLAN_BYTES_LIMIT:
        plans.clear()  # those still in use come back one by one
        plan_bytes = 0
    plans[PyBytes_FromStringAndSize(signature.data, signature.size)] = plan
    plan_bytes += head.table_offset
    return plan
