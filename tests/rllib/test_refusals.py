"""What is not covered is refused by name."""

import pytest
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.bc import BCConfig
from ray.rllib.algorithms.cql import CQLConfig
from ray.rllib.algorithms.dqn import DQN, DQNConfig
from ray.rllib.algorithms.dqn.torch.dqn_torch_learner import DQNTorchLearner
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.connectors.learner import AddInfosFromEpisodesToTrainBatch
from ray.rllib.connectors.learner.frame_stacking import FrameStackingLearner
from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner

from obswire.rllib import accelerate

from .setups import dqn

SETTINGS = {
    "multi-agent": lambda c: c.multi_agent(policies={"a", "b"}),
    "old API stack": lambda c: c.api_stack(
        enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False
    ),
    "offline data": lambda c: c.offline_data(input_="steps.parquet"),
    "learner_connector": lambda c: c.learners(learner_connector=lambda *_: FrameStackingLearner()),
    "add_default_connectors_to_learner_pipeline": lambda c: c.learners(
        add_default_connectors_to_learner_pipeline=False
    ),
    "env_runner_cls": lambda c: c.env_runners(env_runner_cls=MultiAgentEnvRunner),
    "MultiAgentEpisodeReplayBuffer": lambda c: c.training(
        replay_buffer_config={"type": "MultiAgentEpisodeReplayBuffer"}
    ),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_a_setting_is_refused(name):
    with pytest.raises(ValueError, match=f"does not cover.*{name}"):
        accelerate(SETTINGS[name](dqn()))


def test_an_empty_range_of_n_step_is_refused(build):
    with pytest.raises(ValueError, match=r"n_step=\(3, 3\) is an empty range"):
        build(accelerate(dqn().training(n_step=(3, 3))))


@pytest.mark.parametrize("name", ["multi-agent", "old API stack", "learner_connector"])
def test_a_setting_made_afterwards_is_refused_by_build(build, name):
    with pytest.raises(ValueError, match=f"does not cover.*{name}"):
        build(SETTINGS[name](accelerate(dqn())))


@pytest.mark.parametrize("config", [PPOConfig, APPOConfig, IMPALAConfig])
def test_on_policy_algorithms_have_nothing_to_gain(config):
    with pytest.raises(ValueError, match=f"cover {config.__name__[:-6]}.*1 to 2%.*nothing to gain"):
        accelerate(config())


@pytest.mark.parametrize(("config", "why"), [(BCConfig, "BC"), (CQLConfig, "CQL.*training_step")])
def test_other_algorithms_are_refused(config, why):
    with pytest.raises(ValueError, match=why):
        accelerate(config())


@pytest.mark.parametrize("wrong", [DQNConfig, DQN, {"env": "CartPole-v1"}, None])
def test_only_a_config_is_taken(wrong):
    with pytest.raises(TypeError, match="takes a DQNConfig or a SACConfig"):
        accelerate(wrong)


def test_a_recurrent_model_is_refused(build):
    config = dqn().rl_module(model_config={"use_lstm": True, "lstm_cell_size": 4})
    with pytest.raises(ValueError, match="recurrent"):
        build(accelerate(config))


def test_a_connector_that_a_learner_adds_is_refused(build):
    class WithInfos(DQNTorchLearner):
        def build(self):
            super().build()
            self._learner_connector.prepend(AddInfosFromEpisodesToTrainBatch())

    with pytest.raises(ValueError, match="AddInfosFromEpisodesToTrainBatch"):
        build(accelerate(dqn().learners(learner_class=WithInfos)))


def test_the_old_api_stack_is_refused_in_the_dict_that_tune_makes():
    config = SETTINGS["old API stack"](accelerate(dqn()))
    with pytest.raises(ValueError, match="does not cover the old API stack"):
        config.algo_class(config=config.to_dict())


def test_the_config_given_is_left_as_it_was():
    config = dqn()
    config.freeze()
    twice = accelerate(accelerate(config)).training(gamma=0.5)
    assert (config.algo_class, config.gamma, config.callbacks_on_algorithm_init) == (
        DQN,
        0.99,
        None,
    )
    assert len(twice.callbacks_on_algorithm_init) == 1
