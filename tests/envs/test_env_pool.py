"""RayEnvPool. That each environment's stream is its own is in test_same_results.py."""

import numpy as np
import pytest
from gymnasium.error import ClosedEnvironmentError
from gymnasium.spaces import Text

from envs.samples import Counter, Random, Unloadable, ones, wait_for
from obswire.envs import RayEnvPool

pytestmark = pytest.mark.usefixtures("lent")


def doing(on_step):
    def make():
        env = Counter(10**9)
        env.on_step = on_step
        return env

    return make


def test_nobody_waits_for_a_slow_environment_and_a_timeout_loses_nothing(tmp_path):
    env_fns = [doing(None), doing(wait_for(tmp_path / "go")), doing(None)]
    with RayEnvPool(env_fns, 1, num_workers=2) as pool:  # the first two share a worker
        pool.async_reset()
        assert sorted(pool.recv()[4]["env_id"][0] for _ in range(3)) == [0, 1, 2]
        pool.send(ones(3), [0, 1, 2])
        assert {pool.recv()[4]["env_id"][0] for _ in range(2)} == {0, 2}
        assert [pool.step(ones(1), [2])[0].item() for _ in range(3)] == [2, 3, 4]
        with pytest.raises(TimeoutError):
            pool.recv(timeout=0.01)
        (tmp_path / "go").touch()
        assert pool.recv()[4]["env_id"] == 1


def test_calls_run_between_steps_and_lose_no_result():
    with RayEnvPool([doing(None)] * 3 + [doing(lambda _: 1 / 0)], 1, num_workers=2) as pool:
        assert pool.get_attr("gravity") == (0,) * 4
        pool.async_reset()
        pool.set_attr("gravity", [1, 2, 3, 4])
        with pytest.raises(ValueError, match="Environment 0 cannot"):
            pool.send(ones(1), [0])
        assert sorted(pool.recv()[4]["env_id"][0] for _ in range(4)) == [0, 1, 2, 3]
        pool.send(ones(2), [0, 2])
        assert pool.apply(lambda env, add: env.count[0] + add, range(4)) == [1, 1, 3, 3]
        pool.send(ones(1), [3])
        assert pool.call("run", lambda env: env.gravity) == (1, 2, 3, 4)
        assert sorted((s[4]["env_id"][0], s[0].item()) for s in (pool.recv(), pool.recv())) == [
            (0, 1),
            (2, 1),
        ]
        with pytest.raises(ZeroDivisionError, match="environment 3"):
            pool.recv()
        with pytest.raises(ValueError, match="2 values for 4"):
            pool.set_attr("gravity", [1, 2])
        assert pool.stats().steps == 3 and all(w.env_seconds for w in pool.stats().workers)


def test_a_reset_drops_what_was_under_way():
    with RayEnvPool([Counter] * 4, 4, num_workers=2) as pool:
        pool.async_reset()
        pool.send(ones(4), pool.recv()[4]["env_id"])
        pool.async_reset()
        assert pool.recv()[0].tolist() == [[0]] * 4


def test_an_exception_leaves_the_other_results():
    with RayEnvPool([doing(lambda _: 1 / 0), Counter], 1, num_workers=1) as pool:
        pool.async_reset()
        pool.recv(), pool.recv()
        pool.send(ones(2), [0, 1])
        with pytest.raises(ZeroDivisionError, match="environment 0"):
            pool.recv()
        assert pool.recv()[4]["env_id"] == 1


def test_misuse_is_refused_at_once_and_changes_nothing():
    with pytest.raises(ValueError, match="batch_size=3"):
        RayEnvPool([Counter] * 2, 3)
    with pytest.raises(ValueError, match="needs autoreset"):
        RayEnvPool([Counter], 1, autoreset_mode="Disabled")
    with RayEnvPool([Counter] * 3, 2, num_workers=1) as pool:
        for early in (pool.recv, lambda: pool.send(ones(1), [0])):
            with pytest.raises(RuntimeError, match="async_reset"):
                early()
        with pytest.raises(ValueError, match="2 seeds for 3"):
            pool.async_reset(seed=[1, 2])
        pool.async_reset()
        assert pool.recv()[4]["env_id"].tolist() == [0, 1]
        with pytest.raises(RuntimeError, match="only 1 are to come"):
            pool.recv()
        for ids, words in [
            ([0, 2], "Environment 2 cannot"),
            ([0, 0], "Environment 0 cannot"),
            ([0, -1], "no environment -1"),
            ([0.0, 1.0], "must be integers"),
            ([0], "has 2 rows"),
        ]:
            with pytest.raises(ValueError, match=words):
                pool.send(ones(2), ids)
        obs, *_, info = pool.step(ones(2), [1, 0])
        assert (info["env_id"].tolist(), obs.tolist()) == ([2, 1], [[0], [1]])
    with pytest.raises(ClosedEnvironmentError):
        pool.recv()


def test_infos_that_cannot_be_merged_lose_nothing():
    odd = doing(lambda step: (*step[:4], {"count": np.ones(5)}))
    with RayEnvPool([Counter, odd, Counter], 3, num_workers=1) as pool:
        pool.async_reset()
        pool.send(ones(3), pool.recv()[4]["env_id"][[2, 0, 1]])
        with pytest.raises(ValueError, match="environment 1 cannot be merged") as caught:
            pool.recv()
        obs, *_, info = pool.recv()
        assert caught.value.env_index == 1 and info["env_id"].tolist() == [2, 0, 1]
        assert obs.tolist() == [[1]] * 3 and info["_count"].tolist() == [True, True, False]
        assert info["_unmerged"].tolist() == [False, False, True]
        assert info["unmerged"][2]["count"].shape == (5,)


def test_an_observation_that_cannot_be_unpickled_is_not_waited_for():
    class Unreadable(Random):
        def _observe(self):
            return Unloadable()

    env_fns = [lambda kind=kind: kind(Text(3), Text(3)) for kind in (Random, Unreadable)]
    with RayEnvPool(env_fns, 2, num_workers=1) as pool:
        pool.async_reset()
        with pytest.raises(ZeroDivisionError, match="environment 1"):
            pool.recv()
        with pytest.raises(RuntimeError, match="only 1 are to come"):
            pool.recv(timeout=5)
