"""Byte counts as people write them."""

import numbers
import re
from fractions import Fraction

_SIZE = re.compile(
    r"\s*(?P<number>(?:\d+(?:_\d+)*(?:\.\d*)?|\.\d+)(?:e\d{1,2})?)"
    r"\s*(?:(?P<prefix>[kmgt])(?P<binary>i)?)?(?:b|bytes?)?\s*",
    re.IGNORECASE,
)
_HOW = 'give a number of bytes, or a string such as "256MiB" or "2 GB"'


def parse_size(size: float | str, name: str = "size") -> int:
    """The positive number of bytes in `size`. `name` is the argument that errors blame.

    "KB", "MB", "GB" and "TB" are powers of 1000; "KiB" and its like are powers of 1024.
    """
    if isinstance(size, str):
        match = _SIZE.fullmatch(size)
        if match is None:
            raise ValueError(f"{name}={size!r} is not a size: {_HOW}")
        power = "kmgt".index(match["prefix"].lower()) + 1 if match["prefix"] else 0
        amount: float = int(
            Fraction(match["number"]) * (1024 if match["binary"] else 1000) ** power
        )
    elif isinstance(size, numbers.Real) and not isinstance(size, bool):
        amount = size
    else:
        raise TypeError(f"{name} cannot be of type {type(size).__name__}: {_HOW}")
    if not 1 <= amount < float("inf"):
        raise ValueError(f"{name}={size!r} must be finite and at least one byte: {_HOW}")
    return int(amount)


def format_size(nbytes: int) -> str:
    """A short form for people, such as "12.5 MiB"."""
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if abs(nbytes) >= 1024**power:
            return f"{nbytes / 1024**power:.1f} {unit}"
    return f"{nbytes} B"


def exact_size(nbytes: int) -> str:
    """The form for errors, such as "13,107,200 bytes (12.5 MiB)"."""
    return f"{nbytes:,} bytes" + (f" ({format_size(nbytes)})" if abs(nbytes) >= 1024 else "")
