"""Replacing a file atomically and durably: write beside it, sync, rename, and sync the folder."""

import contextlib
import errno
import glob
import os
import secrets
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

if sys.platform != "win32":
    import fcntl


@contextlib.contextmanager
def replacing(path: Path, magic: bytes) -> Iterator[BinaryIO]:
    """A file that begins with `magic`, and takes the place of `path` once it is whole.

    A writer holds its file locked, so a later one can remove what a killed one has left, on
    whichever host either runs. `magic` is written last, and so marks a file that is whole: such a
    leftover is removed only once a newer file is in place.
    """
    path = Path(os.path.realpath(path))
    changed_folders = [path.parent, *(p.parent for p in path.parents if not p.exists())]
    path.parent.mkdir(parents=True, exist_ok=True)
    leftovers = list(path.parent.glob(f"{glob.escape(path.name)}.*-{'[0-9a-f]' * 8}.partial"))
    _remove_abandoned(leftovers, unless=magic)
    with _create_beside(path) as file:
        partial = Path(file.name)
        try:
            file.seek(len(magic))
            yield file
            file.seek(0)
            file.write(magic)
            file.flush()
            os.fsync(file.fileno())
        except BaseException:
            with contextlib.suppress(OSError):  # A full disk refuses what is still buffered.
                file.close()
            partial.unlink(missing_ok=True)
            raise
        if sys.platform == "win32":  # It renames no open file.
            file.close()
        try:
            partial.replace(path)
        except OSError as error:
            words = f"{error.strerror or error}. The finished file is kept, under the first name"
            raise OSError(error.errno, words, str(partial), None, str(path)) from error
    for folder in changed_folders:
        _sync_folder(folder)
    _remove_abandoned(leftovers, unless=None)


def _create_beside(path: Path) -> BinaryIO:
    while True:
        partial = path.with_name(f"{path.name}.{os.getpid()}-{secrets.token_hex(4)}.partial")
        file = partial.open("xb")
        if sys.platform != "win32":
            with contextlib.suppress(OSError):  # Where there are no locks, nobody removes it.
                fcntl.flock(file, fcntl.LOCK_EX)
        if partial.exists():  # Until it was locked, another writer could take it for a leftover.
            return file
        file.close()


def _remove_abandoned(leftovers: list[Path], unless: bytes | None) -> None:
    """Remove those that have no living writer, `unless` they begin with those bytes."""
    for leftover in leftovers:
        with contextlib.suppress(OSError), leftover.open("r+b") as file:
            if unless is None or file.read(len(unless)) != unless:
                if sys.platform == "win32":  # It removes no open file, which serves as the lock.
                    file.close()
                else:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                leftover.unlink()


def _sync_folder(folder: Path) -> None:
    if sys.platform == "win32":  # It has no such call.
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Nor have some file systems.
            raise
    finally:
        os.close(descriptor)
