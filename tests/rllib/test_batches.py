"""The same episodes, in RLlib's buffer and in ours, give the same batches and the same losses."""

import itertools

import gymnasium as gym
import numpy as np
import pytest
import torch
import tree
from ray.rllib.core.learner.training_data import TrainingData
from ray.rllib.policy.sample_batch import MultiAgentBatch, SampleBatch
from ray.rllib.utils.from_config import from_config
from ray.rllib.utils.replay_buffers import ReplayBuffer

from obswire.rllib._replay import Replay

from .setups import DictCartPole, Screens, chunks, dqn, quick_forms, sac

LENGTHS = (7, 5, 6, 1, 2, 4)
ROWS = 400  # So many that both buffers give every window that they can.
PRIORITIZED, UNIFORM = "PrioritizedEpisodeReplayBuffer", "EpisodeReplayBuffer"


class Pair:
    """RLlib's buffer and ours with the same episodes, and a stock learner to make batches."""

    def __init__(self, config, env, kind=PRIORITIZED, n_step=1, *, to_numpy=True):
        options = {"type": kind, "capacity": 100, "alpha": 0.6, "beta": 0.4}
        self.config = config.training(
            n_step=n_step,
            gamma=0.9,
            train_batch_size_per_learner=ROWS,
            replay_buffer_config=options,
        )
        self.stock = from_config(ReplayBuffer, options)
        self.stock.rng = np.random.default_rng(0)
        self.ours = Replay(config)
        for chunk in chunks(env, LENGTHS, size=3, to_numpy=to_numpy):
            self.stock.add(chunk)
            self.ours.add(chunk)
        # The default models take no Dict, and making a batch does not run the model.
        is_dict = isinstance(env.observation_space, gym.spaces.Dict)
        self.learner = config.build_learner(env=env.env if is_dict else env)

    def stock_batch(self):
        episodes = self.stock.sample(
            ROWS,
            n_step=self.config.n_step,
            gamma=0.9,
            beta=0.4,
            batch_length_T=0,
            lookback=0,
            sample_episodes=True,
        )
        return self._as_the_loss_gets_it(episodes=episodes)

    def our_batch(self):
        columns, self.ids = self.ours.draw(self.config)
        batch = MultiAgentBatch({"default_policy": SampleBatch(columns)}, ROWS)
        return self._as_the_loss_gets_it(batch=batch)

    def _as_the_loss_gets_it(self, **data):
        return dict(self.learner._make_batch_if_necessary(TrainingData(**data))["default_policy"])

    def loss(self, batch):
        torch.manual_seed(0)
        batches = {"default_policy": batch}
        outputs = self.learner.module.forward_train(batches)
        return self.learner.compute_losses(fwd_out=outputs, batch=batches)["default_policy"]


def windows_of(batch):
    """What tells each row's window from all others: its random reward, and its nominal length."""
    return list(zip(batch["rewards"].tolist(), batch["n_step"].tolist(), strict=True))


def each_window_once(batch):
    rows = [row for _, row in sorted({w: i for i, w in enumerate(windows_of(batch))}.items())]
    return tree.map_structure(lambda column: column[rows], batch)


@pytest.mark.parametrize(
    ("make_config", "kind", "n_step"),
    quick_forms(
        itertools.product([dqn, sac], [PRIORITIZED, UNIFORM], [1, 3, (1, 4)]),
        [(sac, PRIORITIZED, 3), (dqn, PRIORITIZED, (1, 4)), (dqn, UNIFORM, (1, 4))],
    ),
)
def test_the_batch_and_the_loss_are_the_same(make_config, kind, n_step):
    config = make_config()
    pair = Pair(config, gym.make(config.env), kind, n_step)
    stock, ours = (
        tree.map_structure(lambda *parts: torch.cat(parts), draw(), draw())
        for draw in (pair.stock_batch, pair.our_batch)
    )
    assert len(ours["rewards"]) == 2 * ROWS
    stock, ours = each_window_once(stock), each_window_once(ours)
    assert stock["terminateds"].any() and stock["truncateds"].any()
    torch.testing.assert_close(ours, stock, rtol=0, atol=0)
    assert pair.loss(ours) == pair.loss(stock)


@pytest.mark.parametrize(
    ("env", "to_numpy"),
    quick_forms(
        itertools.product([DictCartPole, Screens], [True, False]),
        [(DictCartPole, False), (Screens, True)],
    ),
)
def test_dicts_and_images_come_back_the_same(env, to_numpy):
    pair = Pair(dqn(env), env(), n_step=2, to_numpy=to_numpy)
    stock, ours = each_window_once(pair.stock_batch()), each_window_once(pair.our_batch())
    torch.testing.assert_close(ours, stock, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("n_step", "scale"), quick_forms(itertools.product([1, 3], [0.1, 10.0]), [(1, 0.1), (3, 10.0)])
)
def test_the_same_td_errors_give_the_same_weights_and_chances(n_step, scale):
    env = gym.make("CartPole-v1")
    pair = Pair(dqn(), env, n_step=n_step)

    def td_errors(batch):
        return scale * (0.2 + batch["rewards"].abs().numpy())

    pair.stock.update_priorities(td_errors(pair.stock_batch()))
    errors = td_errors(pair.our_batch())
    pair.ours.update_priorities(pair.ids, errors)
    # A new step gets the highest priority so far, which is at least 1.
    newcomer = chunks(env, [4], size=4)[0]
    newcomer.set_rewards(new_data=np.array([50.0, 60.0, 70.0, 80.0]))
    pair.stock.add(newcomer)
    pair.ours.add(newcomer)

    stock, ours = pair.stock_batch(), [pair.our_batch() for _ in range(50)]
    ours = tree.map_structure(lambda *parts: torch.cat(parts), *ours)
    expected = each_window_once(stock)
    torch.testing.assert_close(each_window_once(ours), expected)
    chances = expected["weights"].numpy() ** (-1 / 0.4)
    _, counts = np.unique(ours["rewards"], return_counts=True)
    np.testing.assert_allclose(counts / counts.sum(), chances / chances.sum(), rtol=0.2)


def test_short_windows_are_counted_as_drawn_again():
    pair = Pair(dqn(), gym.make("CartPole-v1"), n_step=3)
    pair.stock_batch()
    pair.our_batch()
    stock, ours = (
        buffer.get_metrics()["num_resamples"].peek() for buffer in (pair.stock, pair.ours)
    )
    assert ours == pytest.approx(stock, rel=0.25)


def test_a_step_with_no_td_error_can_still_be_drawn():
    pair = Pair(dqn(), gym.make("CartPole-v1"))
    pair.our_batch()
    pair.ours.update_priorities(pair.ids, np.zeros(ROWS))
    assert len(set(windows_of(pair.our_batch()))) == sum(LENGTHS)


def test_episodes_all_shorter_than_n_step_are_an_error_and_not_a_hang():
    pair = Pair(dqn(), gym.make("CartPole-v1"), n_step=8)
    with pytest.raises(ValueError, match="Lower `n_step`"):
        pair.our_batch()


def test_an_episode_leaves_with_its_last_step():
    env = gym.make("CartPole-v1")
    config = dqn().training(replay_buffer_config={"capacity": 10})
    replay = Replay(config)
    replay.add(chunks(env, [4, 4, 4, 4], size=4))
    replay.draw(config)
    metrics = replay.get_metrics()
    assert (len(replay), replay.get_num_episodes(), replay.get_added_timesteps()) == (10, 3, 16)
    assert metrics["num_env_steps_evicted"].peek() == 6
    assert metrics["num_episodes_evicted"].peek() == 1


def test_an_episode_can_be_added_twice():
    (episode,) = chunks(gym.make("CartPole-v1"), [4], size=4)
    replay = Replay(dqn())
    replay.add([episode, episode])
    assert len(replay) == 8
