"""Saving and restoring, by hand and under Tune."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from ray import tune
from ray.rllib.algorithms import Algorithm

from obswire._memory import machine
from obswire.rllib import accelerate
from obswire.rllib._replay import Replay

from .setups import STEPS, Screens, assert_same_weights, dqn, play, sac


def keeping_replay(config):
    return accelerate(config.training(store_buffer_in_checkpoints=True))


@pytest.mark.parametrize("keeps_replay", [False, True])
def test_training_goes_on_from_a_checkpoint(build, tmp_path, keeps_replay):
    algo = build(accelerate(sac().training(n_step=2, store_buffer_in_checkpoints=keeps_replay)))
    algo.train()
    restored = Algorithm.from_checkpoint(algo.save_to_path(tmp_path))
    assert type(restored) is type(algo)
    assert_same_weights(restored, algo)
    assert len(restored.local_replay_buffer) == (STEPS if keeps_replay else 0)
    if keeps_replay:
        np.testing.assert_equal(
            *(each.local_replay_buffer.draw(algo.config) for each in (restored, algo))
        )
    assert restored.train()["num_env_steps_sampled_lifetime"] == 2 * STEPS
    assert len(restored.local_replay_buffer) == (2 * STEPS if keeps_replay else STEPS)
    restored.stop()


def test_checkpoints_go_between_stock_and_accelerated(build, tmp_path):
    stock, ours = build(dqn()), build(keeping_replay(dqn()))
    stock.train()
    ours.restore_from_path(stock.save_to_path(tmp_path / "stock"))
    assert_same_weights(ours, stock)
    assert ours.train()["replay_buffer"]["num_env_steps_added_lifetime"] == 2 * STEPS
    stock.restore_from_path(ours.save_to_path(tmp_path / "ours"))
    assert stock.train()["num_env_steps_sampled_lifetime"] == 3 * STEPS


def test_a_state_in_memory_gives_a_replay_of_its_own(build):
    first, second = build(keeping_replay(dqn())), build(keeping_replay(dqn()))
    first.train()
    second.set_state(first.get_state())
    second.train()
    assert (len(first.local_replay_buffer), len(second.local_replay_buffer)) == (STEPS, 2 * STEPS)


def test_a_replay_of_other_settings_is_refused(build, tmp_path):
    path = build(keeping_replay(dqn())).save_to_path(tmp_path)
    other = build(keeping_replay(dqn().training(replay_buffer_config={"capacity": 500})))
    with pytest.raises(ValueError, match=r"has capacity=1,000.*asks for capacity=500"):
        other.restore_from_path(path)
    other.train()
    assert len(other.local_replay_buffer) == STEPS


def test_a_replay_of_images_opens_with_less_memory_than_its_budget(monkeypatch):
    saved, restored = Replay(dqn()), Replay(dqn())
    saved.add(play(Screens()))
    state = pickle.dumps(saved.get_state())
    monkeypatch.setattr(machine, "available_memory", lambda: 2**27)
    restored.set_state(pickle.loads(state))
    restored.add(play(Screens()))
    assert len(restored) == 24


def test_a_replay_saved_in_format_1_still_opens(build):
    """The sample has the episodes of `chunks(env, [7, 5], size=3)`, for CartPole."""
    sample = Path(__file__).parents[1] / "data" / "rllib-replay-v1.pickle"
    algo = build(keeping_replay(dqn().training(n_step=2)))
    replay = algo.local_replay_buffer
    replay.set_state(pickle.loads(sample.read_bytes()))
    assert (len(replay), replay.get_num_episodes()) == (12, 2)
    algo.train()
    assert len(replay) == 12 + STEPS


def test_a_replay_saved_without_times_still_opens(build):
    """The sample has the same episodes, from a config whose `n_step` was 1."""
    sample = Path(__file__).parents[1] / "data" / "rllib-replay-v1-unlinked.pickle"
    algo = build(keeping_replay(dqn()))
    replay = algo.local_replay_buffer
    replay.set_state(pickle.loads(sample.read_bytes()))
    algo.train()
    assert len(replay) == 12 + STEPS
    with pytest.raises(ValueError, match="saved for n_step=1, and cannot give n_step=2"):
        replay.draw(dqn().training(n_step=2))


@pytest.mark.exhaustive
@pytest.mark.slow
def test_tune_runs_it_even_when_given_the_name_of_the_stock_algorithm(cluster, tmp_path):
    def note_replay(*, algorithm, result, **_):
        result["replay_bytes"] = algorithm.local_replay_buffer.nbytes

    config = keeping_replay(sac().env_runners(num_env_runners=1, num_cpus_per_env_runner=1))
    config.training(gamma=tune.grid_search([0.5])).callbacks(on_train_result=note_replay)
    run = tune.RunConfig(storage_path=str(tmp_path), stop={"training_iteration": 2}, verbose=0)
    run.checkpoint_config = tune.CheckpointConfig(checkpoint_at_end=True)
    (result,) = tune.Tuner("SAC", param_space=config, run_config=run).fit()
    assert result.error is None
    assert result.metrics["replay_bytes"] > 0

    restored = Algorithm.from_checkpoint(result.checkpoint.path)
    assert (restored.config.gamma, len(restored.local_replay_buffer)) == (0.5, 2 * STEPS)
    restored.stop()
