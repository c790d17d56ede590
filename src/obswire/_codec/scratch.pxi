# The packer's working memory, which is reused from one message to the next.

cdef int grow(Scratch* scratch, size_t needed) except -1:
    cdef size_t capacity = max(2 * needed, <size_t>256)
    cdef void* data = PyMem_Realloc(scratch.data, capacity)
    if data == NULL:
        raise MemoryError
    scratch.data, scratch.capacity = <char*>data, capacity
    return 0


cdef inline char* extend(Scratch* scratch, size_t size) except NULL:
    """Add `size` bytes at the end, and return where they are. The first call must add some."""
    if scratch.size + size > scratch.capacity:
        grow(scratch, scratch.size + size)
    scratch.size += size
    return scratch.data + scratch.size - size


cdef inline int put_u8(Scratch* scratch, uint8_t number) except -1:
    extend(scratch, 1)[0] = <char>number
    return 0


cdef inline int put_u32(Scratch* scratch, uint32_t number) except -1:
    memcpy(extend(scratch, 4), &number, 4)
    return 0


cdef int put_varint(Scratch* scratch, size_t number) except -1:
    while number >= 0x80:
        put_u8(scratch, number & 0x7F | 0x80)
        number >>= 7
    return put_u8(scratch, <uint8_t>number)


cdef inline int put_text(Scratch* scratch, const char* text, uint8_t size) except -1:
    cdef char* target = extend(scratch, 1 + <size_t>size)
    target[0] = <char>size
    memcpy(target + 1, text, size)
    return 0


cdef inline size_t scramble(uint64_t number) noexcept:
    """A hash whose low bits depend on all the bits of `number`."""
    return <size_t>((number ^ (number >> 32)) * 0x9E3779B97F4A7C15ULL >> 32)


cdef inline Sighting* find(Memo* memo, void* address) noexcept:
    """The slot that has `address`, or else the empty one where it belongs."""
    cdef size_t at = scramble(<size_t>address)
    cdef Sighting* slot = &memo.slots[at & (memo.capacity - 1)]
    while slot.address != NULL and slot.address != address:
        at += 1
        slot = &memo.slots[at & (memo.capacity - 1)]
    return slot


cdef inline int insert(Memo* memo, value) except -1:
    """Give the next number to `value`, which has none yet."""
    if 2 * memo.count >= memo.capacity:
        grow_memo(memo)
    find(memo, <void*>value)[0] = Sighting(<void*>value, <uint32_t>memo.count, False)
    Py_INCREF(value)
    memo.count += 1
    return 0


cdef inline void forget(Memo* memo) noexcept:
    cdef Sighting* slot = memo.slots
    while memo.count:
        if slot.address != NULL:
            Py_DecRef(<PyObject*>slot.address)
            slot.address = NULL
            memo.count -= 1
        slot += 1


cdef int grow_memo(Memo* memo) except -1:
    cdef Memo old = memo[0]
    cdef size_t at, capacity = max(4 * old.capacity, <size_t>16)
    cdef Sighting* slots = <Sighting*>PyMem_Malloc(capacity * sizeof(Sighting))
    if slots == NULL:
        raise MemoryError
    memset(slots, 0, capacity * sizeof(Sighting))
    memo.slots, memo.capacity = slots, capacity
    for at in range(old.capacity):
        if old.slots[at].address != NULL:
            find(memo, old.slots[at].address)[0] = old.slots[at]
    PyMem_Free(old.slots)
    return 0
