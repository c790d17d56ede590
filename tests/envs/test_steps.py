"""A step is all or nothing, by whichever way it travels; and `apply` and `stats`."""

import contextlib
import itertools
import os
import random
import signal
import sys
import threading
import time

import numpy as np
import psutil
import pytest
from gymnasium.spaces import Text

import obswire as ow
from envs.samples import Counter, Random, Unloadable, assert_same, hang, ones
from obswire._memory import admission
from obswire.envs import EnvStats, RayEnvPool, RayVectorEnv, WorkerStats, _idle_threads, native
from obswire.envs._failures import infos_from

pytestmark = pytest.mark.usefixtures("lent")
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="it needs an interval timer")
INTERRUPTS = [100, pytest.param(1000, marks=pytest.mark.exhaustive)]


def endless():
    return Counter(10**9)


@pytest.fixture(params=["near", "far"])
def where(request):
    if request.param == "far":
        request.getfixturevalue("far")
    return request.param


@pytest.fixture
def interrupt_within():
    """A function that has SIGINT come at a random moment of so many seconds from now."""
    chance = random.Random(0)
    before = signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))
    timer = signal.setitimer(signal.ITIMER_REAL, 0)  # that of pytest-timeout
    yield lambda seconds: signal.setitimer(signal.ITIMER_REAL, 1e-4 + chance.random() * seconds)
    signal.signal(signal.SIGALRM, before)
    signal.setitimer(signal.ITIMER_REAL, *timer)


@posix_only
@pytest.mark.parametrize("count", INTERRUPTS)
def test_ctrl_c_steps_all_or_none(where, interrupt_within, count):
    with RayVectorEnv([endless] * 3, num_workers=2) as envs:
        seen, actions = envs.reset()[0][0, 0], ones(3)
        for _ in range(count):
            with contextlib.suppress(KeyboardInterrupt):
                interrupt_within(0.002)
                while True:
                    seen = envs.step(actions)[0][0, 0]
            counts = envs.step(actions)[0][:, 0].tolist()
            assert counts in ([seen + 1] * 3, [seen + 2] * 3)
            seen = counts[0]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@posix_only
@pytest.mark.parametrize("count", INTERRUPTS)
def test_ctrl_c_loses_no_result_of_a_pool(where, interrupt_within, count):
    with RayEnvPool([endless] * 4, 2, num_workers=2) as pool:
        pool.async_reset()
        results, actions, unsent = [], ones(2), None
        for _ in range(count):
            with contextlib.suppress(KeyboardInterrupt):
                interrupt_within(0.002)
                while True:
                    if unsent is None:
                        unsent = pool.recv(timeout=30)
                        results += [unsent]
                    pool.send(actions, unsent[4]["env_id"])
                    unsent = None
            if unsent is not None:
                ids = unsent[4]["env_id"].tolist()
                refusals = [is_refused(pool, env) for env in ids]
                assert refusals in ([True, True], [False, False])
                unsent = None
    for env in range(4):
        stream = np.concatenate([obs[info["env_id"] == env, 0] for obs, *_, info in results])
        assert stream.tolist() == list(range(len(stream))) and len(stream) > 1


def is_refused(pool, env):
    try:
        pool.send(ones(1), [env])
    except ValueError:
        return True
    return False


@posix_only
def test_a_second_ctrl_c_is_not_held_back():
    class Stubborn:
        def __reduce__(self):
            signal.raise_signal(signal.SIGINT)
            passed.append(1)
            signal.raise_signal(signal.SIGINT)
            hang()

    passed = []
    with RayVectorEnv([Counter]) as envs:
        with pytest.raises(KeyboardInterrupt):
            envs.set_attr("gravity", Stubborn())
        assert passed == [1] and envs.get_attr("gravity") == (0,)


@pytest.mark.parametrize("pooled", [False, True])
def test_an_action_that_cannot_be_pickled_steps_nothing(where, pooled):
    env_fns = [lambda: Random(Text(3), Text(3))] * 2
    make = (lambda *a, **k: RayEnvPool(*a, 2, **k)) if pooled else RayVectorEnv
    with make(env_fns, num_workers=2) as envs:
        ids = [[0, 1]] * pooled
        (envs.async_reset(), envs.recv()) if pooled else envs.reset()
        before = envs.apply(lambda env: env.np_random.bit_generator.state)
        with pytest.raises(TypeError, match="pickle"):
            envs.step(("a", threading.Lock()), *ids)
        assert envs.apply(lambda env: env.np_random.bit_generator.state) == before
        envs.step(("a", "b"), *ids)
        with pytest.raises(ZeroDivisionError):  # and one that cannot be loaded kills no worker
            envs.step((Unloadable(), Unloadable()), *ids)
        assert len(envs.apply(lambda _: os.getpid())) == 2


def test_a_plain_step_sends_no_message_and_larger_ones_arrive_whole():
    def echo(env):
        env.step = lambda action: (env.count, 0.0, False, False, {"action": action})

    with RayVectorEnv([endless] * 3, num_workers=2) as envs:
        envs.reset()
        envs.apply(echo)
        replies = envs._group.links.replies
        wide = np.arange(3 * 40_000).reshape(3, -1)
        wide.flags.writeable = False
        for actions, messages in [
            (ones(3), 0),
            (wide[:, :6:2].astype(np.int8), 0),
            (wide[:, :3].astype(">f4"), 0),
            (wide[:, :1000], 2),
            (wide, 2),
        ]:
            before = replies.stats().sent
            echoed = envs.step(actions)[4]["action"]
            assert echoed.dtype.name == actions.dtype.name and (echoed == actions).all()
            assert replies.stats().sent - before == messages


def test_without_room_for_a_table_steps_go_as_messages(monkeypatch):
    def refuse(*_):
        raise ow.CapacityError("full")

    monkeypatch.setattr(admission, "allocate", refuse)
    with RayVectorEnv([endless] * 3, num_workers=2) as envs:
        envs.reset()
        assert envs.step(ones(3))[0].tolist() == [[1]] * 3


@posix_only
def test_a_forked_child_is_refused():
    with RayVectorEnv([endless]) as envs:
        envs.reset()
        if (child := os.fork()) == 0:
            try:
                envs.step_async(ones(1))
            finally:
                os._exit("forked" in str(sys.exception()))
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1
        assert envs.step(ones(1))[0] == 1


def test_workers_at_the_table_and_elsewhere_step_together(monkeypatch):
    from obswire.envs._links import WorkerLinks

    answers = iter([True, False, True, True, False, False, True])  # the far one is asked twice
    monkeypatch.setattr(WorkerLinks, "is_near", lambda self, node: next(answers))
    with RayVectorEnv([endless] * 4, num_workers=3) as envs:
        assert [worker.is_seated for worker in envs.processes] == [True, True, False, True]
        envs.reset()
        envs.apply(lambda env, count: env.count.fill(count), [10, 20, 30, 40])
        obs, reward, *_, info = envs.step(np.arange(4, dtype="f4")[:, None])
        assert obs.tolist() == info["count"].tolist() == [[11], [21], [31], [41]]
        assert reward.tolist() == [0, 2, 4, 6]


def test_apply_is_map_and_stats_add_up(where):
    with RayVectorEnv([endless] * 3, num_workers=2) as envs:
        assert "no steps" in str(envs.stats())
        assert envs.apply(lambda env, a, b: (env.gravity, a, b), "abc", iter(range(3))) == [
            (0, "a", 0),
            (0, "b", 1),
            (0, "c", 2),
        ]
        with pytest.raises(ValueError, match="Column 1 has 2 values for 3"):
            envs.apply(setattr, ["gravity"] * 3, [1, 2], [1, 2, 3])
        with pytest.raises(TypeError, match="takes a function"):
            envs.apply("render")
        envs.reset()
        envs.set_attr("on_step", [None, None, lambda _: time.sleep(0.05)])
        envs.step(ones(3)), envs.step(ones(3))
        stats = envs.stats()
    assert (stats.steps, stats.restarts) == (6, 0) and envs.stats().workers == stats.workers
    assert [worker.envs for worker in stats.workers] == [range(2), range(2, 3)]
    assert 0.09 < stats.workers[1].env_seconds < stats.caller_seconds < stats.seconds
    assert sum(worker.share for worker in stats.workers) == pytest.approx(1)


@pytest.mark.parametrize(
    ("steps", "seconds", "caller", "times", "words"),
    [
        (8000, 9, 3, (1, 1), "keep `SyncVectorEnv`"),
        (8000, 2, 1, (1, 1), "2.0 times as fast"),
        (8000, 9, 1, (1, 1), "rest of the program"),
        (80, 2, 1, (1, 1), "larger `num_workers`"),
        (8000, 9, 5, (1, 5), "environments 4 to 7 does the most"),
    ],
)
def test_the_advice(steps, seconds, caller, times, words):
    shares = zip([range(4), range(4, 8)], times, strict=True)
    workers = tuple(WorkerStats(envs, "node", each, each / sum(times)) for envs, each in shares)
    assert words in str(EnvStats(steps, seconds, sum(times), caller, 0, workers))


@pytest.mark.parametrize(
    ("others_busy", "period_in_team", "share_in_team"),
    [(False, 0.5, (0, 0)), (True, 0.5, (0.95, 1)), (True, 2, (0.001, 0.1))],
)
def test_idle_threads_wait_with_the_caller_only_if_that_helps(
    monkeypatch, others_busy, period_in_team, share_in_team
):
    class Clock:
        now = 0.0
        perf_counter = staticmethod(lambda: Clock.now)
        process_time = staticmethod(lambda: Clock.now * others_busy)
        thread_time = staticmethod(lambda: 0)

    monkeypatch.setattr(_idle_threads, "time", Clock)
    monkeypatch.setattr(_idle_threads, "_teams", lambda: [(1, 0)])
    teams, in_team = _idle_threads.teams_to_wait_in(), 0
    for _ in range(10_000):
        in_team += (team := next(teams)[0])
        Clock.now += 0.001 * (period_in_team if team else 1)
    assert share_in_team[0] <= in_team / 10_000 <= share_in_team[1]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have other libraries")
def test_waiting_in_the_teams_of_torch_and_numpy_changes_no_result_and_no_setting():
    torch = pytest.importorskip("torch")
    threads, values, matrix = torch.get_num_threads(), torch.rand(10**6), np.random.rand(200, 200)
    if threads == 1:
        pytest.skip("torch has only one thread")
    total, square, teams = values.sum(), matrix @ matrix, _idle_threads._teams()
    assert {count > 0 for _, count in teams} == {False, True}
    with RayVectorEnv([endless] * 2, num_workers=2) as envs:
        envs.reset()
        envs._group.table._teams = itertools.cycle(teams)
        for count in range(1, 20):
            assert envs.step(ones(2))[0].tolist() == [[count]] * 2
            assert values.sum() == total and (matrix @ matrix == square).all()
    assert torch.get_num_threads() == threads


@pytest.mark.skipif(sys.platform != "linux", reason="workers move only on Linux")
def test_a_second_worker_on_one_cpu_moves_and_keeps_its_affinity():
    if len(allowed := os.sched_getaffinity(0)) == 1:
        pytest.skip("there is no other CPU")
    memory = np.zeros(native.Barrier.size_for(2, 64, 64), np.uint8)
    barrier, cpu = native.Barrier(memory, 2, 64, 64, 0, True), min(allowed)
    os.sched_setaffinity(0, {cpu})
    try:
        assert barrier.claim_cpu(5) and barrier.claim_cpu(5)  # the caller waits in no team
        barrier.wait_for_all(0, 0, run_in_team=1)  # which is not called, since nobody is seated
        assert [barrier.claim_cpu(serial) for serial in (5, 5, 6)] == [True, False, True]
    finally:
        os.sched_setaffinity(0, allowed)
    assert barrier.claimed_cpus(7) == {cpu} and barrier.claimed_cpus(8) == set()
    _idle_threads.move_away_from({cpu})
    assert psutil.Process().cpu_num() != cpu and os.sched_getaffinity(0) == allowed


def test_infos_of_numbers_keep_their_types_and_bits_and_others_are_left_to_pickle():
    class Own(np.float64):
        pass

    numbers = [np.dtype(code).type(1) for code in "?bBhHiIlLqQefdFD"]
    numbers += [np.float32("nan"), np.float64(-0.0), -0.0, 2**70, True]
    infos = [(3, {f"é{index}": each for index, each in enumerate(numbers)}, None), (4, {}, None)]
    assert_same(infos_from(range(5), native.pack_numbers(infos)), infos)
    for other in (Own(1), np.timedelta64(1, "s"), np.str_("a"), b"a", 1j, np.zeros(()), None):
        assert native.pack_numbers([(0, {"a": other}, None)]) is None
    assert native.pack_numbers([(0, {1: 1}, None)]) is None
    assert native.pack_numbers([(0, {}, (1, {}))]) is None
