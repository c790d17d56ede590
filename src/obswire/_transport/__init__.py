"""How one process sends and receives: in shared memory if it can, and otherwise by proxy.

This package may import `_memory`, `_codec`, `_ray` and `_values`. It calls keepers, but knows
them only by the protocols that it declares.
"""
