"""The IMPALA example: its arithmetic, and a short run of each form."""

import argparse
import re
import runpy
from itertools import islice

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
    options = argparse.Namespace(atari=None, lstm=True, seed=0, unroll=100, device="cpu")
    learner, ow = impala.Learner(options), impala.ow

    @impala.torch.no_grad()
    def policy(request):
        reply = learner.network(*ow.to_torch(ow.stack([request])))
        return {key: column[0].numpy() for key, column in reply.items()}

    rollouts = impala.play(options, 0, learner.network.initial_state, policy)
    steps, last_obs, state = ow.to_torch(ow.stack(islice(rollouts, 2), axis=1))
    assert steps["terminated"].any() and state[0, 1].any()
    taken = learner.evaluate(steps, last_obs[0], state[0])[1]
    np.testing.assert_allclose(taken.detach(), steps["log_prob"], atol=1e-5)


@pytest.mark.slow
@pytest.mark.own_ray
@pytest.mark.parametrize(
    "options",
    [
        "--lstm --inference central",
        pytest.param("--lstm --inference local", marks=pytest.mark.exhaustive),
    ],
)
def test_a_short_run(options):
    printed = run_example(
        "impala.py", "--envs", 2, "--steps", 1024, *options.split(), needs=["torch"]
    )
    assert re.search(r"^1,024 steps .* mean return [1-9]", printed, re.M)
