# Iterating over a channel.

@cython.final
cdef class Batches:
    """A channel's iterator. `receive()` is for what takes more than `arena()` can do at once."""

    def __init__(self, receive, arena):
        self.receive, self.find_arena, self.arena = receive, arena, arena()

    def __iter__(self):
        return self

    def __next__(self):
        cdef BatchBase batch = self.last
        cdef Arena arena = self.arena
        if batch is not None:
            batch.end()
        batch = arena.lend(FIRST_WAIT, False)
        if batch is None:
            try:
                batch = self.receive()
            except Closed:
                raise StopIteration from None
            self.arena = self.find_arena()
        self.last = batch
        return batch
