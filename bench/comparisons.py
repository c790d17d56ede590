"""What obswire sets out to reach, as the benchmarks that `alternate.py` runs side by side."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Comparison:
    """A test of obswire's, and for each rival a goal and its tests, of which the best counts."""

    what: str
    ours: str
    against: dict[str, tuple[float, list[str]]]

    @property
    def tests(self):
        return [self.ours, *(test for _, tests in self.against.values() for test in tests)]


def _stream(message, ray_goal, ray_peers, iceoryx2_goal, depths):
    def test(peer):
        name, depth = peer.split("-")
        return f"test_throughput.py::test_throughput[{name}-{message}-{depth}-one_byte]"

    against = {
        "the best of Ray": (ray_goal, [test(peer) for peer in ray_peers.split()]),
        "iceoryx2": (iceoryx2_goal, [test(f"iceoryx2-{depth}") for depth in depths]),
    }
    return Comparison(f"A {message}", test("obswire-None"), against)


def _pair(what, test, ours, against, goal, *theirs):
    """`test` is a name with {} for the peer."""
    return Comparison(what, test.format(ours), {against: (goal, [*map(test.format, theirs)])})


def _envs(count, game, sync_goal, async_goal):
    test = f"test_envs.py::test_steps[{game}-{count}-{{}}]".format
    goals = {"SyncVectorEnv": sync_goal, "AsyncVectorEnv": async_goal}
    goals |= dict.fromkeys(["actor calls", "SubprocVecEnv", "PufferLib"], 1)
    against = {peer: (goal, [test(peer)]) for peer, goal in goals.items()}
    return Comparison(f"`RayVectorEnv`, {count} {game}", test("obswire"), against)


def _comparisons():
    yield _envs(8, "CartPole", 0.9, 5)
    yield _envs(64, "CartPole", 1.5, 8)
    yield _envs(8, "Pong", 1.7, 1.15)
    for case in ("steps wait", "steps compute", "environments compute"):
        test = f"test_envs.py::test_uneven_steps[some {case} long-obswire, {{}}]"
        what = f"`RayEnvPool`, some {case} long"
        yield _pair(what, test, "RayEnvPool", "`RayVectorEnv`", 1.5, "RayVectorEnv")

    small = "compiled_graph-1 compiled_graph-8 actor_calls-64"
    large = "compiled_graph-2 actor_calls-4 streaming_generator-4"
    yield _stream("step", 200, small, 3, (16, 1024))
    yield _stream("frame", 45, small, 1.4, (16, 1024))
    yield _stream("rollout", 6, large, 1.3, (1, 4))
    yield _stream("bulk", 2.5, large, 2, (1, 4))
    test = "test_kept.py::test_{}"
    yield _pair("Kept Atari frames", test, "obswire", "the bare emulator", 0.9, "no_sending")
    yield _pair("16 senders", "test_senders.py::test_senders[{}-obswire]", 16, "one", 0.8, 1)
    test = "test_reserve.py::test_a_small_message_at_default_settings[{}]"
    yield _pair("`reserve`", test, "peer0-obswire", "`send`", 1 / 2, "peer1-obswire, by `send`")

    for count, goal in ((8, 15), (32, 12)):
        test = f"test_service.py::test_environment_steps[CartPole-{count}-{{}}]"
        peers = "actor calls", "actor calls, in halves"
        yield _pair(f"`Service`, {count} actors", test, "obswire", "actor calls", goal, *peers)
    test = "test_service.py::test_lone_call[{}]"
    theirs = "by_channels-two channels"
    yield _pair("A lone `call`", test, "by_call-obswire", "two channels", 1 / 1.5, theirs)

    test = "test_latest.py::test_latest[50MB-{}]"
    what = "`Latest.receive`, 50 MB to 8 readers"
    yield _pair(what, test, "obswire, views", "`ray.put` and views", 1.2, "ray.put, views")

    for case, what, goal in (("inserts", "4 writers", 10), ("learner", "draw and update", 2)):
        test = f"test_shared_replay.py::test_{case}[vector-{{}}]"
        yield _pair(f"`SharedReplay`, {what}", test, "obswire", "a Ray actor", goal, "Ray actor")

    for call, peers in {"stack": ("numpy loop", "np.array"), "concat": ("np.concatenate",)}.items():
        for message in ("step", "frame"):
            for form in ("list of values", "iterator of batches"):
                test = f"test_values.py::test_join[{message}-{form}-{call}-{{}}]"
                yield _pair(f"`{call}`, {message}s, {form}", test, "obswire", "numpy", 1.5, *peers)
    test = "test_classes.py::test_sequences[{}]"
    yield _pair("`Sequences`", test, "Sequences", "a dict", 1 / 1.3, "dict")


COMPARISONS = list(_comparisons())
