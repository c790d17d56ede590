"""Training in one process, beside stock RLlib."""

import copy
import gc
import weakref

import gymnasium as gym
import numpy as np
import pytest
import torch
from ray.rllib.algorithms.dqn import DQN
from ray.rllib.algorithms.dqn.torch.default_dqn_torch_rl_module import DefaultDQNTorchRLModule
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.connectors.env_to_module import FlattenObservations
from ray.rllib.core.rl_module import RLModuleSpec

import obswire as ow
from obswire._memory import machine
from obswire.rllib import accelerate

from .comparison import assert_same_results, log_more, train_in_step
from .setups import (
    STEPS,
    DictCartPole,
    Screens,
    assert_same_weights,
    chunks,
    dqn,
    learner_weights,
    play,
    quick_forms,
    sac,
)


class Frozen(torch.nn.Dropout):
    def train(self, mode=True):
        return super().train(False)


class WithDropout(DefaultDQNTorchRLModule):
    """Each kind of pass leaves a layer in the mode that is wrong for the next one."""

    def setup(self):
        super().setup()
        self.dropout, self.frozen = torch.nn.Dropout(0.5), Frozen(0.5)

    def _forward_train(self, batch):
        outputs = super()._forward_train(self._dropping(batch))
        self.dropout.eval()
        return outputs

    def _forward_exploration(self, batch, t):
        outputs = super()._forward_exploration(self._dropping(batch), t)
        self.dropout.train()
        return outputs

    def _dropping(self, batch):
        return {**batch, "obs": self.frozen(self.dropout(batch["obs"]))}


def with_dropout():
    def log_mode(*, env_runner, metrics_logger, **_):
        metrics_logger.log_value("in_training", int(env_runner.module.training), reduce="sum")

    config = dqn().rl_module(rl_module_spec=RLModuleSpec(module_class=WithDropout))
    return config.training(epsilon=0.0).callbacks(on_sample_end=log_mode)


def change_settings(*, algorithm, **_):
    algorithm.config = algorithm.config.copy(copy_frozen=False)
    algorithm.config.training(gamma=0.5, n_step=3, train_batch_size_per_learner=5)


def raise_beta(*, algorithm, **_):
    algorithm.config.replay_buffer_config["beta"] = 1.0


CONFIGS = {
    "settings that change": lambda: dqn().callbacks(on_train_result=[raise_beta, change_settings]),
    "dropout": with_dropout,
    "dqn": lambda: dqn().training(lr=[[0, 0.01], [40, 0.001]], epsilon=[(0, 1.0), (30, 0.0)]),
    "sac": sac,
    "rainbow, with two updates a step": lambda: dqn().training(
        n_step=2, num_atoms=5, training_intensity=8, grad_clip=0.1
    ),
    "three environments, two rounds an update, by agent steps": lambda: (
        sac()
        .env_runners(num_envs_per_env_runner=3)
        .training(training_intensity=4 / 3, replay_buffer_config={"type": "EpisodeReplayBuffer"})
        .multi_agent(count_steps_by="agent_steps")
    ),
    "whole episodes, with evaluation": lambda: (
        dqn()
        .env_runners(batch_mode="complete_episodes")
        .evaluation(evaluation_interval=1, evaluation_duration=1)
    ),
}


@pytest.mark.parametrize(
    "name", quick_forms(zip(CONFIGS), [("settings that change",), ("dropout",), ("sac",)])
)
def test_with_the_same_draws_the_weights_and_the_metrics_are_the_same(build, name):
    config = log_more(CONFIGS[name]())
    (stock, stock_results), (ours, our_results) = train_in_step(build, config, iterations=2)
    assert_same_weights(ours, stock)
    assert_same_results(our_results, stock_results)


def test_a_seed_repeats_a_run(build):
    first, second = (build(accelerate(dqn())) for _ in range(2))
    before = learner_weights(first)
    for algo in (first, second):
        torch.manual_seed(0)
        algo.train()
    assert_same_weights(first, second)
    assert any(not torch.equal(before[key], now) for key, now in learner_weights(first).items())


def test_a_copy_of_a_module_that_a_callback_makes_is_its_own(build):
    copies = []

    def keep_copy(*, env_runner, **_):
        if not copies:
            copies.append(copy.deepcopy(env_runner.module))

    algo = build(accelerate(dqn().callbacks(on_sample_end=keep_copy)))
    before = copy.deepcopy(algo.env_runner.module.get_state())
    algo.train()
    copies[0].eval()
    assert algo.env_runner.module.training and not copies[0].training
    np.testing.assert_equal(copies[0].get_state(inference_only=True), before)


def test_training_step_can_be_called_directly(build):
    algo = build(accelerate(dqn()))
    for _ in range(12):
        algo.training_step()
    assert algo.metrics.peek(("env_runners", "num_env_steps_sampled")) == 12
    assert algo.metrics.peek(("learners", "__all_modules__", "num_env_steps_trained")) == 3 * 8


def test_gradients_that_are_not_finite_are_still_zeroed(build):
    algo = build(accelerate(dqn().training(grad_clip_by="norm")))
    weight = next(algo.learner_group._learner.module["default_policy"].parameters())
    before = weight.detach().clone()
    weight.register_hook(lambda gradient: gradient * torch.nan)
    algo.train()
    assert torch.equal(weight, before)


def test_flattened_dicts_train(build):
    config = dqn(DictCartPole).env_runners(env_to_module_connector=lambda *_: FlattenObservations())
    algo = build(accelerate(config))
    assert np.isfinite(algo.train()["learners"]["default_policy"]["total_loss"])
    assert algo.local_replay_buffer.draw(algo.config)[0]["obs"].shape == (8, 6)


def test_images_train_and_take_a_twentieth(build):
    algo = build(accelerate(dqn(Screens).rl_module(model_config={"conv_filters": [[2, 8, 8]]})))
    algo.local_replay_buffer.add([play(Screens()) for _ in range(83)])
    assert np.isfinite(algo.train()["learners"]["default_policy"]["total_loss"])
    assert len(algo.local_replay_buffer) == 1000
    assert algo.local_replay_buffer.nbytes < 1000 * 42 * 42 * 4 * 4 / 20


def test_a_replay_that_cannot_fit_is_refused_by_build(build):
    config = accelerate(sac()).training(replay_buffer_config={"capacity": 10**9})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(machine, "available_memory", lambda: 2**30)
        with pytest.raises(ow.CapacityError, match=r'1,000,000,000 steps.*"capacity".*1\.0 GiB'):
            build(config)


@pytest.mark.parametrize("is_noisy", [False, True])
def test_images_are_refused_before_an_update_if_they_do_not_compress(build, monkeypatch, is_noisy):
    config = dqn(Screens).environment(env_config={"noisy": is_noisy})
    config.rl_module(model_config={"conv_filters": [[2, 8, 8]]})
    algo = build(accelerate(config.training(replay_buffer_config={"capacity": 100_000})))
    monkeypatch.setattr(machine, "available_memory", lambda: 2**28)
    if is_noisy:
        with pytest.raises(ow.CapacityError, match=r'"capacity".*7,056 bytes.*38,043 steps'):
            algo.train()
    else:
        algo.train()
    assert len(algo.local_replay_buffer) == (0 if is_noisy else STEPS)


@pytest.mark.parametrize("turns_noisy", [False, True])
def test_the_oldest_steps_leave_when_images_outgrow_the_machine(
    build, monkeypatch, caplog, turns_noisy
):
    available, capacity = 2**22, 1000  # 1,000 noisy steps need 7 MB.
    config = dqn(Screens).rl_module(model_config={"conv_filters": [[2, 8, 8]]})
    algo = build(accelerate(config.training(replay_buffer_config={"capacity": capacity})))
    replay = algo.local_replay_buffer
    monkeypatch.setattr(machine, "available_memory", lambda: available)
    for number in range(capacity // 12 + 1):
        replay.add(play(Screens({"noisy": turns_noisy and number > 0})))
    metrics = algo.train()["replay_buffer"]
    assert replay.nbytes < available
    assert metrics["num_env_steps_added"] - metrics["num_env_steps_evicted"] == len(replay)
    assert caplog.text.count("the oldest steps leave") == turns_noisy
    if turns_noisy:
        assert 200 < len(replay) < 600 and 200 < metrics["num_env_steps_stored"] < 600
    else:
        assert len(replay) == capacity


def test_stop_frees_the_replay(cluster):
    algo = accelerate(dqn()).build_algo()
    algo.train()
    buffer = weakref.ref(algo.local_replay_buffer._buffer)
    gc.disable()
    try:
        algo.stop()
        assert buffer() is None
    finally:
        gc.enable()
    with pytest.raises(RuntimeError, match="was stopped"):
        algo.train()


def test_a_subclass_keeps_its_methods(build):
    class Counting(DQN):
        steps = 0

        def step(self):
            self.steps += 1
            return super().step()

    config = dqn()
    config.algo_class = Counting
    algo = build(accelerate(config))
    algo.train()
    assert (algo.steps, len(algo.local_replay_buffer)) == (1, STEPS)
    assert algo.local_replay_buffer.nbytes


@pytest.mark.parametrize("is_built_as_stock", [False, True])
def test_callbacks_can_fill_the_replay_at_the_start(build, is_built_as_stock):
    def demonstrate(*, algorithm, **_):
        algorithm.local_replay_buffer.add(chunks(gym.make("CartPole-v1"), [3], size=3))

    class Demonstrating(RLlibCallback):
        on_algorithm_init = staticmethod(demonstrate)

    config = accelerate(dqn().callbacks(Demonstrating, on_algorithm_init=demonstrate))
    if is_built_as_stock:
        config.algo_class = DQN
    algo = build(config)
    algo.train()
    assert len(algo.local_replay_buffer) == 6 + STEPS
    assert algo.local_replay_buffer.nbytes
