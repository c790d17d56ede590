# Reading a message's parts. No offset or length in it is believed until it has been checked.

cdef struct Cursor:
    const char* at
    const char* end

# Its objects are borrowed from the callers of `unpack`, and from `unpack` itself.
cdef struct Reader:
    const Preamble* head
    Cursor table, leaves, pool
    PyObject* base  # It keeps the message's memory alive.
    PyObject* repeatable  # The list that REPEAT indexes, or NULL if there is none.
    PyObject* pooled  # The list of the texts that were read from the pool, or NULL.
    PyObject* unpickled  # The list of the unpickled parts still to be placed, last first, or NULL.
    PyObject* root  # The spec of the whole value.
    PyObject** early  # Those of its children that were read before it, or NULL: see `BatchBase`.
    uint64_t detach_below  # Smaller arrays are copied, so that keeping them keeps nothing else.
    bint writable
    bint is_shared  # Others read this memory too, so tensors, which are writable, are copies.
    bint as_slot  # Numbers too become arrays, to be written through.

cdef uint64_t DETACH_ALL = 0xFFFFFFFFFFFFFFFFULL


cdef object damaged(str why):
    return header.damaged(why)


cdef object overrun():
    return damaged("a length reaches past the end of its part")


cdef inline const char* advance(Cursor* cursor, uint64_t size) except NULL:
    if size > <uint64_t>(cursor.end - cursor.at):
        raise overrun()
    cursor.at += size
    return cursor.at - size


cdef int64_t read_varint(Cursor* cursor) except -1:
    cdef int64_t number = 0, byte
    cdef int shift
    for shift in range(0, 35, 7):
        byte = <uint8_t>advance(cursor, 1)[0]
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            return number
    raise overrun()


cdef inline int64_t rows_at(const char* entry) except -1:
    cdef const int64_t* offsets = <const int64_t*>entry
    cdef int64_t rows = offsets[1]
    if offsets[0] != 0 or rows < 0:
        raise damaged("a leaf's offsets make no sense")
    return rows


cdef inline int64_t read_rows(Reader* reader) except -1:
    return rows_at(advance(&reader.table, 16))


cdef inline const char* read_leaf(Cursor* leaves, uint64_t size) except NULL:
    return advance(leaves, padded(size, ALIGNMENT))  # Sizes are under 2**63, so this cannot wrap.


cdef inline uint64_t checked_size(Reader* reader, uint64_t rows, uint64_t row_size) except? 1:
    """rows * row_size, refused before it could overflow."""
    if (rows | row_size) >> 31 and row_size:
        if rows > <uint64_t>(reader.leaves.end - reader.leaves.at) // row_size:
            raise overrun()
    return rows * row_size


cdef int split_last_leaf(Reader* reader, uint64_t item_size, Cursor* leaf) except -1:
    """Take the last of the leaves that are left. The pool and the pickle are read in this way."""
    if reader.table.end - reader.table.at < 16:
        raise overrun()
    reader.table.end -= 16
    cdef uint64_t size = checked_size(reader, rows_at(reader.table.end), item_size)
    if padded(size, ALIGNMENT) > <uint64_t>(reader.leaves.end - reader.leaves.at):
        raise overrun()
    reader.leaves.end -= padded(size, ALIGNMENT)
    leaf[0] = Cursor(reader.leaves.end, reader.leaves.end + size)
    return 0


cdef inline bint is_sound(const Preamble* head, uint64_t size) noexcept:
    """Whether the parts that the preamble points to are aligned, and lie within the message."""
    return (size % ALIGNMENT == END_OF_STREAM
            and head.table_offset % ALIGNMENT == 0 and head.table_size % 8 == 0
            and head.table_offset >= sizeof(Preamble) + head.signature_size + FINGERPRINT_SIZE
            and head.table_offset + padded(head.table_size, ALIGNMENT) <= size - END_OF_STREAM)


cdef inline const Preamble* checked_preamble(const char* message, uint64_t size) except NULL:
    cdef const Preamble* head = <const Preamble*>message
    if message == NULL or size < sizeof(Preamble) + END_OF_STREAM or head.magic != MAGIC:
        raise ValueError("These bytes are not an obswire message. Pass a whole `batch.buffer`.")
    if not 1 <= head.version <= WIRE_VERSION:
        raise ValueError(f"This message is in wire format {head.version}, and this obswire reads "
                         f"formats 1 to {<int>WIRE_VERSION}. Upgrade obswire.")
    if not is_sound(head, size):
        raise damaged("its parts do not lie within it")
    return head
