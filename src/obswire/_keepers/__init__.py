"""The keeper: the actor that owns the shared memory, grows it, and ends it."""
