"""The record of a node's arenas."""

import os
import subprocess
import sys

import pytest
from support import eventually

from obswire._memory.facts import ArenaEntry
from obswire._memory.ledger import Entry, Ledger, remove
from obswire._memory.native import this_process


@pytest.fixture
def ledger(tmp_path):
    return Ledger(tmp_path)


def test_an_arena_counts_once_and_until_its_last_holder_lets_go(ledger):
    me = os.getpid()
    keeper = ledger.add(Entry("keeper", "a", 100, offset=64))
    view = ledger.add(Entry("view", "a", 100, offset=64))
    ledger.add(Entry("in_flight", "a", 10))
    ledger.add(Entry("in_flight", "a", 30))
    assert ledger.arenas() == (ArenaEntry("a", 100, 30, 64, keeper=me, holders=(me,)),)
    remove(keeper)
    assert ledger.arenas() == (ArenaEntry("a", 100, 0, 64, keeper=None, holders=(me,)),)
    remove(view)
    assert ledger.arenas() == ()


def test_a_killed_process_holds_nothing_even_as_a_zombie(ledger, tmp_path):
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as child:
        ledger.add(Entry("keeper", "a", 100, pid=child.pid, started=0))
        assert ledger.arenas()[0].keeper == child.pid
        child.kill()
        eventually(lambda: not ledger.arenas())
    assert not list(tmp_path.iterdir())


def test_a_later_process_with_the_same_pid_holds_nothing(ledger):
    ledger.add(Entry("keeper", "a", 100, started=this_process()[1] - 1))
    assert ledger.arenas() == ()


@pytest.mark.parametrize("text", ["", "{", "[1]", '{"role": "keeper"}'])
def test_a_damaged_entry_is_passed_over(ledger, tmp_path, text):
    (tmp_path / "damaged.json").write_text(text)
    ledger.add(Entry("keeper", "a", 100))
    assert [arena.name for arena in ledger.arenas()] == ["a"]


def test_a_fallback_is_remembered_until_less_is_pinned(ledger):
    ledger.note_fallback(40, pinned=10)
    ledger.note_fallback(30, pinned=20)
    assert [ledger.fell_back(pinned) for pinned in (20, 25, 10, 9, 20)] == [30, 30, 40, None, None]
