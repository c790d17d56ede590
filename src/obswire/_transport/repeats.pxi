# Sending a small message that is like the last ones. Each arena has a template of them.

cdef inline Template filled_template(Arena arena, value, ow_claim* claim):
    """The template with `value` in it, and a claim for its size; or None if it does not fit.

    The caller puts it back when it has been copied, so that no other thread fills it meanwhile.
    """
    cdef Template template = arena.template
    if arena.is_usable():
        ow_will_lock(&arena.region)
    if template is None or not template.fill(value):
        return None
    arena.template, arena.misses = None, 0
    memset(claim, 0, sizeof(ow_claim))
    claim.size = template.message.size
    return template


cdef inline Draft measured_after_miss(Arena arena, value):
    """The draft of a value that did not fit the template, and which may become the next."""
    cdef Draft draft = measured(value, True)
    if needs_new_template(&arena.misses):
        arena.template = template_for(draft)
    return draft


cdef inline void copy_small(char* block, const char* message, size_t size) noexcept:
    """Write only the parts of the head that differ from what the block held before.

    A cache line that is not written stays with the receiver, which then need not fetch it.
    """
    cdef size_t first = sizeof(Preamble)  # which names the sender, and so differs more often
    cdef size_t head = max(first, min(size, (<const Preamble*>message).table_offset))
    if memcmp(block, message, first):
        memcpy(block, message, first)
    if memcmp(block + first, message + first, head - first):
        memcpy(block + first, message + first, head - first)
    memcpy(block + head, message + head, size - head)
