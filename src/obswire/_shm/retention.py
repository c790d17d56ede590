"""Telling a receiver that the views it keeps are costing it copies."""

from obswire._errors import RetentionWarning
from obswire._shm import native
from obswire._units import format_size
from obswire._warnings import warn_caller

_FEW = 8


def is_to_blame(arena: native.Arena) -> bool:
    """Whether many views are kept. A few receivers at work can also fill an arena for a moment."""
    return arena.held >= _FEW or arena.held_bytes >= arena.max_message_size


def warn(arena: native.Arena) -> None:
    """Warn at the line of the user's that is receiving."""
    warn_caller(
        f"Views of received batches are holding {format_size(arena.held_bytes)} of this "
        f"channel's {format_size(arena.capacity)}, so batches now arrive as copies. That is safe, "
        "but slower. Keep `batch.copy()` rather than the views, or use a ReplayBuffer. "
        "`print(channel.stats())` shows who holds what.",
        RetentionWarning,
    )
