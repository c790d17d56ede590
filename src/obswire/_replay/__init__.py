"""The replay buffer.

`buffer` is the public class. It checks its `options`, and keeps its steps in a compiled `Table`,
whose parts native.pxd shows. The other modules are what happens around that table:

- `schema` reads the leaves of a step, and `groups` decides which of them share frames.
- `layout` prices a step, and `budget` turns that price into room.
- `tables` makes a table, `intake` adapts it to steps that it refused, and `saving` pickles it.
- `draws` makes a `Draw` of single steps, n-step returns or sequences.

This package may import `_values` and the parts of `_memory` that need no Ray. It imports no Ray.
"""

# Stored pickles name `obswire._replay.ReplayBuffer`.
from obswire._replay.buffer import ReplayBuffer

__all__ = ["ReplayBuffer"]
