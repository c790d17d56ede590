import pytest
from support import run_program

from manual.blocks import with_block


@pytest.mark.own_ray
@with_block("windows-and-sizing", "safe_store_size")
def test_starting_ray_with_safe_sizes(block, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "local")
    run_program(f"{block}assert channel.capacity > 2**20")
