"""Who sent a message. A stored `batch.sender` names this path in its pickle, so it must stay."""

from typing import NamedTuple


class Sender(NamedTuple):
    """The process that sent a message. `node_id` is None for a Ray Client driver."""

    node_id: str | None
    pid: int
