"""Workers that die, hang or are left behind."""

import _thread
import gc
import multiprocessing
import os
import subprocess
import sys
import threading

import gymnasium as gym
import numpy as np
import psutil
import pytest
import ray
from gymnasium.vector import AutoresetMode
from support import eventually, run_program

from envs.samples import Counter, closes_in, hang, ones, wait_for
from obswire._keepers.pool import live_channels
from obswire.envs import RayEnvPool, RayVectorEnv, WorkerDied, _group


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def all_go(pids):
    eventually(lambda: all(map(is_gone, pids)), within=30)


def kill(pid):
    psutil.Process(pid).kill()
    all_go([pid])


def test_a_dead_worker_is_an_error_that_names_its_environments(lent, tmp_path):
    with RayVectorEnv([lambda: Counter(log=tmp_path)] * 4, num_workers=2) as envs:
        envs.reset()
        kill(envs.processes[3].pid)
        with pytest.raises(WorkerDied, match="environments 2 to 3") as caught:
            envs.step(ones(4))
        assert isinstance(caught.value.__cause__, ray.exceptions.RayActorError)
        assert [worker.is_alive() for worker in envs.processes] == [True, True, False, False]
    assert closes_in(tmp_path) == 2


def lose_a_worker(owner, env):
    """As a death looks to the caller, but the actor can be lent again."""
    worker = owner._group.worker_of[env]
    owner._group.disconnect(worker)
    eventually(lambda: not worker.is_alive())


@pytest.fixture
def quick_checks(monkeypatch):
    monkeypatch.setattr(_group, "CHECK_INTERVAL", 0.01)


@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_a_replaced_worker_truncates_its_episodes(lent, quick_checks, mode):
    with RayVectorEnv([Counter] * 3, autoreset_mode=mode, num_workers=2, restart=True) as envs:
        envs.set_attr("length", [7, 8, 9])
        envs.reset()
        envs.step(ones(3))[0][:] = -1
        lose_a_worker(envs, 0)
        obs, reward, terminated, truncated, info = envs.step(ones(3))
        assert truncated.tolist() == info["worker_restarted"].tolist() == [True, True, False]
        assert reward.tolist() == [0, 0, 2] and not terminated.any()
        if mode is AutoresetMode.SAME_STEP:
            assert info["final_obs"][1] == 1 and obs[:, 0].tolist() == [0, 0, 2]
        else:
            assert obs[:, 0].tolist() == [1, 1, 2]
        if mode is AutoresetMode.DISABLED:
            envs.reset(options={"reset_mask": truncated})
        obs, *_, info = envs.step(ones(3))
        assert obs[0, 0] == (mode is not AutoresetMode.NEXT_STEP) and "worker_restarted" not in info
        assert envs.get_attr("length") == (7, 8, 9)


def test_a_worker_is_replaced_during_a_reset_or_a_call(lent, quick_checks):
    with RayVectorEnv([Counter] * 2, num_workers=2, restart=True) as envs:
        lose_a_worker(envs, 1)
        assert envs.reset(seed=4)[1]["worker_restarted"].tolist() == [False, True]
        assert envs.np_random_seed == (4, 5)
        lose_a_worker(envs, 0)
        assert envs.get_attr("length") == (3, 3)
        assert envs.step(ones(2))[3].tolist() == [True, False] and envs.stats().restarts == 2


class Masked(Counter):
    resets = 0

    def reset(self, **keywords):
        self.resets += 1
        return super().reset(**keywords)

    def action_masks(self):
        assert self.resets
        return self.resets


@pytest.mark.parametrize("steps", [1, 3], ids=["in an episode", "after its end"])
def test_a_replacement_can_be_asked_at_once_and_adds_no_episode(lent, quick_checks, steps):
    with RayVectorEnv([lambda: gym.wrappers.OrderEnforcing(Masked())], restart=True) as envs:
        envs.reset()
        for _ in range(steps):
            envs.step(ones(1))
        lose_a_worker(envs, 0)
        assert envs.render()[0].shape == (2, 2, 3) and envs.call("action_masks") == (1,)
        results = [envs.step(ones(1)) for _ in range(3)]
        expected = [(1, True), (0, False), (1, False), (2, False)][steps == 3 :][:3]
        assert [(obs.item(), truncated.item()) for obs, _, _, truncated, _ in results] == expected
        assert ["worker_restarted" in info for *_, info in results] == [True, False, False]
        assert envs.get_attr("resets") == (1,)


@pytest.fixture
def lose_replies(lent, far, quick_checks):
    """A function after which the next replies vanish, as with the keeper of their node."""

    def lose(owner, count):
        replies, left = owner._group.links.replies, [count]

        class Leaky:
            destroy = replies.destroy

            def receive(self, timeout):
                while left[0]:
                    replies.receive(timeout=timeout)
                    left[0] -= 1
                return replies.receive(timeout=timeout)

        owner._group.links.replies = Leaky()

    return lose


def test_replies_that_are_lost_between_nodes_are_repeated(lose_replies):
    with (
        RayVectorEnv([Counter] * 2, num_workers=2) as envs,
        RayEnvPool([Counter] * 3, 3, num_workers=1) as pool,
    ):
        envs.reset(), pool.async_reset(), pool.recv()
        lose_replies(envs, 1), lose_replies(pool, 2)
        envs.step_async(ones(2)), pool.send(ones(3), [0, 1, 2])
        assert envs.step_wait(timeout=30)[0].tolist() == [[1]] * 2
        assert pool.recv(timeout=30)[0].tolist() == [[1]] * 3
        assert envs.step(ones(2))[0].tolist() == [[2]] * 2
        assert pool.step(ones(3), [0, 1, 2])[0].tolist() == [[2]] * 3


def test_a_pool_replaces_a_killed_worker_while_the_other_keeps_it_busy(lent):
    with RayEnvPool([lambda: Counter(10**9)] * 2, 1, num_workers=2, restart=True) as pool:
        pool.async_reset()
        seen = set()
        while len(seen) < 2:
            seen.add(env := pool.recv()[4]["env_id"][0])
            pool.send(ones(1), [env])
        kill(pool._group.workers[1].pid)
        while "worker_restarted" not in (step := pool.recv(timeout=60))[4]:
            pool.send(ones(1), step[4]["env_id"])
        assert step[3].all() and step[4]["env_id"] == 1


@pytest.mark.exhaustive
def test_a_worker_that_always_dies_is_not_replaced_for_ever(cluster):
    with RayVectorEnv([Counter], restart=True) as envs, pytest.raises(WorkerDied):
        envs.call("run", lambda _: os._exit(1))


def test_close_returns_although_a_step_is_stuck(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(_group, "STEP_GRACE", 0.2)
    envs = RayVectorEnv([lambda: Counter(log=tmp_path)] * 2)
    pids = envs.call("pid")
    if sys.platform != "win32":
        assert envs.call("run", lambda _: os.nice(0)) == (os.nice(0),) * 2
    envs.set_attr("on_step", [None, hang])
    envs.reset()
    envs.step_async(ones(2))
    with pytest.raises(multiprocessing.TimeoutError):
        envs.step_wait(timeout=0.05)
    envs.close()
    all_go(pids)
    assert closes_in(tmp_path) == 1


def start_a_child(env):
    """One that has a child too."""
    inner = [sys.executable, "-uc", "import os, time; print(os.getpid()); time.sleep(99)"]
    outer = [sys.executable, "-c", f"import subprocess; subprocess.run({inner!r})"]
    env.child = subprocess.Popen(outer, stdout=subprocess.PIPE, start_new_session=True)
    return os.getpid(), env.child.pid, int(env.child.stdout.readline())


@pytest.mark.parametrize(
    "how", [{"terminate": True}, pytest.param({"timeout": 0.1}, marks=pytest.mark.exhaustive)]
)
def test_an_environment_that_has_a_child_and_hangs_in_close_is_ended(cluster, how):
    envs = RayVectorEnv([Counter])
    (pids,) = envs.call("run", start_a_child)
    envs.set_attr("on_close", hang)
    envs.close(**how)
    all_go(pids)


def test_ctrl_c_ends_a_wait_and_collection_leaves_nothing(cluster, tmp_path):
    (log := tmp_path / "log").mkdir()
    before = live_channels()
    envs = RayVectorEnv([lambda: Counter(log=log)] * 2, num_workers=1)
    pids = envs.call("pid")
    envs.reset()
    envs.set_attr("on_step", wait_for(tmp_path / "go"))
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.05, _thread.interrupt_main).start()
        envs.step(ones(2))
    (tmp_path / "go").touch()
    assert envs.step(ones(2))[0].tolist() == [[2], [2]]
    del envs
    gc.collect()
    all_go(pids)
    assert closes_in(log) == 2
    eventually(lambda: len(live_channels()) <= len(before))


SCRIPT = """
import os, signal, sys, time
import ray
from envs.samples import Counter
from obswire.envs import RayVectorEnv

address, log, ending = sys.argv[1:]
ray.init(address)
envs = RayVectorEnv([lambda: Counter(log=log)] * 2, num_workers=1)
print("pid", envs.call("pid")[0], flush=True)
if ending == "shutdown":
    ray.shutdown()
elif ending == "interrupted":
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.raise_signal(signal.SIGINT)
elif ending == "killed":
    time.sleep(100)
raise ValueError
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "ending",
    [
        "raises",
        "killed",
        pytest.param("interrupted", marks=pytest.mark.exhaustive),
        pytest.param("shutdown", marks=pytest.mark.exhaustive),
    ],
)
def test_a_script_that_never_closes_leaves_nothing(cluster, tmp_path, ending):
    from obswire import _ray

    before = _ray.store_counters().get("bytes in use", 0)
    address = ray.get_runtime_context().gcs_address
    command = [sys.executable, "-c", SCRIPT, address, tmp_path, ending]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as script:
        pid = next(int(line.split()[1]) for line in script.stdout if line.startswith("pid"))
        if ending == "killed":
            script.kill()
        assert script.wait(60) != 0
    all_go([pid])
    assert ending == "killed" or closes_in(tmp_path) == 2
    eventually(lambda: _ray.store_counters().get("bytes in use", 0) <= before, within=30)


@pytest.mark.parametrize("steps", [20_000, pytest.param(1_000_000, marks=pytest.mark.exhaustive)])
def test_256_environments_take_few_workers_and_flat_memory(lent, steps):
    from obswire.envs import make_vec

    with make_vec("CartPole-v1", 256, vector_kwargs={"num_workers": 2}) as envs:
        processes = [psutil.Process(pid) for pid in {os.getpid(), *(w.pid for w in envs.processes)}]
        assert len(processes) == 3

        def memory_after(steps):
            for _ in range(steps // 256):
                envs.step(np.zeros(256, int))
            return np.array([process.memory_info().rss for process in processes])

        envs.reset(seed=0)
        before = memory_after(steps // 10)
        assert (memory_after(steps) - before < 2 * 2**20).all()


@pytest.mark.exhaustive
@pytest.mark.own_ray
def test_two_tune_trials_that_hold_every_cpu(tmp_path):
    pytest.importorskip("ray.tune")
    program = """
        import pathlib, sys
        import pytest, ray
        from ray import tune
        from support import STORE_SIZE, eventually

        folder = pathlib.Path(sys.argv[1])

        def trial(config):
            from obswire.envs import make_vec

            with pytest.raises(ValueError, match="placement group has room for 0"):
                make_vec("CartPole-v1", 8, vector_kwargs={"actor_options": {"num_cpus": 1}})
            envs = make_vec("CartPole-v1", 8)
            envs.reset(seed=0)
            (folder / f"began{config['n']}").touch()
            eventually(lambda: len(list(folder.glob("began*"))) == 2, within=100)
            total = sum(envs.step(envs.action_space.sample())[1].sum() for _ in range(500))
            tune.report({"total": total, "workers": envs.num_workers, "pid": envs.processes[0].pid})

        ray.init("local", num_cpus=4, object_store_memory=STORE_SIZE, include_dashboard=False)
        results = tune.Tuner(
            tune.with_resources(trial, {"cpu": 2}),
            param_space={"n": tune.grid_search([0, 1])},
            run_config=tune.RunConfig(storage_path=str(folder), verbose=0),
        ).fit()
        assert not results.errors
        assert [result.metrics["workers"] for result in results] == [2, 2]
        assert all(result.metrics["total"] > 3000 for result in results)
        from envs.test_life_cycle import all_go

        all_go([result.metrics["pid"] for result in results])
    """
    run_program(program, tmp_path)


@pytest.mark.exhaustive
@pytest.mark.own_ray
@pytest.mark.skipif(sys.platform != "linux", reason="Ray runs clusters only on Linux")
def test_two_nodes_and_the_death_of_one():
    run_program("""
        import ray
        from ray.cluster_utils import Cluster
        from envs.samples import Counter, ones
        from envs.soak import soak
        from obswire.envs import RayVectorEnv
        from support import STORE_SIZE

        cluster = Cluster()
        try:
            cluster.add_node(num_cpus=1, object_store_memory=STORE_SIZE, include_dashboard=False)
            far = cluster.add_node(num_cpus=1, object_store_memory=STORE_SIZE)
            ray.init(cluster.address)
            soak(seconds=1)
            with RayVectorEnv([Counter] * 6, num_workers=6) as envs:
                is_far = [worker.node_id == far.node_id for worker in envs.processes]
                assert is_far == [False] * 3 + [True] * 3
            with RayVectorEnv([Counter] * 2) as envs:
                assert envs.num_workers == 1
            with RayVectorEnv([Counter] * 2, num_workers=2, restart=True) as envs:
                assert envs.processes[1].node_id == far.node_id
                envs.reset()
                cluster.remove_node(far)
                assert envs.step(ones(2))[3].tolist() == [False, True]
                assert envs.step(ones(2))[0].tolist() == [[2], [0]]
        finally:
            ray.shutdown()
            cluster.shutdown()
    """)


@pytest.mark.exhaustive
@pytest.mark.own_ray
@pytest.mark.skipif(sys.platform != "linux", reason="Ray runs clusters only on Linux")
@pytest.mark.timeout(900)
def test_steps_go_on_while_far_keepers_are_killed():
    program = """
        import random, threading, psutil, ray
        from ray.cluster_utils import Cluster
        from envs.samples import Counter, ones
        from obswire.envs import RayVectorEnv
        from support import STORE_SIZE

        def kill_keeper(raylet):
            for process in raylet.children(recursive=True):
                if "Keeper" in " ".join(process.cmdline()):
                    process.kill()
                    killed.append(process.pid)

        cluster, killed = Cluster(), []
        try:
            cluster.add_node(num_cpus=0, object_store_memory=STORE_SIZE, include_dashboard=False)
            far = cluster.add_node(num_cpus=2, object_store_memory=STORE_SIZE)
            raylet = psutil.Process(far.all_processes["raylet"][0].process.pid)
            ray.init(cluster.address)
            with RayVectorEnv([lambda: Counter(10**9)] * 2) as envs:
                assert [worker.node_id for worker in envs.processes] == [far.node_id] * 2
                envs.reset()
                count = 0
                while len(killed) < 50:
                    (timer := threading.Timer(random.random() / 10, kill_keeper, [raylet])).start()
                    steps_after = 50
                    while steps_after := steps_after - (not timer.is_alive()):
                        envs.step_async(ones(2))
                        count += 1
                        assert envs.step_wait(timeout=60)[0].tolist() == [[count]] * 2
        finally:
            ray.shutdown()
            cluster.shutdown()
    """
    run_program(program, timeout=840)
