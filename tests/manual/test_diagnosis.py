from dataclasses import fields

import obswire as ow
from manual.blocks import PAGES, ROOT, run, with_block


@with_block("diagnosis", "a slow environment")
def test_a_slow_environment_is_found(block, cluster, capsys):
    assert run(block)["stats"].bottleneck == "senders"
    assert "The senders are slow, since receivers wait" in capsys.readouterr().out


def test_each_field_is_in_the_table():
    page = PAGES[ROOT / "docs" / "diagnosis.md"]
    names = [field.name for field in fields(ow.Stats) + fields(ow.ProcessStats)]
    assert [name for name in names if f"`{name}`" not in page] == []
