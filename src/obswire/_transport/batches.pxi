# Iterating over a channel.

@cython.final
cdef class Batches:
    """A channel's iterator. `receive()` is for what takes more than `arena()` can do at once."""

    def __init__(self, receive, arena):
        self.receive, self.find_arena, self.arena = receive, arena, arena()

    def __iter__(self):
        return self

    def __next__(self):
        cdef BatchBase batch = self.move_on()
        cdef Arena arena = self.arena
        if batch is None:
            batch = arena.lend(FIRST_WAIT, False)
        if batch is None:
            try:
                batch = self.receive()
            except Closed:
                raise StopIteration from None
            self.arena = self.find_arena()
        self.last = batch
        return batch

    cdef BatchBase move_on(self):
        """End the last batch, and return the next if both are small and it is already queued.

        Making and freeing objects is most of what a small message costs. So the new batch is made
        of earlier ones' objects, wherever their reference counts show that nobody has kept them.
        """
        cdef BatchBase last = self.last
        if last is None or last.memory is None:
            return None
        cdef Arena arena = self.arena
        if arena.is_usable():
            ow_will_lock(&arena.region)
        cdef Buffer memory = last.memory
        cdef bint was_read = last.was_read()
        value = last.unpacked
        last.end()
        if memory.size > SMALL or not arena.is_usable() or not ow_queued(&arena.region):
            return None

        cdef Lease lease = Lease.__new__(Lease) if self.spare_lease is None else self.spare_lease
        spare, self.spare_batch, self.spare_lease = self.spare_batch, last, None
        cdef BatchBase batch = renewed_batch(<PyObject*>spare, lease)
        if not arena.take(lease, 0):
            batch.end()
            return None
        if was_read:
            self.read_ahead(batch, <PyObject*>value, memory)
        value = None
        if reference_count(<PyObject*>memory) == 1 and type(memory) is Lease:
            (<Lease>memory).leave()
            memory.tell_batch()
            self.spare_lease = <Lease>memory
        return batch

    cdef void read_ahead(self, BatchBase batch, PyObject* old_value, Buffer old_memory) noexcept:
        """Raising would lose the message. If memory runs out, the batch is just left unread."""
        cdef Template template = self.template
        if template is not None and template.matches(batch.memory):
            batch.unpacked, self.misses = template.read(batch.memory, old_value, old_memory), 0
        elif needs_new_template(&self.misses):
            self.template = template_like(batch.memory)
