"""The keeper: the actor that owns the shared memory, grows it, and ends it.

This package may import `_relay`, `_transport`, `_memory`, `_codec`, `_ray` and `_values`.
"""
