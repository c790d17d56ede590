"""Move observations from Ray actors to learners through shared memory."""

from obswire._admission import safe_capacity, safe_store_size

__all__ = ["safe_capacity", "safe_store_size"]
