"""Which arenas a node has, and who holds them, across all jobs.

Each fact is a small file that is written once and names the process it is true of. So reading
needs no lock, and a process that dies leaves nothing that still counts.
"""

import contextlib
import dataclasses
import enum
import json
import os
import time
import uuid
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import filelock

from obswire._memory.facts import ArenaEntry
from obswire._memory.native import is_alive, this_process

_WANTED_FOR = 1.0  # seconds that a request for room stands, unless it is repeated


class Role(enum.StrEnum):
    KEEPER = "keeper"
    VIEW = "view"
    KEPT = "kept"  # its keeper would give it back, but for views that are kept
    IN_FLIGHT = "in_flight"


@dataclass(frozen=True)
class Entry:
    """That a process keeps or maps an arena, or has in-flight bytes for one."""

    role: Role
    name: str
    nbytes: int
    offset: int | None = None
    pid: int = dataclasses.field(default_factory=os.getpid)
    started: int = dataclasses.field(default_factory=lambda: this_process()[1])


class Ledger:
    """The entries in one folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep all other threads and processes from admitting. A holder's death unlocks it."""
        self._folder.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(self._folder / "lock"):
            yield

    def add(self, entry: Entry) -> Path:
        """Record `entry` until its process dies or the returned file is removed."""
        self._folder.mkdir(parents=True, exist_ok=True)
        draft = self._folder / uuid.uuid4().hex
        draft.write_text(json.dumps(dataclasses.asdict(entry)))
        return draft.rename(draft.with_suffix(".json"))

    def arenas(self) -> tuple[ArenaEntry, ...]:
        """The arenas that some live process holds."""
        holders = defaultdict(list)
        in_flight: dict[tuple[str, int], int] = defaultdict(int)
        for entry in self._entries():
            if entry.role == Role.IN_FLIGHT:
                in_flight[entry.name, entry.pid] = max(
                    in_flight[entry.name, entry.pid], entry.nbytes
                )
            else:
                holders[entry.name, entry.offset, entry.nbytes].append(entry)
        arenas = []
        for (name, offset, capacity), entries in holders.items():
            keeper = next((entry.pid for entry in entries if entry.role == Role.KEEPER), None)
            arenas.append(
                ArenaEntry(
                    name=name,
                    capacity=capacity,
                    # A channel that has moved has several arenas, and one budget.
                    in_flight=0 if keeper is None else in_flight.pop((name, keeper), 0),
                    offset=offset,
                    keeper=keeper,
                    holders=tuple(sorted({entry.pid for entry in entries})),
                    is_kept=any(entry.role == Role.KEPT for entry in entries),
                )
            )
        return tuple(sorted(arenas, key=lambda arena: arena.name))

    def ask_for_room(self) -> None:
        """Ask the idle channels of all jobs to shrink."""
        (self._folder / "wanted").touch()

    def is_room_wanted(self) -> bool:
        with contextlib.suppress(OSError):
            return abs(time.time() - (self._folder / "wanted").stat().st_mtime) < _WANTED_FOR
        return False

    def note_fallback(self, capacity: int, pinned: int) -> None:
        """Remember that `capacity` went to fallback memory while `pinned` bytes were pinned."""
        (self._folder / f"{capacity}-{pinned}.fallback").touch()

    def has_fallbacks(self) -> bool:
        """Whether any such note stands."""
        return any(self._folder.glob("*.fallback"))

    def fell_back(self, pinned: int) -> int | None:
        """The least capacity noted. A note lapses for good once less is pinned than was then."""
        capacities = []
        for note in self._folder.glob("*.fallback"):
            capacity, pinned_then = map(int, note.stem.split("-"))
            if pinned_then <= pinned:
                capacities.append(capacity)
            else:
                remove(note)
        return min(capacities, default=None)

    def _entries(self) -> Iterator[Entry]:
        for file in self._folder.glob("*.json"):
            try:
                text = file.read_text()
                entry = Entry(**json.loads(text)) if text else None
            except (OSError, ValueError, TypeError):  # removed just now, or not ours
                continue
            if entry and is_alive(entry.pid, entry.started):
                yield entry
            else:
                remove(file)


def remove(file: Path) -> None:
    """Strike out an entry, if this process is allowed to."""
    try:
        file.unlink(missing_ok=True)
    except OSError:
        # Windows will not delete a file that is being read, but lets it be emptied.
        with contextlib.suppress(OSError):
            os.truncate(file, 0)
