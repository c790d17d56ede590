import pytest
from support import run_program

from manual.blocks import with_block


@pytest.mark.own_ray
@with_block("README", "Collector")
def test_the_collector(block, monkeypatch):
    pytest.importorskip("gymnasium")
    monkeypatch.setenv("RAY_ADDRESS", "local")
    assert run_program(block).splitlines()[-1].startswith("(128, 64, 4) 4")


@pytest.mark.own_ray
@with_block("README", "ow.Channel")
def test_the_channel(block, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "local")
    assert run_program(block).splitlines()[-1] == "(32, 210, 160, 3)"
