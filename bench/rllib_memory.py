"""The memory of RLlib's replay, stock and accelerated.

python bench/rllib_memory.py steps    # bytes for a step, in a full replay
python bench/rllib_memory.py tune     # three parallel Tune trials, whose replays fill
"""

import argparse
import gc
import tempfile
import tracemalloc
import uuid

import gymnasium as gym
import psutil
import ray
from ray import tune
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.utils.from_config import from_config
from ray.rllib.utils.replay_buffers import ReplayBuffer
from rllib_cases import Pong, pendulum, pong

from obswire._ray.offline import offline_environment
from obswire.rllib import accelerate
from obswire.rllib._replay import Replay

STORE_SIZE = 100 * 2**20
TRIALS, TUNE_CAPACITY, ITERATIONS = 3, 300_000, 12
SAMPLED, COPIED = 2000, 98_000  # the steps that an iteration adds to a replay


def play(env, steps):
    """Episodes of random play, with `steps` steps in all."""
    env.action_space.seed(0)
    episodes = [SingleAgentEpisode(observations=[env.reset(seed=0)[0]])]
    for _ in range(steps):
        if episodes[-1].is_done:
            episodes.append(SingleAgentEpisode(observations=[env.reset()[0]]))
        action = env.action_space.sample()
        obs, reward, terminated, truncated, _ = env.step(action)
        episodes[-1].add_env_step(obs, action, reward, terminated=terminated, truncated=truncated)
    return [episode.to_numpy() for episode in episodes]


def compare_steps():
    """Give both buffers the same episodes."""
    cases = {
        "Pendulum": (pendulum(), gym.make("Pendulum-v1"), 16_000),
        "Pong": (pong(), Pong(), 4000),
    }
    for name, (config, env, steps) in cases.items():
        config.training(replay_buffer_config={"capacity": steps})
        episodes = play(env, steps)
        ours, stock = our_bytes(config, episodes), stock_bytes(config, episodes)
        print(f"{name}: stock {stock / steps:,.0f} B a step, accelerated {ours / steps:,.0f} B")


def stock_bytes(config, episodes):
    """What Python and numpy have allocated for the buffer."""
    tracemalloc.start()
    buffer = from_config(ReplayBuffer, config.replay_buffer_config)
    buffer.add(episodes)
    gc.collect()
    taken, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(buffer) == buffer.capacity
    return taken


def our_bytes(config, episodes):
    """`nbytes`, or the growth of the process if that is more.

    tracemalloc would count addresses that are set aside for images and never written.
    """
    before = psutil.Process().memory_full_info().uss
    replay = Replay(config)
    replay.add(episodes)
    assert len(replay) == replay.capacity
    return max(replay.nbytes, psutil.Process().memory_full_info().uss - before)


def add_copies_and_note_memory(*, algorithm, result, **_):
    """Copies of one episode take a replay through many steps in little time."""
    replay = algorithm.local_replay_buffer
    (episode,) = play(gym.make("Pendulum-v1"), 200)
    for _ in range(COPIED // len(episode)):
        episode.id_ = uuid.uuid4().hex
        replay.add(episode)
    result["added"], result["held"] = replay.get_added_timesteps(), len(replay)
    result["private_MiB"] = psutil.Process().memory_full_info().uss / 2**20


def run_trials():
    """Each trial has a remote runner, and so a `Channel` and a `Latest`."""
    ray.init("local", num_cpus=6, object_store_memory=STORE_SIZE, include_dashboard=False)
    config = (
        accelerate(pendulum())
        .env_runners(num_env_runners=1, num_envs_per_env_runner=25, rollout_fragment_length=40)
        .training(replay_buffer_config={"capacity": TUNE_CAPACITY})
        .reporting(min_sample_timesteps_per_iteration=SAMPLED, min_time_s_per_iteration=0)
        .debugging(seed=tune.grid_search(list(range(TRIALS))))
        .callbacks(on_train_result=add_copies_and_note_memory)
    )
    with tempfile.TemporaryDirectory() as folder:
        stop = {"training_iteration": ITERATIONS}
        run = tune.RunConfig(storage_path=folder, stop=stop, verbose=0)
        for result in tune.Tuner(config.algo_class, param_space=config, run_config=run).fit():
            if result.error:
                raise result.error
            columns = ["timestamp", "added", "held", "private_MiB"]
            print(result.metrics_dataframe[columns].round(1).to_string(index=False))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["steps", "tune"])
    run = {"steps": compare_steps, "tune": run_trials}[parser.parse_args().what]
    with offline_environment():
        run()
