"""Generated environments give the results of Gymnasium's and Stable-Baselines3's own classes.

Results are compared only at the end of a run, so one that was overwritten would show.
"""

import contextlib
import copy
import functools

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from envs.samples import MODES, Random, Words, assert_same
from obswire.envs import RayEnvPool, RayVectorEnv

GENERATE = [Phase.generate]  # shrinking a failure through real workers would take minutes
shapes = st.lists(st.integers(1, 3), max_size=3).map(tuple)
arrays = st.one_of(
    st.builds(
        lambda shape, dtype: spaces.Box(0, 1 if dtype == "?" else 99, shape, dtype),
        shapes,
        st.sampled_from(["f2", "f4", "f8", "u1", "i4", "i8", "?"]),
    ),
    st.builds(spaces.Discrete, st.integers(1, 9), start=st.integers(-3, 3)),
    st.builds(spaces.MultiDiscrete, st.sampled_from([[2, 3], [[2], [5]]])),
    st.builds(spaces.MultiBinary, st.sampled_from([3, (2, 2)])),
)
others = st.one_of(
    st.builds(spaces.Text, st.integers(1, 5)),
    st.builds(spaces.Sequence, arrays),
    st.builds(spaces.OneOf, st.lists(arrays, min_size=1, max_size=2)),
    st.builds(lambda: spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(3))),
    st.builds(Words),
)


def containers(children):
    keyed = st.dictionaries(st.sampled_from("abcd"), children, min_size=1, max_size=3)
    listed = st.lists(children, min_size=1, max_size=3)
    return keyed.map(lambda each: spaces.Dict(list(each.items()))) | listed.map(spaces.Tuple)


any_space = st.recursive(st.one_of(arrays, arrays, others), containers, max_leaves=5)


@st.composite
def cases(draw, observation_spaces=any_space, action_spaces=any_space):
    """The functions that make some environments, a number of workers, and a seed."""
    chance = draw(st.sampled_from([0.5, 1, 0.1, 0]))
    make = functools.partial(Random, draw(observation_spaces), draw(action_spaces), chance)
    count = draw(st.sampled_from([7, 1, 2, 3, 4]))
    return [make] * count, draw(st.sampled_from([3, 1, 2])), draw(st.integers(0, 2**20))


def examples(quick):
    long = pytest.param(quick * 15, marks=pytest.mark.exhaustive)
    return pytest.mark.parametrize("examples", [quick, long])


def play(envs, seed):
    """Steps, with resets of every kind among them."""
    random, count = np.random.default_rng(seed), envs.num_envs
    envs.action_space.seed(seed)
    results = [envs.reset(seed=seed)]
    for _ in range(12):
        results.append(envs.step(envs.action_space.sample()))
        mask = random.random(count) < 0.05
        if envs.autoreset_mode is AutoresetMode.DISABLED:
            mask |= results[-1][2] | results[-1][3]
        seeds = [None if random.integers(2) else int(random.integers(99)) for _ in range(count)]
        if mask.any():
            results.append(envs.reset(seed=seeds, options={"reset_mask": mask, "level": 2}))
        elif random.random() < 0.1:
            results.append(envs.reset(seed=seeds))
    envs.close()
    return results


def same_as_sync(case, mode):
    env_fns, workers, seed = case
    ours = RayVectorEnv(env_fns, autoreset_mode=mode, num_workers=workers)
    theirs = SyncVectorEnv(env_fns, autoreset_mode=mode)
    with ours:
        assert ours.observation_space == theirs.observation_space
        assert ours.action_space == theirs.action_space
        assert_same(play(ours, seed), play(theirs, seed))


@examples(10)
@pytest.mark.parametrize("mode", MODES)
def test_as_sync_vector_env(lent, mode, examples):
    @settings(max_examples=examples, phases=GENERATE)
    @given(cases())
    def check(case):
        same_as_sync(case, mode)

    check()


@examples(5)
def test_as_sync_vector_env_on_another_node(lent, far, examples):
    settings(max_examples=examples, phases=GENERATE)(
        given(cases(), st.sampled_from(MODES))(same_as_sync)
    )()


def play_sb3(envs, seed):
    envs.action_space.seed(seed)
    envs.seed(seed)
    envs.set_options({"level": 2})
    results = [envs.reset()]
    for step in range(12):
        actions = [envs.action_space.sample() for _ in range(envs.num_envs)]
        results.append(envs.reset() if step == 7 else envs.step(np.array(actions)))
        results.append(copy.deepcopy(envs.reset_infos))
        if step != 7:  # DummyVecEnv's is a bool, an int or numpy's, as the environment's flags are
            for info in results[-2][3]:
                info["TimeLimit.truncated"] = bool(info["TimeLimit.truncated"])
    envs.close()
    return results


@examples(10)
def test_as_dummy_vec_env(lent, examples):
    vec_env = pytest.importorskip("stable_baselines3.common.vec_env")
    from obswire.envs import RayVecEnv

    @settings(max_examples=examples, phases=GENERATE)
    @given(cases(arrays | containers(arrays), arrays))
    def check(case):
        env_fns, workers, seed = case
        with contextlib.closing(RayVecEnv(env_fns, num_workers=workers)) as ours:
            assert_same(play_sb3(ours, seed), play_sb3(vec_env.DummyVecEnv(env_fns), seed))

    check()


def row_of(batch, row):
    if isinstance(batch, dict):
        return {key: row_of(value, row) for key, value in batch.items()}
    return tuple(row_of(each, row) for each in batch) if isinstance(batch, tuple) else batch[row]


def given_in(info, row):
    return info["given"][row] if "given" in info else None


@examples(10)
def test_each_stream_of_a_pool_is_that_of_its_environment_alone(lent, examples):
    @settings(max_examples=examples, phases=GENERATE)
    @given(
        cases(arrays | containers(arrays), st.just(spaces.Discrete(99))),
        st.integers(1, 4),
        st.sampled_from([AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP]),
    )
    def check(case, batch_size, mode):
        env_fns, workers, seed = case
        size, batches = min(batch_size, len(env_fns)), []
        with RayEnvPool(env_fns, size, autoreset_mode=mode, num_workers=workers) as pool:
            pool.async_reset(seed=seed)
            for step in range(20):
                batches.append(pool.recv())
                pool.send(batches[-1][4]["env_id"] + step, batches[-1][4]["env_id"])
        alone, actions = [SyncVectorEnv([make], autoreset_mode=mode) for make in env_fns], {}
        for step, (*ours, info) in enumerate(batches):
            assert len(info["env_id"]) == size
            for row, env in enumerate(info["env_id"]):
                if env in actions:
                    *theirs, own_info = alone[env].step(actions[env])
                else:
                    observation, own_info = alone[env].reset(seed=seed + int(env))
                    theirs = observation, np.zeros(1), np.zeros(1, bool), np.zeros(1, bool)
                assert_same(row_of(tuple(ours), row), row_of(tuple(theirs), 0))
                assert given_in(info, row) == given_in(own_info, 0)
                actions[env] = np.array([env]) + step

    check()
