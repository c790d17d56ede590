"""How much memory is safe to take: the measured facts, the policy, and the node's ledger.

This package may import `_ray`. Its `facts`, `machine` and `sizing` modules import no Ray.
"""
