import importlib
import re
from pathlib import Path

from manual.blocks import BLOCKS, PAGES, TESTED


def test_each_block_has_a_test():
    for file in Path(__file__).parent.glob("test_*.py"):
        importlib.import_module(f"manual.{file.stem}")
    assert [block for block in BLOCKS if block not in TESTED] == []


def test_links_lead_to_files_and_headings():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", PAGES[page], re.M)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    links = [
        ((page.parent / path).resolve() if path else page, anchor)
        for page, text in PAGES.items()
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text)
    ]
    assert links and [path for path, _ in links if not path.exists()] == []
    assert [
        (path, anchor) for path, anchor in links if anchor and anchor not in anchors(path)
    ] == []
