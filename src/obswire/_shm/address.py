"""What names a channel and its arenas from one process to another."""

from dataclasses import dataclass
from typing import Any

import ray

from obswire._shm.states import Compression, OnFull, Pattern


@dataclass(frozen=True)
class Settings:
    """What all the arenas of one channel have in common."""

    id: str
    pattern: Pattern
    # Bytes on each node. If the channel grows, this is how far a backlog takes it. It is 0 in a
    # request for the default, which the keeper works out.
    capacity: int
    grows: bool
    on_full: OnFull = OnFull.BLOCK
    maxsize: int = 0
    name: str | None = None
    compression: Compression = Compression.AUTO
    # The largest arena that the owner's store could hold, and so the largest on any node.
    ceiling: int = 0

    def has_replicas(self, *, writing: bool) -> bool:
        """Whether other nodes do this in an arena of their own, rather than by proxy."""
        return self.pattern in (
            (Pattern.CHANNEL, Pattern.SERVICE) if writing else (Pattern.LATEST,)
        )


@dataclass(frozen=True)
class Address:
    """Where a channel's owner is."""

    settings: Settings
    node: str
    keeper: Any  # the actor's handle


@dataclass(frozen=True)
class ArenaRef:
    """What a process needs to join one arena."""

    memory: ray.ObjectRef
    generation: int  # counts the arenas that the channel has had in this keeper
    keeper_process: tuple[int, int]
    keeper: Any  # the actor's handle
    name: str  # under which that keeper serves it
