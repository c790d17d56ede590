"""Real Atari steps, from environments that play at random side by side.

The emulator is slow, so a recording is kept in a file, and played back as often as needed.
"""

import pickle
from pathlib import Path

import numpy as np
import pyarrow as pa

ENVS = 16
STACK = 4


def record(game, steps, path):
    """Play until there are `steps` steps, and save each 84x84 frame once."""
    from ale_py.vector_env import AtariVectorEnv

    envs = AtariVectorEnv(game, ENVS, stack_num=1, num_threads=1)
    rng = np.random.default_rng(0)
    frames, _ = envs.reset(seed=0)
    ended = np.zeros(ENVS, bool)
    partial = Path(f"{path}.partial")
    with pa.output_stream(partial, compression="zstd") as file:
        pickle.dump(frames[:, 0], file)
        while steps > 0:
            steps -= np.count_nonzero(~ended)  # An environment that has ended is reset instead.
            actions = rng.integers(envs.single_action_space.n, size=ENVS)
            frames, rewards, terminated, truncated, _ = envs.step(actions)
            ended = terminated | truncated
            pickle.dump((frames[:, 0], actions, rewards, terminated, ended), file)
    partial.rename(path)


def play_back(path):
    """Yield columns with one step of each environment, as stacks padded with the first frame."""
    with pa.input_stream(path, compression="zstd", buffer_size=2**16) as file:
        obs = np.repeat(pickle.load(file)[:, None], STACK, axis=1)
        episode, t, resets = np.arange(ENVS), np.zeros(ENVS, np.int64), np.zeros(ENVS, bool)
        while True:
            try:
                frames, actions, rewards, terminated, ended = pickle.load(file)
            except EOFError:
                return
            next_obs = np.concatenate([obs[:, 1:], frames[:, None]], axis=1)
            next_obs[resets] = frames[resets, None]
            steps = {
                "episode": episode,
                "t": t,
                "obs": obs,
                "action": actions,
                "reward": rewards.astype(np.float32),
                "next_obs": next_obs,
                "terminated": terminated,
            }
            yield {key: rows[~resets] for key, rows in steps.items()}
            episode, t = episode + ENVS * resets, np.where(resets, 0, t + 1)
            obs, resets = next_obs, ended
