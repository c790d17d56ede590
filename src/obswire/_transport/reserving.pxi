# The common case of `Channel.reserve`: a block that its sender fills in place.

def reserve(Arena arena not None, like, timeout):
    """A block that holds all of `like` but its arrays; or, if that takes anything more, a Draft."""
    cdef uint64_t patience = patience_for(timeout)
    cdef Draft model = measured(like, False)
    cdef Lease block = Lease.__new__(Lease)
    block.join(arena)
    block.claim.size, block.writable = model.size, True
    if model.pickled or not arena.acquire(&block.claim, patience) or not block.claim.lendable:
        return model
    block.open()
    block.begin_write(model.size)
    try:
        model.write_to(block.data, block.backlog, False)
    finally:
        block.end_write()
    recycle(model)
    return block


def send_reserved(Lease block not None):
    """Queue a block of which no view is left. False if that takes anything more."""
    if block.exports or block.data == NULL or not block.arena.commit(&block.claim):
        return False
    block.leave()
    return True
