from manual.blocks import run, with_block


@with_block("latest", "weights.receive")
def test_weights_reach_every_actor(block, cluster):
    assert run(block)["means"] == [10.0, 10.0]
