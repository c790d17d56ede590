"""A worker on the caller's node is like a process that the caller has just spawned."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import ray
from support import run_program

from envs.samples import Counter, ones
from obswire._memory.machine import usable_cpus
from obswire.envs import RayVectorEnv

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux")


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["python", "uv run"])
def test_an_environment_sees_and_leaves_what_it_does_under_spawn(cluster, tmp_path, launcher):
    command = [sys.executable, "probe.py"]
    if launcher == "uv run":
        uv = pytest.importorskip("uv").find_uv_bin()
        command = [uv, "run", "--offline", "--no-project", "--python", *command]
    shutil.copy(Path(__file__).with_name("probe.py"), tmp_path)
    (tmp_path / "checkout").mkdir()
    (tmp_path / "checkout/probed.py").write_text("COPY = 'checkout'")
    (tmp_path / "probed.py").write_text("COPY = 'other'")
    variables = os.environ | {"RAY_ADDRESS": ray.get_runtime_context().gcs_address}
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert ("Pushing file package" in done.stderr) == (launcher == "uv run")
    assert "retries remaining" not in done.stdout + done.stderr

    ours, theirs = json.loads((tmp_path / "report.json").read_text()).values()
    assert theirs["module"] == "checkout" and theirs["left"]["global"] == "never closed"
    for seen in (ours, theirs):
        seen["path"] = [folder for folder in seen["path"] if "ray" not in Path(folder).parts]
        seen["variables"] = {
            name: value
            for name, value in seen["variables"].items()
            if not name.startswith("RAY_") and name != "PYTHONBREAKPOINT"
        }
    if sys.platform == "win32":  # there, what Python reads as it starts is Ray's
        ours["hash"] = theirs["hash"]
    assert ours == theirs


def variable(name):
    return lambda _: os.environ.get(name)


def test_a_runtime_env_comes_before_the_callers_variables(cluster, monkeypatch):
    monkeypatch.setenv("MUJOCO_GL", "glfw")
    monkeypatch.setenv("SECRET", "caller's")
    options = {"runtime_env": {"env_vars": {"MUJOCO_GL": "egl"}}}
    with RayVectorEnv([Counter], actor_options=options) as envs:
        assert envs.call("run", variable("MUJOCO_GL")) == ("egl",)
        assert envs.call("run", variable("SECRET")) == ("caller's",)
        assert "SECRET" not in repr(envs.processes[0].options)
        if sys.platform != "win32":  # a terminal's Ctrl-C may reach workers too
            envs.reset()
            os.kill(envs.processes[0].pid, signal.SIGINT)
            assert envs.step(ones(1))[0] == 1


@pytest.mark.exhaustive
@pytest.mark.own_ray
def test_gpus_a_jobs_variables_and_a_quiet_termination():
    printed = run_program("""
        import os, sys, time, ray
        from envs.samples import Counter
        from envs.test_surroundings import variable
        from obswire.envs import RayVectorEnv
        from support import STORE_SIZE

        sys.stderr = sys.stdout
        os.environ["CUDA_VISIBLE_DEVICES"] = "4,5"
        job = {"env_vars": {"MUJOCO_GL": "egl"}}
        small = {"object_store_memory": STORE_SIZE, "include_dashboard": False}
        ray.init(num_gpus=2, runtime_env=job, **small)
        os.environ["MUJOCO_GL"] = "glfw"
        as_before_2_56 = {"runtime_env": {"env_vars": {"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "1"}}}
        for options, visible in [(as_before_2_56, ["4,5"]), ({"num_gpus": 1}, ["4", "5"])]:
            envs = RayVectorEnv([Counter], actor_options=options)
            assert envs.call("run", variable("CUDA_VISIBLE_DEVICES"))[0] in visible
            assert envs.call("run", variable("MUJOCO_GL")) == ("egl",)
            envs.close(terminate=True)
        time.sleep(2)
    """)
    assert "retries remaining" not in printed


@linux_only
def test_there_are_no_more_workers_than_the_affinity_allows(lent):
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(before)])
    try:
        assert usable_cpus() == 1
        with RayVectorEnv([Counter] * 4) as envs:
            assert envs.num_workers == 1
    finally:
        os.sched_setaffinity(0, before)


@linux_only
@pytest.mark.parametrize(
    ("kind", "files", "expected"),
    [
        ("cgroup2", {"cpu.max": "350000 100000"}, 3),
        ("cgroup2", {"cpu.max": "50000 100000"}, 1),
        ("cgroup2", {"cpu.max": "max 100000"}, 64),
        ("cgroup", {"cpu.cfs_quota_us": "200000", "cpu.cfs_period_us": "100000"}, 2),
        ("cgroup", {"cpu.cfs_quota_us": "-1", "cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_the_quota_of_a_parent_cgroup_counts(tmp_path, monkeypatch, kind, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    files = {f"groups/job/{name}": text for name, text in files.items()}
    files["proc/self/cgroup"] = "0::/job/step" if kind == "cgroup2" else "1:cpu,cpuacct:/job/step"
    files["proc/self/mountinfo"] = f"1 0 0:1 / /groups rw - {kind} {kind} rw,cpu,cpuacct"
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cpus(tmp_path) == expected
