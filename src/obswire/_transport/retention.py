"""Telling a receiver that the views it keeps are costing it copies."""

import sys
import warnings

from obswire._errors import RetentionWarning
from obswire._transport import native
from obswire._units import format_size

_FEW = 8


def is_to_blame(arena: native.Arena) -> bool:
    """Whether many views are kept. A few receivers at work can also fill an arena for a moment."""
    return arena.held >= _FEW or arena.held_bytes >= arena.max_message_size


def warn(arena: native.Arena) -> None:
    """Warn at the line of the user's that is receiving."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("obswire."):
        frame, level = frame.f_back, level + 1
    warnings.warn(
        f"Views of received batches are holding {format_size(arena.held_bytes)} of this "
        f"channel's {format_size(arena.capacity)}, so batches now arrive as copies. That is safe, "
        "but slower. Keep `batch.copy()` rather than the views, or use a ReplayBuffer. "
        "`print(channel.stats())` shows who holds what.",
        RetentionWarning,
        stacklevel=level,
    )
