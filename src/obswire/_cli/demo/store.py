"""What happens to the object store during one run of `obswire demo`."""

import re
import time
from collections import Counter

from obswire import _ray

_INTERVAL = 0.1
_PATIENCE = 5.0


class StoreWatch:
    """Watches the store of a Ray that this process started, from now on."""

    def __init__(self) -> None:
        self.peak = 0
        self._due = 0.0
        self._before = _overflows()

    def sample(self) -> None:
        """Note the bytes in use, unless that was done a moment ago."""
        if time.monotonic() >= self._due:
            self.peak = max(self.peak, _bytes_in_use())
            self._due = time.monotonic() + _INTERVAL

    def overflows(self) -> list[str]:
        """Which of "spilled" and "fell back" the store has done."""
        return list(_overflows() - self._before)


def wait_until_empty() -> None:
    """Give what is left in the store a few seconds to go."""
    deadline = time.monotonic() + _PATIENCE
    while _bytes_in_use() and time.monotonic() < deadline:
        time.sleep(_INTERVAL)


def _bytes_in_use() -> int:
    return _ray.store_counters().get("bytes in use", 0)


def _overflows() -> Counter[str]:
    """Only the raylet's log tells of a spill or a fallback that is already over."""
    log = (_ray.session_dir() / "logs" / "raylet.out").read_text(errors="replace")
    signs = {"spilled": r"Spilled \d+ MiB", "fell back": "falling back to allocating"}
    return Counter({event: len(re.findall(sign, log)) for event, sign in signs.items()})
