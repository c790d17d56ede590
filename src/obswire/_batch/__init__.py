"""Batches of steps: stacking and concatenating them, `Sequences`, tensors and Arrow tables.

`Sender` is defined here because a stored `batch.sender` names this path in its pickle.
"""

from typing import NamedTuple


class Sender(NamedTuple):
    """The process that sent a message. `node_id` is None for a Ray Client driver."""

    node_id: str | None
    pid: int
