"""Policies for the collector's tests, and a replay of its rollouts on plain environments."""

import copy

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

import obswire as ow
from envs.samples import assert_same
from obswire._tree.tree import map_leaves


def count_rows(space, batch):
    if isinstance(space, spaces.Dict | spaces.Tuple):
        key = next(iter(space.keys())) if isinstance(space, spaces.Dict) else 0
        return count_rows(space[key], batch[key])
    return len(batch)


class Sampling:
    """Samples its actions, as a batch or as a list, from a space that has never been seeded."""

    def __init__(self, observation_space, action_space, as_list=False):
        self._observed, self._space, self._as_list = observation_space, action_space, as_list

    def __call__(self, obs):
        rows = count_rows(self._observed, obs)
        if self._as_list:
            return [self._space.sample() for _ in range(rows)]
        batched = copy.deepcopy(batch_space(self._space, rows))
        batched.seed(int(self._space.np_random.integers(2**31)))
        return {"action": batched.sample(), "noise": (np.random.random(rows), list(range(rows)))}


def zeros(obs):
    return np.zeros((len(obs), 1), np.float32)


def at(space, batch, *index):
    """One element of a space, from a rollout's leaves."""
    if isinstance(space, spaces.Dict):
        return {key: at(child, batch[key], *index) for key, child in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(at(child, part, *index) for child, part in zip(space, batch, strict=True))
    return copy.deepcopy(batch[index])


def as_stored(space, observation):
    """An observation with the dtypes of its space, as `at` gives it."""
    if isinstance(space, spaces.Dict):
        return {key: as_stored(child, observation[key]) for key, child in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(as_stored, space, observation))
    is_array = isinstance(space, spaces.Box | spaces.Discrete)
    if is_array or isinstance(space, spaces.MultiDiscrete | spaces.MultiBinary):
        return np.array(observation, space.dtype)[()]
    return observation


def assert_replays(rollouts, env_fns, seed):
    """Take the rollouts' actions in plain environments, and find every other leaf equal."""
    episodes = set()
    for env, make in enumerate(env_fns):
        plain = make()
        seen, acted = plain.observation_space, plain.action_space
        obs, reset_info = plain.reset(seed=seed + env)
        t = score = 0
        for rollout in rollouts:
            steps, flat = rollout.steps, rollout.transitions()
            infos = {step: info for step, whose, info in rollout.infos if whose == env}
            resets = {step: info for step, whose, info in rollout.reset_infos if whose == env}
            ends = list(zip(*np.nonzero(steps["terminated"] | steps["truncated"]), strict=True))
            assert len(rollout.returns) == len(rollout.lengths) == len(ends)
            for step in range(len(steps["t"])):
                assert_same(at(seen, steps["obs"], step, env), as_stored(seen, obs))
                assert_same(resets.get(step, {}), {} if t else reset_info)
                if t == 0:
                    episode = steps["episode"][step, env]
                    assert episode not in episodes
                    episodes.add(episode)
                assert (steps["t"][step, env], steps["episode"][step, env]) == (t, episode)
                obs, *outcome, info = plain.step(at(acted, steps["action"], step, env))
                assert [steps[key][step, env] for key in OUTCOMES] == outcome
                assert_same(infos.get(step, {}), info)
                next_obs = at(seen, flat["next_obs"], step * len(env_fns) + env)
                assert_same(next_obs, as_stored(seen, obs))
                t, score = t + 1, score + float(outcome[0])
                if any(outcome[1:]):
                    index = ends.index((step, env))
                    assert_same(at(seen, rollout.final_obs, index), as_stored(seen, obs))
                    assert (rollout.returns[index], rollout.lengths[index]) == (score, t)
                    (obs, reset_info), t, score = plain.reset(), 0, 0
            assert_same(at(seen, rollout.last_obs, env), as_stored(seen, obs))


OUTCOMES = ("reward", "terminated", "truncated")


def joined(rollouts):
    """The steps of rollouts that follow each other."""
    return ow.concat([rollout.steps for rollout in rollouts])


def without_ids(rollout):
    return map_leaves(np.array, {k: v for k, v in rollout.steps.items() if k != "episode"})
