import pytest

import obswire as ow
from manual.blocks import run, with_block


@with_block("latest", "weights.receive")
def test_weights_reach_every_actor(block, cluster):
    assert run(block)["means"] == [10.0, 10.0]


@with_block("latest", "load_into")
def test_a_module_is_loaded(block, cluster):
    torch = pytest.importorskip("torch")
    model, policy = torch.nn.Linear(2, 2).bfloat16(), torch.nn.Linear(2, 2)
    with ow.Latest() as weights:
        names = run(block, weights=weights, model=model, policy=policy, update=40, version=0)
    assert names["version"] == 40 and policy.weight.equal(model.weight.float())
