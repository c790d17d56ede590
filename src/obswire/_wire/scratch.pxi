# The packer's working memory, which is reused from one message to the next.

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


# ---- The memo: the objects met so far, as in pickle ----

cdef enum:
    SEARCHED_IN_ORDER = 16  # With more than these, the memo gets a hash table.


cdef inline Sighting* sighting_at(Memo* memo, size_t number) noexcept:
    return <Sighting*>memo.sightings.data + number


cdef inline Py_ssize_t number_in(Memo* memo, void* address) noexcept:
    """The number of the object at `address`, or -1 if it is new."""
    cdef size_t number
    if memo.slots != NULL:
        return <Py_ssize_t>slot_for(memo, address)[0] - 1
    for number in range(memo.count):
        if sighting_at(memo, number).address == address:
            return number
    return -1


cdef inline uint32_t* slot_for(Memo* memo, void* address) noexcept:
    """The slot that has `address`, or else the empty one where it belongs. It probes linearly."""
    cdef size_t at = <size_t>(<size_t>address * 0x9E3779B97F4A7C15ULL >> 32)
    cdef uint32_t* slot = &memo.slots[at & (memo.capacity - 1)]
    while slot[0] and sighting_at(memo, slot[0] - 1).address != address:
        at += 1
        slot = &memo.slots[at & (memo.capacity - 1)]
    return slot


cdef inline int insert(Memo* memo, value) except -1:
    """Give the next number to `value`, which has none yet."""
    if memo.count >= SEARCHED_IN_ORDER and 2 * memo.count >= memo.capacity:
        rehash(memo)
    (<Sighting*>extend(&memo.sightings, sizeof(Sighting)))[0] = Sighting(<void*>value, False)
    Py_INCREF(value)
    memo.count += 1
    if memo.slots != NULL:
        slot_for(memo, <void*>value)[0] = <uint32_t>memo.count
    return 0


cdef int rehash(Memo* memo) except -1:
    cdef size_t number, capacity = max(4 * memo.capacity, <size_t>16 * SEARCHED_IN_ORDER)
    cdef void* slots = PyMem_Realloc(memo.slots, capacity * sizeof(uint32_t))
    if slots == NULL:
        raise MemoryError
    memo.slots, memo.capacity = <uint32_t*>memset(slots, 0, capacity * sizeof(uint32_t)), capacity
    for number in range(memo.count):
        slot_for(memo, sighting_at(memo, number).address)[0] = <uint32_t>number + 1
    return 0


cdef inline void forget(Memo* memo) noexcept:
    if memo.slots != NULL:
        PyMem_Free(memo.slots)
        memo.slots, memo.capacity = NULL, 0
    while memo.count:
        memo.count -= 1
        Py_XDECREF(<PyObject*>sighting_at(memo, memo.count).address)
    memo.sightings.size = 0
