"""The IMPALA example: its arithmetic, and a short run of each form."""

import argparse
import re
import runpy

import numpy as np
import pytest
from test_examples import EXAMPLES, run_example


@pytest.fixture(scope="module")
def impala():
    pytest.importorskip("torch")
    pytest.importorskip("gymnasium")
    return argparse.Namespace(**runpy.run_path(str(EXAMPLES / "impala.py")))


def test_vtrace_cuts_traces_at_low_ratios_and_at_episode_ends(impala):
    columns = ([2, 0.5, 1], [1, 1, 1], [0.5, 0.5, 0], [1, 2, 4, 8])
    targets, advantages = impala.vtrace(*(impala.torch.tensor(c).float() for c in columns))
    assert targets.tolist() == [1.875, 1.75, 1]
    assert advantages.tolist() == [0.875, -0.25, -3]


def test_the_learner_recomputes_the_actors_recurrent_states_across_episode_ends(impala):
    options = argparse.Namespace(atari=None, lstm=True, seed=0, unroll=100)
    learner = impala.Learner(options)
    player, rollouts = impala.Player(options, 0, learner.network.state_size), []
    while len(rollouts) < 2:
        reply = learner.policy(impala.ow.stack([player.request]))
        rollouts += filter(None, [player.step([column[0] for column in reply])])
    batch = impala.ow.stack(rollouts, axis=1)
    assert batch["first"][1:].any() and batch["state"][0, 1].any()
    inputs = (batch["obs"], batch["first"], batch["state"][0])
    log_probs = learner.network.cpu()(*map(impala.torch.as_tensor, inputs))[0].detach().numpy()
    taken = np.take_along_axis(log_probs[:-1], batch["action"][..., None], 2)[..., 0]
    np.testing.assert_allclose(taken, batch["log_prob"], atol=1e-5)


@pytest.mark.slow
@pytest.mark.own_ray
@pytest.mark.parametrize(
    "options",
    [
        "--lstm",
        pytest.param("--transport ray-central", marks=pytest.mark.exhaustive),
        pytest.param("--transport ray-local", marks=pytest.mark.exhaustive),
    ],
)
def test_a_short_run(options):
    printed = run_example(
        "impala.py", "--actors", 2, "--steps", 1024, *options.split(), needs=["torch"]
    )
    assert re.search(r"^1,024 steps .* mean return [1-9]", printed, re.M)
