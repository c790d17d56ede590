"""`obswire doctor`, with and without a cluster."""

import argparse
import json
import os
import socket
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import ray
from machines import LINUX, MACOS, WINDOWS, free
from support import STORE_SIZE, MiB, eventually, run_python

import obswire as ow
from obswire import _ray
from obswire._cli import doctor as command


@pytest.fixture
def doctor(capsys):
    """Run the command, check its status, and return what it printed, parsed if it is JSON."""

    def run(*argv, status=0):
        parser = argparse.ArgumentParser()
        command.add_arguments(parser)
        assert command.run(parser.parse_args(argv)) == status
        printed = capsys.readouterr().out
        return json.loads(printed) if "--json" in argv else " ".join(printed.split())

    return run


@pytest.fixture
def no_ray(monkeypatch):
    """A roomy machine on which no Ray runs, and none may be started or joined."""
    monkeypatch.setattr(command, "measure_machine", lambda: LINUX)
    monkeypatch.setattr(_ray, "running_clusters", list)
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.setattr(ray, "init", lambda *_, **__: pytest.fail("ray.init was called"))


@pytest.mark.parametrize("setting", ["", "auto", "local"])
def test_without_a_ray_it_starts_none_and_plans_a_new_store(doctor, no_ray, monkeypatch, setting):
    monkeypatch.setenv("RAY_ADDRESS", setting)
    report = doctor("--json", "--trial-size", "500MiB")
    assert report["safe_store_size"] == 3072 * MiB
    assert (report["room"]["trial_size"], report["room"]["trials"]) == (500 * MiB, 3)
    assert (report["cluster"], report["nodes"], report["findings"]) == (None, {}, [])


@pytest.mark.parametrize(
    ("machine", "phrases"),
    [
        (LINUX, ["7 of 256.0 MiB each", "No running Ray", "No problems found"]),
        (MACOS, ["store cap", "2,147,483,648 bytes"]),
        (replace(LINUX, cgroup=free(1000 * MiB)), ["314,572,800 bytes", "docker run --memory"]),
        (replace(WINDOWS, commit=free(1000 * MiB)), ["314,572,800 bytes", "page file"]),
        (replace(LINUX, memory=free(MiB)), ["too little to start Ray"]),
    ],
)
def test_sizes_follow_the_real_limit_and_the_fix_is_named(
    doctor, no_ray, monkeypatch, machine, phrases
):
    monkeypatch.setattr(command, "measure_machine", lambda: machine)
    printed = doctor()
    assert [phrase for phrase in phrases if phrase not in printed] == []


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux keeps the store in /dev/shm")
def test_a_real_dev_shm_of_64_mb():
    mount = 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"'
    container = ["env", "unshare", "--mount", "sh", "-c", mount, "sh"]
    if subprocess.run([*container, "true"], capture_output=True).returncode:
        pytest.skip("this user may not make a mount namespace")
    command = [sys.executable, "-m", "obswire", "doctor", "--address", "local", "--json"]
    report = json.loads(subprocess.check_output([*container, *command]))
    assert report["machine"]["shm"]["total"] == 64 * MiB
    assert report["safe_store_size"] == 75 * MiB
    assert any("--shm-size" in finding["fix"] for finding in report["findings"])


def test_a_trial_that_does_not_fit_is_explained(doctor, no_ray):
    printed = doctor("--trial-size", "2GiB")
    assert "0 of 2.0 GiB each" in printed
    assert "object_store_memory" in printed


@pytest.mark.parametrize(("size", "words"), [("lots", "not a size"), ("100", "at least 65,536")])
def test_a_bad_trial_size(doctor, capsys, size, words):
    with pytest.raises(SystemExit):
        doctor("--trial-size", size)
    assert words in capsys.readouterr().err


def test_an_address_where_nothing_listens(doctor, no_ray):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        assert f"nothing answers at {address}" in doctor("--address", address, status=1)


@pytest.mark.parametrize("address", ["nonsense", "http://127.0.0.1:1", ":1", "127.0.0.1:port"])
def test_what_is_no_address(doctor, no_ray, address):
    assert "is neither HOST:PORT" in doctor("--address", address, status=1)


def test_several_clusters_are_listed_and_none_is_joined(doctor, no_ray, monkeypatch):
    monkeypatch.setattr(_ray, "running_clusters", lambda: ["127.0.0.1:1", "127.0.0.1:2"])
    printed = doctor()
    assert "127.0.0.1:1, 127.0.0.1:2" in printed
    assert "--address" in printed


def test_a_running_cluster_is_found(cluster):
    assert ray.get_runtime_context().gcs_address in _ray.running_clusters()


def test_each_live_channel_is_shown_with_who_holds_what(cluster, doctor):
    eventually(lambda: ow.safe_capacity() > 50 * MiB)
    address = ray.get_runtime_context().gcs_address
    with ow.Channel("25MiB") as channel:
        channel.send(np.zeros(MiB, np.uint8))
        with channel.receive():
            command = ["doctor", "--address", address, "--trial-size", "10MiB", "--json"]
            report = json.loads(run_python("-m", "obswire", *command))
            printed = doctor()
    assert ray.is_initialized()

    (node,) = report["nodes"].values()
    # A small channel of an earlier test may not have ended yet.
    (arena,) = [each for each in node["facts"]["arenas"] if each["capacity"] == 25 * MiB]
    assert node["facts"]["store"]["size"] == STORE_SIZE
    assert node["room"]["trials"] == 3
    assert os.getpid() in arena["holders"]
    assert report["channels"][arena["name"]]["held_bytes"] >= MiB
    assert str(os.getpid()) in printed.partition(f"Channel {arena['name']}")[2]
