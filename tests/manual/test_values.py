import typing

from manual.blocks import run, with_block


@with_block("values", "class Transition")
def test_a_class_of_ones_own(block, channel):
    assert run(block, channel=channel, typing=typing)["batch"]["reward"] == 1.0
