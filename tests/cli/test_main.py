"""The `obswire` command, and its demo."""

import contextlib
import importlib.metadata
import re
import sys

import numpy as np
import pytest
import ray
from support import STORE_SIZE, run_program, run_python

import obswire as ow
from obswire._cli import doctor, main
from obswire._cli.demo import command, vector
from obswire._cli.demo.game import Learner, Player, make_env
from obswire._cli.demo.runs import Result


@pytest.fixture
def demo_extra():
    for name in ("ale_py", "gymnasium", "tqdm"):
        pytest.importorskip(name)


@pytest.fixture
def refusal(capsys, monkeypatch):
    """Run a command that must fail without starting Ray, and return its one line."""
    monkeypatch.setattr(ray, "init", lambda *_, **__: pytest.fail("ray.init was called"))

    def run(*argv, status=1):
        with pytest.raises(SystemExit) as ending:
            sys.exit(main.main(argv))
        assert ending.value.code == status
        (line,) = capsys.readouterr().err.splitlines()
        return line

    return run


def test_version(capsys, monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", {"obswire": "1.2.3"}.get)
    with pytest.raises(SystemExit, match="0"):
        main.main(["--version"])
    assert capsys.readouterr().out == "obswire 1.2.3\n"


def test_doctor_runs_as_a_module():
    assert "safe store size" in run_python("-m", "obswire", "doctor", "--address", "local")


@pytest.mark.parametrize(
    ("argv", "phrase"),
    [
        ([], "required: {demo,doctor}"),
        (["dmeo"], "invalid choice"),
        (["demo", "--steps", "0"], "--steps: '0' is not a whole number of at least 1"),
        (["demo", "--actors", "two"], "--actors: 'two' is not a whole number"),
        (["demo", "--store-size", "big"], "'big' is not a size"),
        (["demo", "--store-size", "10MiB"], "smallest store is 78,643,200 bytes"),
    ],
)
def test_bad_arguments_get_one_line(refusal, argv, phrase):
    assert phrase in refusal(*argv, status=2)


@pytest.mark.parametrize(
    ("argv", "phrase"),
    [
        (["--env", "ALE/MrPacman-v5"], "--env ALE/MrPacman-v5 could not be made"),
        (["--env", "no_such_module:Game-v0"], "could not be made"),
        (["--env", "Blackjack-v1"], "observes a Tuple space"),
        (["--store-size", "100TiB"], "is the most that is safe here"),
        (["--keep", "--steps", "1000000000"], "leave out --keep"),
        (["--actors", "1000000"], "lower --actors"),
        (["--service", "--actors", "1", "--env", "Pendulum-v1"], "no discrete actions"),
    ],
)
def test_a_demo_that_cannot_work_is_refused_before_ray_starts(demo_extra, refusal, argv, phrase):
    assert phrase in refusal("demo", *argv)


def test_a_missing_extra_is_named(refusal, monkeypatch):
    monkeypatch.setitem(sys.modules, "ale_py", None)
    assert re.search(r"`demo` extra.*ale_py.*pip install", refusal("demo"))


def test_a_ray_that_does_not_start_gets_one_line(demo_extra, refusal, monkeypatch):
    def fail(*_, **__):
        raise Exception("timed out")

    monkeypatch.setattr(ray, "init", fail)
    monkeypatch.setattr(ray, "shutdown", lambda: None)  # the shared cluster may be up
    assert refusal("demo") == "obswire demo: Ray did not start: timed out"


def test_the_command_imports_nothing_optional():
    loaded = run_program("import sys, obswire._cli.main; print(*sys.modules)").split()
    assert not {"ale_py", "gymnasium", "torch"} & set(loaded)


def failed_actor():
    cause = ow.TooLarge("too\n  large")
    broken = ow.Broken("A task failed")
    broken.__cause__ = ray.exceptions.RayTaskError("play", "Traceback\n  File", cause)
    return broken


@pytest.mark.parametrize(
    ("error", "status", "line"),
    [
        (failed_actor(), 1, "too large"),
        (OSError("disk full"), 1, "disk full"),
        (KeyboardInterrupt(), 130, "interrupted"),
    ],
)
def test_a_failure_is_one_line(refusal, monkeypatch, error, status, line):
    def fail(_):
        raise error

    monkeypatch.setattr(doctor, "run", fail)
    assert refusal("doctor", status=status) == f"obswire doctor: {line}"


@pytest.mark.parametrize("keep", [False, True])
def test_the_learner_notices_one_changed_bit(demo_extra, keep):
    player, learner = Player("ALE/MsPacman-v5", seed=0), Learner(keep, lambda: None)
    for damaged in (None, "obs", "next_obs", None):
        step = player.step()
        if damaged:
            step[damaged] = step[damaged].copy()
            step[damaged][100, 80, 1] ^= 1
        learner.take(step)
    assert learner.count_intact() == 2


def test_a_kept_frame_that_changes_later_is_noticed(demo_extra):
    step, learner = Player("CartPole-v1", seed=0).step(), Learner(True, lambda: None)
    learner.take(step)
    step["obs"] += 1
    assert learner.count_intact() == 0


def test_every_run_plays_the_same_games(demo_extra):
    player = Player("CartPole-v1", seed=3)
    first = [player.step() for _ in range(200)]
    player.restart()
    assert any(step["done"] for step in first)
    np.testing.assert_equal([player.step() for _ in range(200)], first)


@pytest.mark.parametrize("steps", [20, 21])
def test_the_vector_demo_compares_the_results(demo_extra, monkeypatch, capsys, steps):
    def play(name, steps):
        return vector.play(name, SyncVectorEnv([lambda: make_env("CartPole-v1")] * 2), 1, steps)

    from gymnasium.vector import SyncVectorEnv

    monkeypatch.setattr(command, "_own_ray", lambda *_, **__: contextlib.nullcontext())
    monkeypatch.setattr(vector, "on_gymnasium", lambda *given: [play("sync", given[2])])
    monkeypatch.setattr(vector, "on_ray", lambda *_: play("ray", steps))
    assert main.main(["demo", "--vector", "--steps", "40", "--actors", "2"]) == (steps != 20)
    assert ("gave different results" in capsys.readouterr().err) == (steps != 20)


def test_damage_fails_the_demo(demo_extra, refusal, monkeypatch):
    results = [Result(name, 1.0, intact, 0, []) for name, intact in (("", None), ("obswire", 9))]
    monkeypatch.setattr(command, "_compare", lambda _: results)
    assert "only 9 of 10 steps arrived intact on obswire" in refusal("demo", "--steps", "10")


@pytest.mark.slow
@pytest.mark.own_ray
def test_the_demo_keeps_more_than_its_store_holds_on_a_ray_of_its_own(demo_extra, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "not an address")
    printed = run_python("-m", "obswire", "demo", "--steps", 601, "--actors", 2, "--keep")
    assert STORE_SIZE < 601 * 2 * 210 * 160 * 3
    assert re.search(r"^no sending +[\d,]+$", printed, re.M)
    peak = re.search(r"^obswire .*% .* ([\d.]+) MiB +601  none$", printed, re.M)[1]
    assert float(peak) < 18  # the channel's limit, and the smaller arenas that kept frames pin
    assert re.search(r"^plain Ray .*% .* 601  none$", printed, re.M)


@pytest.mark.slow
@pytest.mark.own_ray
def test_the_service_demo_gives_the_same_actions_as_plain_ray(demo_extra):
    printed = run_python("-m", "obswire", "demo", "--service", "--steps", 400, "--actors", 2)
    assert re.search(r"^obswire +[\d,]+ +[\d.]+x +[12]\.\d$", printed, re.M)
    assert "same actions in both runs" in printed


@pytest.mark.slow
@pytest.mark.own_ray
@pytest.mark.exhaustive
def test_the_vector_demo_on_a_ray_of_its_own(demo_extra):
    printed = run_python("-m", "obswire", "demo", "--vector", "--steps", 300, "--actors", 3)
    assert re.search(r"^RayVectorEnv +[\d,]+ +[\d.]+x +[123]$", printed, re.M)
    assert "All three gave the same rewards" in printed


@pytest.mark.slow
@pytest.mark.own_ray
@pytest.mark.skipif(sys.platform == "win32", reason="a fallback can end the raylet")
def test_a_real_spill_and_fallback_are_reported():
    program = """
        import numpy as np, ray
        from obswire._cli.demo.store import StoreWatch
        from support import MiB, eventually

        ray.init("local", num_cpus=0, object_store_memory=75 * MiB, include_dashboard=False)
        watch = StoreWatch()
        assert watch.overflows() == []
        refs = [ray.put(np.zeros(40 * MiB, "u1")) for _ in range(2)]
        eventually(lambda: "spilled" in watch.overflows())
        views = ray.get(refs)
        watch.sample()
        assert watch.peak > 80 * MiB, watch.peak
        assert StoreWatch().overflows() == []
        print("overflows:", watch.overflows())
    """
    assert "overflows: ['spilled', 'fell back']" in run_program(program)
