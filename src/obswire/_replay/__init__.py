"""The replay buffer.

This package may import `_values` and the parts of `_memory` that need no Ray. It imports no Ray.
"""

# Stored pickles name `obswire._replay.ReplayBuffer`.
from obswire._replay.buffer import ReplayBuffer

__all__ = ["ReplayBuffer"]
