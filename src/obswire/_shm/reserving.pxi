# The common case of `Channel.reserve`: a block that its sender fills in place.
# The subclasses in _api/slot.py and _api/reservation.py do the rest.

cdef object slot_class


def set_slot_class(cls):
    """Name the subclass of SlotBase that is handed to users. Its module imports this one."""
    global slot_class
    slot_class = cls


cdef class SlotBase:
    def __getitem__(self, key):
        if is_exactly(self._arrays, PyDict_Type):
            part = (<dict>self._arrays)[key]
            if is_exactly(part, PyArray_Type):
                return part
        return self._item(key)

    def _end(self):
        """Drop the views."""
        self.end()

    cdef void end(self) noexcept:
        self._arrays, self._shown, self._is_open = None, None, False


cdef class ReservationBase:
    def __init__(self, channel, like, timeout):
        self._channel, self.like, self._timeout = channel, like, timeout

    def __enter__(self):
        if self._slot is not None:
            raise RuntimeError("This slot has been opened once already. Call `reserve` again.")
        cdef uint64_t patience = patience_for(self._timeout)
        cdef Draft model = measured(self.like, False)
        self._memory = self._block = block_like(model, <Arena?>self._channel._outbox, patience)
        if self._block is None:
            self._block, self._memory = self._wait_for_room(model)
        else:
            recycle(model)
        cdef SlotBase slot = <SlotBase>allocate(slot_class, ())
        slot._arrays, slot._is_open = decode_slot(self._memory), True
        self._slot = slot
        return slot

    def __exit__(self, kind, error, traceback):
        try:
            if kind is None and not self.send_at_once():
                self._send()
        finally:
            self._slot.end()
            block, self._block, self._memory = self._block, None, None
            if block is not None:
                self._give_up(block)

    cdef bint send_at_once(self) except -1:
        """Queue the block, unless that takes a check, a copy or a long wait."""
        cdef Lease block = self._block
        if self._slot._shown is not None or block is not self._memory:
            return False
        self._slot.end()
        if block.exports or not block.arena.commit(&block.claim):
            return False
        block.leave()
        self._block = None
        return True


cdef Lease block_like(Draft model, Arena arena, uint64_t patience):
    """A block that holds all of `model` but its arrays, or None if that takes anything more."""
    cdef Lease block = Lease.__new__(Lease)
    block.join(arena)
    block.claim.size, block.writable = model.size, True
    if model.pickled or not arena.acquire(&block.claim, patience) or not block.claim.lendable:
        return None
    block.open()
    block.begin_write(model.size)
    try:
        model.write_to(block.data, block.backlog, False)
    finally:
        block.end_write()
    return block
