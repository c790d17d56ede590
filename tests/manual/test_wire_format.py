import pyarrow

from manual.blocks import run, with_block


@with_block("wire-format", "open_stream")
def test_arrow_reads_a_message(block, channel):
    channel.send({"reward": 0.5})
    names = run(block, batch=channel.receive(), pyarrow=pyarrow)
    assert names["table"].to_pydict() == {"reward": [0.5]}
