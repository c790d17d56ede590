"""The replay buffer.

`buffer` is the public class. It checks its `options`, and keeps its steps in a compiled `Table`,
whose parts native.pxd shows. The other modules are what happens around that table:

- What a step is: `structure` has its nesting, `fields` its leaves, `ids` those that numpy lacks,
  and `settings` what the options say about each part.
- How it is stored: `groups` decides which leaves share frames, `layout` finds a step's cost,
  `budget` turns that into room, and `tables` makes the table.
- Steps that the table refuses: `survey` explains why, or finds a layout for them. `migration` gives
  the table that layout, and `adding` stores them.
- Reading: `draws` makes a `Draw`, `windows` reads an `NStep`, and `values` nests the columns.
- Copies: `saving` has the stored formats, `streams` pickles their bytes, and `processes` forks.
- For a replay in other processes: `schema` checks steps without a buffer, and `shards` draws from
  several buffers as from one.

This package may import `_values` and the parts of `_memory` that need no Ray. It imports no Ray.
"""

# Stored pickles name `obswire._replay.ReplayBuffer`.
from obswire._replay.buffer import ReplayBuffer

__all__ = ["ReplayBuffer"]
