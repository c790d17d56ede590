"""A saved file is durable, follows a link, harms no other save, and is never thrown away."""

import os
import stat
import sys
from pathlib import Path

import pytest
from support import run_program

from obswire._shared_replay.replacing import replacing

not_on_windows = pytest.mark.skipif(sys.platform == "win32", reason="it needs POSIX")


def save(path, data):
    with replacing(path, b"magic ") as file:
        file.write(data)


@not_on_windows
def test_the_file_is_synced_and_then_each_folder_that_changed(tmp_path, monkeypatch):
    def fsync(descriptor):
        status = os.fstat(descriptor)
        synced.append((status.st_ino, stat.S_ISDIR(status.st_mode), path.exists()))

    path, synced = tmp_path / "a" / "b" / "file", []
    monkeypatch.setattr(os, "fsync", fsync)
    save(path, b"one")
    folders = [(folder.stat().st_ino, True, True) for folder in path.parents[:3]]
    assert synced == [(path.stat().st_ino, False, False), *folders]


@not_on_windows
def test_a_link_stays_and_its_target_is_replaced(tmp_path):
    (link := tmp_path / "link").symlink_to(target := tmp_path / "disk" / "file")
    for data in (b"one", b"two"):
        save(link, data)
        assert link.is_symlink() and target.read_bytes() == b"magic " + data


def test_leftovers_are_judged_by_their_lock_and_not_their_pid(tmp_path, monkeypatch):
    path = tmp_path / "file[0]"
    run_program(f"""
        import os, pathlib
        from obswire._shared_replay.replacing import replacing

        os.getpid = lambda: {os.getpid()}  # A process that lives, as another host's may seem to.
        with replacing(pathlib.Path({str(path)!r}), b"magic "):
            os._exit(0)
    """)
    (killed,) = tmp_path.iterdir()
    monkeypatch.setattr(os, "getpid", lambda: 2**30)  # And one that seems dead.
    with replacing(path, b"magic ") as slow:
        assert not killed.exists()
        slow.write(b"slow")
        save(path, b"quick")
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"magic slow"


def test_a_finished_file_is_kept_until_a_newer_one_is_in_place(tmp_path):
    (path := tmp_path / "file").mkdir()
    with pytest.raises(OSError, match=r"finished file is kept.*\.partial") as raised:
        save(path, b"one")
    path.rmdir()
    with pytest.raises(ZeroDivisionError), replacing(path, b"magic "):
        divmod(1, 0)
    kept = Path(raised.value.filename)
    assert list(tmp_path.iterdir()) == [kept] and kept.read_bytes() == b"magic one"
    save(path, b"two")
    assert list(tmp_path.iterdir()) == [path]
