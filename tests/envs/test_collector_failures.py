"""A collector whose policy, environments or workers fail, or that is interrupted."""

import functools
import os
import signal
import threading
import time
from itertools import islice

import numpy as np
import psutil
import pytest
from gymnasium.error import ClosedEnvironmentError

import obswire as ow
from envs.policies import assert_replays, joined, zeros
from envs.samples import Counter, closes_in
from obswire.envs import Collector, WorkerDied

LONG = functools.partial(Counter, 1000)
WRONG = {
    "ZeroDivision": (lambda obs: 1 / 0, ZeroDivisionError),
    "shape \\(1, 1\\), and not an .* the 2 obs": (lambda obs: zeros(obs)[:1], ow.ShapeError),
    "shape \\(2, 2\\), but 2 actions": (lambda obs: zeros(obs).repeat(2, 1), ow.ShapeError),
    "is a tuple of length 2": (lambda obs: (zeros(obs), zeros(obs)), ow.ShapeError),
    "no 'action', only \\['act'\\]": (lambda obs: {"act": zeros(obs)}, ow.ShapeError),
    "\\['value'\\] is a float": (lambda obs: {"action": zeros(obs), "value": 0.5}, ow.ShapeError),
    "column 'reward'": (lambda obs: {"action": zeros(obs), "reward": obs}, ValueError),
    "sometimes.* only at some steps": (
        lambda obs: {"action": zeros(obs)} | ({"sometimes": obs} if obs[0, 0] % 2 else {}),
        ow.ShapeError,
    ),
}


@pytest.mark.parametrize("lag", [0, 1])
def test_an_error_of_the_policy_reaches_the_caller_and_new_episodes_follow(lent, lag):
    with Collector([LONG] * 4, zeros, 3, lag=lag, num_workers=2) as collector:
        for text, (policy, error) in WRONG.items():
            collector.policy = policy
            with pytest.raises(error) as raised:
                list(islice(collector, lag + 1))
            assert (
                raised.match(text) if "Zero" not in text else "1 / 0" in str(raised.value.__cause__)
            )
            assert "Raised by the policy" in raised.value.__notes__[-1]
            collector.policy = zeros
            assert_replays(list(islice(collector, 2)), [LONG] * 4, 0)


def test_stop_iteration_in_the_policy_does_not_end_the_loop(lent):
    with (
        Collector([LONG], lambda obs: next(iter(())), 3) as collector,
        pytest.raises(RuntimeError, match="raised StopIteration"),
    ):
        list(collector)


def test_a_wrong_state_is_named(lent):
    initial = {"h": np.zeros(3)}
    wrong = {
        "must return a dict with 'action' and 'state'": lambda obs, state: zeros(obs),
        "must have just state\\['h'\\]": lambda obs, state: {"action": obs, "state": state["h"]},
        "must have \\(2, 3\\)": lambda obs, state: {
            "action": obs,
            "state": {"h": state["h"][None]},
        },
    }
    with Collector([LONG] * 2, zeros, 3, initial_state=initial, num_workers=1) as collector:
        for text, collector.policy in wrong.items():
            with pytest.raises(ow.ShapeError, match=text):
                next(collector)


@pytest.mark.parametrize("fault", [lambda r: 1 / 0, lambda r: (*r[:4], {"lock": (n for n in r)})])
def test_an_error_of_an_environment_has_its_index(lent, fault):
    with Collector([LONG] * 4, zeros, 3, num_workers=2) as collector:
        collector.set_attr("on_step", [None, None, None, fault])
        with pytest.raises((ZeroDivisionError, TypeError)) as raised:
            next(collector)
        assert raised.value.env_index == 3
        collector.set_attr("on_step", None)
        assert_replays([next(collector)], [LONG] * 4, 0)


def test_an_interrupt_loses_no_step(lent):
    with Collector([LONG] * 2, zeros, 10) as collector:
        collector.set_attr("on_step", lambda _: time.sleep(0.04))
        threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            next(collector)
        collector.set_attr("on_step", None)
        rollouts = list(islice(collector, 2))
    assert [each.version for each in rollouts] == [0, 1]
    assert_replays(rollouts, [LONG] * 2, 0)


def test_close_cuts_a_long_rollout_short_and_closes_the_environments(lent, tmp_path):
    def policy(obs):
        time.sleep(1 if obs[0, 0] >= 20 else 0)
        return zeros(obs)

    env_fns = [functools.partial(Counter, 1000, tmp_path)] * 2
    with Collector(env_fns, policy, 20, lag=2) as collector:
        next(collector)
    assert closes_in(tmp_path) == 2
    with pytest.raises(ClosedEnvironmentError):
        next(collector)


def die_at(count, marker):
    def on_step(results):
        if results[0][0] == count and not marker.exists():
            marker.touch()
            os._exit(1)

    return on_step


def assert_only_real_steps(rollouts):
    """Each observation of a `Counter` is its `t`, and what follows it is one more."""
    for rollout in rollouts:
        flat = rollout.transitions()
        assert (flat["obs"][:, 0] == flat["t"]).all() and (
            flat["next_obs"] == flat["obs"] + 1
        ).all()
        assert (flat["reward"] == 2).all() and (rollout.returns == 2 * rollout.lengths).all()


def ones(obs, state):
    assert (state == obs).all()
    return {"action": np.ones_like(obs), "state": state + 1}


@pytest.mark.parametrize(("lag", "is_far"), [(0, False), (1, True)])
def test_a_dead_workers_episodes_end_as_truncated(lent, request, tmp_path, lag, is_far):
    if is_far:
        request.getfixturevalue("far")
    options = {"lag": lag, "restart": True, "num_workers": 2, "initial_state": [0.0]}
    with Collector([LONG] * 4, ones, 5, **options) as collector:
        collector.set_attr("on_step", [None, None, None, die_at(8, tmp_path / "died")])
        rollouts = list(islice(collector, 3))
        assert collector.stats().restarts == 1
    assert_only_real_steps(rollouts)
    steps = joined(rollouts)
    assert steps["t"].T.tolist() == [[*range(15)]] * 2 + [[*range(6), *range(9)]] * 2
    assert np.argwhere(steps["truncated"]).tolist() == [[5, 2], [5, 3]]
    assert len(np.unique(steps["episode"])) == 6
    told = [(step, env) for step, env, info in rollouts[1].infos if info.get("worker_restarted")]
    assert told == [(0, 2), (0, 3)] and rollouts[1].lengths.tolist() == [6, 6]
    assert rollouts[1].sequences().state.ravel().tolist() == [5, 5, 5, 0, 5, 0]


def test_a_worker_that_dies_between_rollouts(lent):
    def kill_second(collector):
        process = psutil.Process(collector.call("pid")[1])
        process.kill()
        process.wait(30)

    options = {"num_workers": 2, "initial_state": [0.0]}
    with Collector([LONG] * 2, ones, 3, restart=True, **options) as collector:
        rollouts = [next(collector)]
        kill_second(collector)
        rollouts.append(next(collector))
    assert_only_real_steps(rollouts)
    assert rollouts[1].steps["t"][0].tolist() == [3, 0]
    assert [each[:2] for each in rollouts[1].infos if "worker_restarted" in each[2]] == [(0, 1)]
    with Collector([LONG] * 2, ones, 3, **options) as collector:
        kill_second(collector)
        with pytest.raises(WorkerDied, match="environment 1"):
            next(collector)
