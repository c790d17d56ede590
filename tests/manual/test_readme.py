import pytest
from support import run_program

from manual.blocks import with_block


@pytest.mark.own_ray
@with_block("README", "Collector")
def test_the_collector_and_the_lean_ray_that_it_starts(block):
    pytest.importorskip("gymnasium")
    look = "import psutil; print([child.cmdline() for child in psutil.Process().children()])"
    *_, printed, commands = run_program(block + look).splitlines()
    assert printed.startswith("(128, 64, 4) 4")
    assert "gcs_server" in commands and "dashboard.py" not in commands


@pytest.mark.own_ray
@with_block("README", "ow.Channel")
def test_the_channel(block, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "local")
    assert run_program(block).splitlines()[-1] == "(32, 210, 160, 3)"
