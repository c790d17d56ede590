import pytest
from support import run_program

from manual.blocks import with_block


@pytest.mark.own_ray
@with_block("README", "import")
def test_the_first_example(block, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "local")
    assert run_program(block).splitlines()[-1] == "(32, 210, 160, 3)"
