"""A process's way to a channel: joining its arena, calling its keeper, or working by proxy."""
