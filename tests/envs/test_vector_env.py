"""RayVectorEnv and make_vec, as programs use and misuse them."""

import dataclasses
import functools
import multiprocessing
import sys
import threading
import traceback
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError, NoAsyncCallError
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from support import eventually

import obswire as ow
from envs.samples import Counter, Random, Unloadable, assert_same, closes_in, ones, wait_for
from obswire.envs import RayVectorEnv, make_vec

pytestmark = pytest.mark.usefixtures("lent")


@pytest.fixture
def envs():
    with RayVectorEnv([lambda: gym.Wrapper(Counter())] * 3, num_workers=2) as made:
        made.reset(seed=0)
        yield made


@pytest.mark.parametrize("copy", [True, False])
def test_results_keep_their_values_and_actions_are_left_alone(copy):
    actions = ones(3)
    with RayVectorEnv([Counter] * 3, copy=copy, num_workers=2) as envs:
        envs.reset()
        steps = [envs.step(actions) for _ in range(400)]
    assert [obs[2, 0] for obs, *_ in steps] == [1, 2, 3, 0] * 100
    assert [info["count"][2, 0] for *_, info in steps] == [1, 2, 3, 0] * 100
    assert steps[0][1].tolist() == [2, 2, 2] and (actions == 1).all()


def test_final_obs_is_not_the_first_of_the_next_episode():
    with RayVectorEnv([lambda: Counter(1)] * 2, autoreset_mode="SameStep", num_workers=1) as envs:
        envs.reset()
        obs, *_, info = envs.step(ones(2))
    assert (obs[1], info["count"][1]) == (0, 0)
    assert (info["final_obs"][1], info["final_info"]["count"][1]) == (1, 1)


def test_a_mask_that_selects_nothing_on_one_worker(envs):
    envs.step(ones(3))
    options = {"reset_mask": np.array([False, False, True])}
    obs, info = envs.reset(options=options)
    assert obs[:, 0].tolist() == [1, 1, 0] and "reset_mask" in options
    assert info["_count"].tolist() == [False, False, True]


def test_seeds_may_be_numpys(envs):
    envs.reset(seed=np.int64(5))
    assert envs.np_random_seed == (5, 6, 7)
    envs.reset(seed=np.array([9, 8, 7]))
    assert envs.np_random_seed == (9, 8, 7)


@pytest.mark.parametrize(
    "misuse",
    [
        lambda envs: envs.reset(seed=[1, 2]),
        lambda envs: envs.reset(options={"reset_mask": [True] * 3}),
        lambda envs: envs.reset(options={"reset_mask": np.ones(2, bool)}),
        lambda envs: envs.reset(options={"reset_mask": np.ones(3)}),
        lambda envs: envs.reset(options={"reset_mask": np.zeros(3, bool)}),
        lambda envs: envs.set_attr("gravity", [1, 2]),
    ],
)
def test_bad_arguments_raise_what_gymnasium_does(envs, misuse):
    with pytest.raises((AssertionError, TypeError, ValueError)) as theirs:
        misuse(SyncVectorEnv([Counter] * 3))
    with pytest.raises(theirs.type):
        misuse(envs)
    assert envs.step(ones(3))[0].tolist() == [[1]] * 3


@pytest.mark.parametrize("actions", [ones(2), ones(4), list(ones(2))])
def test_a_wrong_number_of_actions_steps_nothing(envs, actions):
    with pytest.raises(ValueError, match=f"has {len(actions)} rows, but 3 are needed"):
        envs.step(actions)
    assert envs.step(list(ones(3)))[0].tolist() == [[1]] * 3


def test_a_wrong_number_of_actions_under_a_key_is_named():
    space = spaces.Dict(a=spaces.Discrete(2), b=spaces.Discrete(2))
    with RayVectorEnv([lambda: Random(space, space)] * 2, num_workers=1) as envs:
        envs.reset()
        with pytest.raises(ow.ShapeError, match=r"actions\['b'\] has 3 rows"):
            envs.step({"a": [0, 1], "b": np.zeros(3, int)})


def test_calls_out_of_turn(envs):
    for wait in (envs.step_wait, envs.reset_wait, envs.call_wait):
        with pytest.raises(NoAsyncCallError):
            wait()
    envs.step_async(ones(3))
    uses = [envs.reset, envs.render, lambda: envs.step(ones(3)), lambda: envs.set_attr("a", 1)]
    for use in uses:
        with pytest.raises(AlreadyPendingCallError):
            use()
    assert envs.step_wait()[0].tolist() == [[1]] * 3
    envs.close()
    for use in [*uses, envs.step_wait]:
        with pytest.raises(ClosedEnvironmentError):
            use()


def test_attributes_reach_under_wrappers(envs):
    envs.set_attr("gravity", [1, 2, 3])
    assert envs.call("run", lambda inner: inner.gravity) == envs.get_attr("gravity") == (1, 2, 3)
    envs.set_attr("gravity", {"seen": []})
    assert (
        envs.call("run", lambda e: e.gravity["seen"].append(1) or len(e.gravity["seen"]))
        == (1,) * 3
    )
    assert_same(envs.render(), (np.zeros((2, 2, 3), np.uint8),) * 3)
    assert [worker.pid for worker in envs.processes] == list(envs.call("pid"))
    assert isinstance(envs, AsyncVectorEnv) and envs.render_mode == "rgb_array"
    with pytest.raises(ValueError, match="Use `step` directly"):
        envs.call("step", 0)


def test_a_failed_call_leaves_the_environments_going(envs):
    envs.call("run", lambda env: setattr(env, "lock", threading.Lock()))
    with pytest.raises(TypeError, match="pickle"):
        envs.get_attr("lock")
    with pytest.raises(AttributeError, match="nothing"):
        envs.get_attr("nothing")
    with pytest.raises(TypeError, match="pickle"):
        envs.set_attr("lock", threading.Lock())
    assert envs.step(ones(3))[0].tolist() == [[1]] * 3


class NeedsTwo(Exception):
    def __init__(self, what, why):
        super().__init__(f"{what} because {why}")


class Formats(Exception):
    def __init__(self, what):
        super().__init__(f"no {what}")


def with_a_lock():
    error = KeyError("held")
    error.lock = threading.Lock()
    return error


@pytest.mark.parametrize(
    "make",
    [lambda: OSError(2, "gone"), lambda: NeedsTwo("it", "so"), lambda: Formats("way"), with_a_lock],
)
def test_an_exception_keeps_its_type_traceback_and_index(envs, make):
    def explode(_):
        raise make()

    envs.set_attr("on_step", [None, explode, explode])
    with pytest.raises(type(make())) as caught:
        envs.step(ones(3))
    assert str(make()) in str(caught.value) and "no no" not in str(caught.value)
    printed = "".join(traceback.format_exception(caught.value))
    assert caught.value.env_index == 1 and "environment 1" in printed and "in explode" in printed
    envs.set_attr("on_step", None)
    assert envs.step(ones(3))[0].tolist() == [[2]] * 3


class Unprintable(Exception):
    def __str__(self):
        raise ValueError

    __repr__ = __str__


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    reason: str


@pytest.mark.parametrize(
    ("make", "kind"), [(Unprintable, Unprintable), (lambda: Frozen("cold"), RuntimeError)]
)
def test_an_exception_that_cannot_be_printed_or_annotated(envs, make, kind):
    def explode(_):
        raise make()

    envs.set_attr("on_step", [None, None, explode])
    with pytest.raises(kind) as caught:
        envs.step(ones(3))
    assert caught.value.env_index == 2 and envs.get_attr("length") == (3, 3, 3)


def inside_itself(info):
    info["one"] = info["other"] = info
    return info


@pytest.mark.parametrize(
    ("spoil", "kind", "words"),
    [
        (lambda step: (np.zeros(2, "f4"), *step[1:]), ow.ShapeError, r"\(2,\).* has \(1,\)"),
        (lambda step: (np.zeros(1, complex), *step[1:]), TypeError, "cast"),
        (lambda step: (*step[:4], inside_itself({})), ValueError, "contains itself"),
        (lambda step: (*step[:4], {"a": inside_itself(OrderedDict())}), RecursionError, ""),
        (lambda step: (*step[:4], {"count": np.ones(5)}), ValueError, "broadcast"),
        (lambda step: (*step[:4], {"a": Unloadable()}), ZeroDivisionError, ""),
        (lambda step: step[:4], ValueError, "unpack"),
        (lambda step: (step[0], "much", *step[2:]), ValueError, "much"),
        (lambda step: (*step[:4], None), TypeError, "must be a dict"),
        (lambda step: (*step[:4], {"lock": threading.Lock()}), TypeError, "pickle"),
        (lambda step: (*step[:4], {"f": lambda x=threading.Lock(): x}), TypeError, "pickle"),  # noqa: B008
    ],
)
def test_a_result_that_does_not_fit_names_its_environment(envs, spoil, kind, words):
    envs.set_attr("on_step", [None, spoil, None])
    with pytest.raises(kind, match=f"(?s){words}.*environment(s 0 to)? 1"):
        envs.step(ones(3))
    assert envs.get_attr("length") == (3, 3, 3)


@pytest.mark.parametrize(
    ("space", "taken", "refused"),
    [
        (spaces.Box(0, 255, (2,), np.uint8), np.array([0, 255]), np.array([0, 256])),
        (spaces.Box(0, 255, (2,), np.uint8), [1.0, 2.0], [1.0, np.nan]),
        (spaces.Box(0, 9, (1,)), 7, [7, 7]),
        (spaces.Box(0, 9, (2, 3)), np.arange(6), np.arange(6).reshape(3, 2)),
        (spaces.Discrete(9), np.array([7.0]), 7.5),
        (spaces.MultiBinary(2), [1.0, 0.0], ["1", "0"]),
    ],
)
def test_an_observation_is_taken_if_no_value_changes(space, taken, refused):
    class Given(gym.Env):
        observation_space = action_space = space

        def reset(self, *, seed=None, options=None):
            return options["obs"], {}

    with RayVectorEnv([Given]) as envs:
        expected = np.reshape(taken, (1, *space.shape)).astype(space.dtype)
        assert_same(envs.reset(options={"obs": taken})[0], expected)
        with pytest.raises((TypeError, ow.ShapeError), match=r"(?s)observation.*environment 0"):
            envs.reset(options={"obs": refused})


def test_a_class_in_an_info_or_an_error_stays_as_the_caller_has_it(envs):
    @dataclasses.dataclass
    class Outcome(Exception):
        level = 1

    def explode(_):
        raise Outcome

    envs.set_attr("on_step", lambda step: (*step[:4], {"outcome": Outcome()}))
    envs.set_attr("gravity", explode)
    Outcome.level = 2
    assert type(envs.step(ones(3))[4]["outcome"][0]) is Outcome
    with pytest.raises(Outcome):
        envs.call("gravity", None)
    assert Outcome.level == 2


def test_a_second_thread_is_refused_but_may_close(envs, tmp_path):
    envs.set_attr("on_step", lambda _: (tmp_path / "in").touch() or wait_for(tmp_path / "go")(_))
    with ThreadPoolExecutor() as threads:
        stepping = threads.submit(envs.step, ones(3))
        eventually((tmp_path / "in").exists)
        for use in (envs.reset, envs.step_wait, envs.render, lambda: envs.step(ones(3))):
            with pytest.raises(RuntimeError, match="Another thread"):
                use()
        (tmp_path / "go").touch()
        assert stepping.result()[0].tolist() == [[1]] * 3
        envs.step_async(ones(3))  # threads may take turns
        assert threads.submit(envs.step_wait).result()[0].tolist() == [[2]] * 3
        for name in ("in", "go"):
            (tmp_path / name).unlink()
        stepping = threads.submit(envs.step, ones(3))
        eventually((tmp_path / "in").exists)
        closing = threads.submit(envs.close)
        with pytest.raises(ClosedEnvironmentError):
            stepping.result()
        (tmp_path / "go").touch()
        closing.result()


def test_a_bad_action_names_its_environment():
    with make_vec("CartPole-v1", 3, vector_kwargs={"num_workers": 2}) as envs:
        envs.reset()
        with pytest.raises(AssertionError, match=r"(?s)invalid.*environment 2"):
            envs.step(np.array([0, 1, 7]))


def test_stepping_past_the_end_without_autoreset():
    with RayVectorEnv([lambda: Counter(1)], autoreset_mode=AutoresetMode.DISABLED) as envs:
        envs.reset()
        envs.step(ones(1))
        with pytest.raises(AssertionError, match="autoreset is disabled"):
            envs.step(ones(1))


@pytest.mark.parametrize("where", ["near", "far"])
def test_a_late_reply_is_not_taken_for_the_next(request, tmp_path, where):
    if where == "far":
        request.getfixturevalue("far")
    with RayVectorEnv([lambda: Counter(9)] * 3, num_workers=2) as envs:
        envs.reset()
        envs.set_attr("on_step", [None, None, wait_for(tmp_path / "go")])
        for _ in range(3):
            envs.step_async(ones(3))
            with pytest.raises(multiprocessing.TimeoutError, match="environment 2"):
                envs.step_wait(timeout=0.01)
        (tmp_path / "go").touch()
        assert envs.step(ones(3))[0].tolist() == [[4]] * 3


def test_each_environment_is_closed_once_even_if_one_raises(tmp_path):
    envs = RayVectorEnv([lambda: Counter(log=tmp_path)] * 4, num_workers=2)
    envs.set_attr("on_close", [lambda: 1 / 0, None, None, None])
    envs.reset_async()
    with pytest.warns(match="pending"), pytest.raises(ZeroDivisionError, match="environment 0"):
        envs.close()
    envs.close()
    assert envs.closed and closes_in(tmp_path) == 4


SHARED = Counter()


def the_shared_one():
    return SHARED


@pytest.mark.parametrize(
    ("last", "kind", "words"),
    [
        (lambda: 1 / 0, ZeroDivisionError, "environment 2"),
        (lambda: None, TypeError, "returned a NoneType"),
        (lambda: Random(Counter.action_space, Counter.action_space), RuntimeError, "'different'"),
        (
            lambda: Random(Counter.observation_space, spaces.Discrete(2)),
            RuntimeError,
            "2 has the act",
        ),
    ],
)
def test_a_failed_start_closes_what_was_made(tmp_path, last, kind, words):
    with pytest.raises(kind, match=words):
        RayVectorEnv([lambda: Counter(log=tmp_path)] * 2 + [last], num_workers=2)
    assert closes_in(tmp_path) == 2


@pytest.mark.parametrize(
    ("arguments", "kind", "words"),
    [
        ({"env_fns": []}, ValueError, "empty"),
        ({"env_fns": [Counter, Counter()]}, TypeError, r"env_fns\[1\] is a Counter"),
        ({"env_fns": [functools.partial(Counter, threading.Lock())]}, TypeError, "be pickled"),
        ({"env_fns": [the_shared_one] * 2, "num_workers": 1}, ValueError, "same object"),
        ({"worker": print}, ValueError, "custom `worker`"),
        ({"num_workers": 0}, ValueError, "num_workers=0"),
        ({"max_concurrency": 1.5}, ValueError, "max_concurrency=1.5"),
        ({"observation_mode": "other"}, ValueError, "observation_mode"),
        ({"autoreset_mode": "Never"}, ValueError, "Never"),
    ],
)
def test_bad_constructor_arguments(arguments, kind, words):
    with pytest.raises(kind, match=words):
        RayVectorEnv(**{"env_fns": [Counter]} | arguments)


def test_an_environment_in_a_closure_is_copied_for_each():
    env = Counter()
    with RayVectorEnv((lambda: env for _ in range(2)), num_workers=1) as envs:
        envs.reset()
        assert envs.step(ones(2))[0].tolist() == [[1], [1]]


class Lonely(Counter):
    """It can exist only once in a process, and cannot be pickled."""

    taken = threading.Lock()

    def __init__(self):
        super().__init__()
        self.lock = Lonely.taken
        assert self.lock.acquire(blocking=False)

    def close(self):
        self.lock.release()


def test_an_environment_that_needs_a_process_of_its_own():
    with Lonely.taken, RayVectorEnv([Lonely] * 3, num_workers=3) as envs:
        assert envs.reset()[0].shape == (3, 1)


def test_spaces_with_different_bounds():
    boxes = [spaces.Box(0, high, (2,)) for high in (1, 2, 3)]
    env_fns = [functools.partial(Random, box, box.__class__(0, 1)) for box in boxes]
    theirs = SyncVectorEnv(env_fns, observation_mode="different")
    for mode in ("different", (theirs.observation_space, boxes[2])):
        with RayVectorEnv(env_fns, observation_mode=mode, num_workers=2) as ours:
            assert ours.observation_space == theirs.observation_space
            assert_same(ours.reset(seed=1), theirs.reset(seed=1))


def test_gymnasiums_vector_wrappers():
    def play(envs):
        wrappers = gym.wrappers.vector
        envs = wrappers.NormalizeReward(wrappers.NormalizeObservation(envs))
        envs = wrappers.RecordEpisodeStatistics(envs)
        envs.reset(seed=3)
        steps = [envs.step(np.array([0, 1, 1])) for _ in range(30)]
        envs.close()
        lengths = [info["episode"]["l"] for *_, info in steps if "episode" in info]
        assert lengths
        return [step[:4] for step in steps], lengths

    assert_same(play(make_vec("CartPole-v1", 3)), play(gym.make_vec("CartPole-v1", 3, "sync")))


@pytest.fixture
def registry(monkeypatch):
    before = set(gym.registry)
    yield
    for name in set(gym.registry) - before:
        del gym.registry[name]


def test_environments_that_only_the_caller_has_registered(registry, tmp_path, monkeypatch):
    (tmp_path / "my_envs.py").write_text(
        "import gymnasium\n"
        "from envs.samples import Counter as Imported\n"
        "gymnasium.register('Imported-v0', 'my_envs:Imported', kwargs={'length': 5})\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    __import__("my_envs")

    class Local(Counter):
        pass

    monkeypatch.setattr(sys.modules["__main__"], "InScript", Local, raising=False)
    gym.register("Local-v0", Local, kwargs={"length": 6})
    gym.register("InScript-v0", "__main__:InScript", kwargs={"length": 7})
    gym.register("Unpicklable-v0", Local, kwargs={"length": threading.Lock()})
    names = ["Imported-v0", "Local-v0", "InScript-v0"]
    with RayVectorEnv([lambda name=name: gym.make(name) for name in names], num_workers=2) as envs:
        assert envs.get_attr("length") == (5, 6, 7)
    with make_vec("InScript-v0", 2, length=8, wrappers=[gym.wrappers.ClipAction]) as envs:
        assert envs.get_attr("length") == (8, 8)
        assert all("ClipAction" in each for each in envs.call("__str__"))
    with make_vec(envs.spec) as again:
        assert again.get_attr("length") == (8, 8)
    with pytest.raises(gym.error.NameNotFound):
        make_vec("Nobody-v0", 2)


def test_the_default_is_a_worker_for_each_free_cpu_of_this_node(monkeypatch):
    from obswire import _ray
    from obswire.envs import _placement

    def nodes(count, most, **given):
        options = _placement.worker_options(count, most, given)
        return [getattr(each.get("scheduling_strategy"), "node_id", None) for each in options]

    here, there = _ray.node_id(), "ab" * 28
    free = {there: {"CPU": 3.0, "GPU": 1.0}, here: {"CPU": 2.5}}
    monkeypatch.setattr(_placement, "free_resources", lambda: free)
    monkeypatch.setattr(_placement, "usable_cpus", lambda: 1)
    assert nodes(None, 99) == [here]
    assert nodes(3, 99) == [here] + [there] * 2
    monkeypatch.setattr(_placement, "usable_cpus", lambda: 8)
    assert nodes(None, 99) == [here] * 2
    assert nodes(None, 1) == [here]
    assert nodes(7, 99) == [here] * 4 + [there] * 3
    assert nodes(None, 99, num_gpus=0.5) == [None] * 2
    free[here] = {}
    assert nodes(None, 99) == [there] * 3
    free.clear()
    assert nodes(None, 99) == [here]
