"""Running the Python blocks of the manual as they are printed.

Most blocks are parts of a program. The test of such a block supplies the names that it leaves to
the reader, and checks what the text around it says.
"""

import re
from pathlib import Path

import numpy as np
import pytest
import ray

import obswire as ow
import obswire.queue

ROOT = Path(__file__).parents[2]
PAGES = {page: page.read_text("utf-8") for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]}
BLOCKS = [
    (page.stem, source)
    for page, text in PAGES.items()
    for source in re.findall(r"```python\n(.*?)```", text, re.S)
]
TESTED = set()


def with_block(page, words):
    """Give a test, as `block`, the one block of this page that has these words."""
    (found,) = [block for block in BLOCKS if block[0] == page and words in block[1]]
    TESTED.add(found)
    return pytest.mark.parametrize("block", [found[1]], ids=[page])


def run(block, **names):
    """Run a block as part of a script that has these names, and return all of its names."""
    names |= {"__name__": "__main__", "np": np, "ow": ow, "ray": ray}
    exec(block, names)
    return names


def fill(channel, values):
    for value in values:
        channel.send(value)
    channel.close()
