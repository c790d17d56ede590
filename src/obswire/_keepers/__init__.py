"""The actors that own the shared memory, and the relay of messages between nodes.

This package may import `_transport`, `_memory`, `_codec`, `_ray` and `_values`.
"""
