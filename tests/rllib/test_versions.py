"""An RLlib whose source has changed: each part falls back to stock, and the results stay."""

import pkgutil

import pytest
import ray
import torch

from obswire.rllib import _verification, accelerate
from obswire.rllib._replay import Replay
from obswire.rllib._verification import Part, fingerprint, verified_parts

from .comparison import assert_same_results, following, log_more, train_in_step
from .setups import STEPS, dqn, learner_weights

TESTED = ("2.59.", "2.60.", "2.61.")
# For each part, a function that RLlib calls at each step or update when that part is stock.
FUNCTIONS = {
    Part.TRAINING_STEP: "ray.rllib.algorithms.dqn:DQN._training_step_new_api_stack",
    Part.REPLAY: "ray.rllib.utils.replay_buffers:PrioritizedEpisodeReplayBuffer.sample",
    Part.RUNNERS: "ray.rllib.execution:rollout_ops.synchronous_parallel_sample",
    Part.METRICS: "ray.rllib.utils.metrics.metrics_logger:MetricsLogger.reduce",
    Part.ITERATION: "ray.rllib.algorithms:Algorithm.restore_env_runners",
    Part.WEIGHTS: "ray.rllib.core.rl_module.torch:TorchRLModule.set_state",
    Part.GRADIENTS: "ray.rllib.core.learner.torch.torch_learner:TorchLearner.apply_gradients",
    Part.TARGETS: "ray.rllib.algorithms.dqn.dqn_learner:DQNLearner.after_gradient_based_update",
    Part.MODES: "torch.nn:Module.train",
}
UPDATES = STEPS - 9  # in the first iteration


def change(monkeypatch, name):
    """Give a function another source that does the same. Returns the list of its calls."""
    owner, _, attribute = name.rpartition(".")
    owner, calls = pkgutil.resolve_name(owner), []
    function = getattr(owner, attribute)

    def changed(*arguments, **options):
        calls.append(None)
        return function(*arguments, **options)

    monkeypatch.setattr(owner, attribute, changed)
    return calls


@pytest.fixture(scope="module")
def stock_runs():
    """For each number of remote runners: the steps drawn, and stock's weights and results."""
    return {}


@pytest.mark.skipif(not ray.__version__.startswith(TESTED), reason="an untested Ray")
def test_each_part_is_verified_on_a_tested_version(caplog):
    assert verified_parts() == set(Part)
    assert not caplog.records


@pytest.mark.parametrize("runners", [0, pytest.param(1, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("part", Part, ids=lambda part: part.name)
def test_a_changed_part_is_left_to_rllib(build, stock_runs, monkeypatch, caplog, part, runners):
    config = log_more(dqn().env_runners(num_env_runners=runners)).training(lr=0.01)
    if runners not in stock_runs:
        (stock, results), (ours, _) = train_in_step(build, config, iterations=1)
        stock_runs[runners] = ours.chosen, learner_weights(stock), results
    chosen, weights, results = stock_runs[runners]

    calls = change(monkeypatch, FUNCTIONS[part])
    algo = build(accelerate(config))
    stock_parts = {part}
    if part is Part.TRAINING_STEP:
        stock_parts |= {Part.REPLAY, Part.RUNNERS, Part.METRICS}
    assert algo._verified == set(Part) - stock_parts
    assert part in caplog.text and FUNCTIONS[part].rpartition(".")[2] in caplog.text
    assert isinstance(algo.local_replay_buffer, Replay) == (Part.REPLAY not in stock_parts)
    if Part.REPLAY in stock_parts:
        following(algo, chosen)
    calls.clear()
    assert_same_results([algo.train()], results)
    torch.testing.assert_close(learner_weights(algo), weights, rtol=0, atol=0)
    assert len(calls) >= UPDATES


def test_with_nothing_verified_it_trains_and_saves(build, monkeypatch, tmp_path):
    monkeypatch.setattr(_verification, "fingerprint", lambda name: None)
    algo = build(accelerate(dqn().training(store_buffer_in_checkpoints=True)))
    algo.train()
    algo.restore_from_path(algo.save_to_path(tmp_path))
    assert algo.train()["num_env_steps_sampled_lifetime"] == 2 * STEPS


def test_private_hooks_that_rllib_no_longer_calls_are_not_needed(build, monkeypatch):
    config = accelerate(dqn())
    for hook in ("_create_local_replay_buffer_if_necessary", "_run_one_training_iteration"):
        monkeypatch.delattr(config.algo_class.__base__, hook)
    algo = build(config)
    assert algo.train()["replay_buffer"]["num_env_steps_added"] == STEPS
    assert isinstance(algo.local_replay_buffer, Replay)


@pytest.mark.parametrize("name", ["ray.gone:function", "ray.rllib:Gone.method", "builtins:len"])
def test_what_is_gone_or_has_no_source_has_no_fingerprint(name):
    assert fingerprint(name) is None


def test_a_fingerprint_changes_with_the_code_alone(tmp_path, monkeypatch):
    sources = {
        "plain": "def f(x):\n    if x:\n        g('a')\n    h()",
        "restyled": 'def f(x: int) -> None:\n  """Doc."""\n  if x:  # Why.\n    g(\n"a")\n  h()',
        "indented": "def f(x):\n    if x:\n        g('a')\n        h()",
    }
    for name, source in sources.items():
        (tmp_path / f"{name}_source.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    plain, restyled, indented = (fingerprint(f"{name}_source:f") for name in sources)
    assert plain == restyled != indented
