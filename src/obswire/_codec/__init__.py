"""The wire format: from a value to one Arrow buffer, and back to views of that buffer.

This package may import `_batch`, `_pickling`, `_ray` and `_values`. It knows nothing of shared
memory.
"""
