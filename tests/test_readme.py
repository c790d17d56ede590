"""The README's example runs, and the manual's links lead somewhere."""

import re
from pathlib import Path

import pytest
from support import run_program

ROOT = Path(__file__).parent.parent


@pytest.mark.own_ray
def test_the_example_runs(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "local")
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)[1]
    assert run_program(example).splitlines()[-1] == "(32, 210, 160, 3)"


def test_links_lead_to_files():
    links = [
        page.parent / target
        for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8"))
    ]
    assert links and [link for link in links if not link.exists()] == []
